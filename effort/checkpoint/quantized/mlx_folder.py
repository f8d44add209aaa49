"""Folders that `mlx_lm convert` quantized: a module has packed codes, scales and maybe biases."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from effort.checkpoint.quantized.tensor import E4M3, E8M0, Quantized, read_rows
from effort.errors import EffortError
from effort.families.values import Config
from effort.io.arrays import BF16, F16, F32, U8, to_float32
from effort.io.tensorfile import Stored

_AFFINE = [(bits, group) for bits in (2, 3, 4, 5, 6, 8) for group in (32, 64, 128)]
_USUAL_GROUP = 64
# The other modes each have their own bits and group size.
_FLOAT_MODES = {(4, 32): "mxfp4", (4, 16): "nvfp4", (8, 32): "mxfp8"}
# With a scale for a whole matrix, nvfp4's own are relative to its largest scale and code.
_NVFP4_LARGEST = 448 * 6


@dataclass(frozen=True)
class Groups:
    """A module's matrix. MXFP4 experts are packed in the same way."""

    name: str
    mode: str
    bits: int
    columns: int
    codes: Stored
    scales: Stored
    biases: Stored | None = None
    matrix_scales: Stored | None = None

    @property
    def parts(self) -> tuple[Stored, ...]:
        return tuple(filter(None, (self.codes, self.scales, self.biases, self.matrix_scales)))

    def decode(self, first_row: int, out: np.ndarray) -> None:
        from effort.backends.cpu.unpacking import groups

        codes, scales = (read_rows(part, first_row, len(out)) for part in (self.codes, self.scales))
        if self.biases:
            biases = to_float32(read_rows(self.biases, first_row, len(out)))
            groups.decode("affine", self.bits, codes, to_float32(scales), biases, out)
            return
        scales = (E4M3 if self.mode == "nvfp4" else E8M0)[scales]
        if self.matrix_scales:
            matrices = np.arange(first_row, first_row + len(out)) // self.codes.spec.shape[-2]
            largest = to_float32(self.matrix_scales.read()).reshape(-1, 1)[matrices]
            scales *= largest / _NVFP4_LARGEST
        groups.decode("e2m1" if self.bits == 4 else "e4m3", self.bits, codes, scales, None, out)


def take(tensors: dict[str, Stored], settings: Config) -> dict[str, Quantized]:
    """Removes each quantized module's parts from `tensors`."""
    modules = [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]
    return {f"{module}.weight": _module(module, tensors, settings) for module in modules}


def _module(module: str, tensors: dict[str, Stored], settings: Config) -> Quantized:
    scales, codes = tensors.pop(f"{module}.scales"), tensors.pop(f"{module}.weight", None)
    if codes is None or codes.spec.dtype != np.uint32 or len(codes.spec.shape) < 2:
        raise EffortError(f"{module} has scales, but no weight that MLX packed")
    *rows, words = codes.spec.shape
    if list(scales.spec.shape[:-1]) != rows or not words or not scales.spec.shape[-1]:
        raise EffortError(f"{module}.scales does not have a row for each row of the weight")

    # As in mlx-lm the tensors tell the bits and the mode, which a config may leave out.
    own = settings.get(module)
    stated = (own if isinstance(own, dict) else settings).get("group_size") or _USUAL_GROUP
    affine = scales.spec.dtype in (BF16, F16, F32)
    group_bits = 32 * words / scales.spec.shape[-1]
    known = _AFFINE if affine else _FLOAT_MODES if scales.spec.dtype == U8 else ()
    fitting = [(bits, group) for bits, group in known if bits * group == group_bits]
    if len(fitting) > 1:
        fitting = [pair for pair in fitting if pair[1] == stated]
    if not fitting:
        raise EffortError(
            f"{module}: no mode of MLX has scales {list(scales.spec.shape)} for a weight "
            f"{list(codes.spec.shape)}, with a group_size of {stated!r:.20}"
        )
    bits, group = fitting[0]
    mode = "affine" if affine else _FLOAT_MODES[bits, group]

    biases = tensors.pop(f"{module}.biases", None) if affine else None
    if affine and (biases is None or biases.spec != scales.spec):
        raise EffortError(f"{module}.biases is missing, or does not match the scales")
    overall = tensors.pop(f"{module}.global_scale", None) if mode == "nvfp4" else None
    if overall and overall.spec != (F32, tuple(rows[:-1])):
        raise EffortError(f"{module}.global_scale does not have one F32 for each matrix")
    name = f"{bits}-bit" if affine else mode
    columns = group * scales.spec.shape[-1]
    packing = Groups(name, mode, bits, columns, codes, scales, biases, overall)
    return Quantized.of(packing, (*rows, columns))
