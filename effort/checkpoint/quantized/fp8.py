"""FP8 weights, multiplied by a scale for the whole matrix, for each row, or for each block."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

import numpy as np

from effort.checkpoint.quantized.tensor import E8M0, Quantized, read_rows
from effort.errors import EffortError
from effort.families.values import Config
from effort.io.arrays import BF16, F16, F32, U8, Shape, to_float32
from effort.io.tensorfile import DTYPES, Stored

_KINDS = {DTYPES["F8_E4M3"]: "e4m3", DTYPES["F8_E5M2"]: "e5m2"}
_POWERS = (U8, DTYPES["F8_E8M0"])
_LARGEST_GROUP = 128
# For rounding activations and the KV cache to FP8, which here keep their precision.
_FOR_ACTIVATIONS = re.compile(
    r".*[._](input_scale(_ub)?|activation_scale|qscale_act|output_scale|(q|k|v|kv|prob)_scale)"
)


@dataclass(frozen=True)
class ScaledBlocks:
    """`scales` is `[matrices, blocks down, blocks across]`. The last blocks may be short."""

    name: str
    codes: Stored
    scales: Stored
    block: Shape

    @property
    def columns(self) -> int:
        return self.codes.spec.shape[-1]

    @property
    def parts(self) -> tuple[Stored, ...]:
        return self.codes, self.scales

    def decode(self, first_row: int, out: np.ndarray) -> None:
        from effort.backends.cpu.unpacking import groups

        height, width = self.block
        matrix, row = np.divmod(first_row + np.arange(len(out)), self.codes.spec.shape[-2])
        down = matrix * self.scales.spec.shape[1] + row // height
        scales = read_rows(self.scales, int(down[0]), int(down[-1] - down[0]) + 1)
        scales = E8M0[scales.view(U8)] if scales.dtype in _POWERS else to_float32(scales)
        across = np.arange(0, self.columns, math.gcd(self.columns, width, _LARGEST_GROUP)) // width
        scales = scales.take(across, axis=1).take(down - down[0], axis=0)
        codes = read_rows(self.codes, first_row, len(out))
        groups.decode(_KINDS[codes.dtype], 8, codes, scales, None, out)


def take(tensors: dict[str, Stored], settings: Config) -> dict[str, Quantized]:
    """Removes the FP8 weights and all scales from `tensors`."""
    found = {}
    for name in [name for name in tensors if tensors[name].spec.dtype in _KINDS]:
        spellings = f"{name}_scale_inv", f"{name}_scale", re.sub("weight$", "qscale_weight", name)
        scale = next((s for s in spellings if s != name and s in tensors), None)
        if scale is None:
            raise EffortError(f"{name} is FP8, and the checkpoint has no {name}_scale for it")
        codes = tensors.pop(name)
        packing = _scaled(name, codes, tensors.pop(scale), _block_size(settings))
        found[name] = Quantized.of(packing, codes.spec.shape)
    for name in [name for name in tensors if _FOR_ACTIVATIONS.fullmatch(name)]:
        del tensors[name]
    return found


def _block_size(settings: Config) -> Shape | None:
    """transformers' key, or else that of compressed-tensors."""
    sizes = [settings.get("weight_block_size")]
    groups = settings.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        if isinstance(group, dict) and isinstance(group.get("weights"), dict):
            sizes.append(group["weights"].get("block_structure"))
    size = next(filter(None, sizes), None)
    if size is None:
        return None
    if not (isinstance(size, list) and [type(n) is int and 0 < n < 2**31 for n in size] == [1, 1]):
        raise EffortError(f"the config's FP8 block size must be two whole numbers: {size!r:.60}")
    return tuple(size)


def _scaled(name: str, codes: Stored, scales: Stored, block: Shape | None) -> ScaledBlocks:
    if len(codes.spec.shape) >= 2 and scales.spec.dtype in (BF16, F16, F32, *_POWERS):
        *stack, rows, columns = codes.spec.shape
        layouts = {"by block": block, "by tensor": (rows, columns), "by row": (1, columns)}
        layouts["by group"] = (1, 32) if scales.spec.dtype in _POWERS else None
        for label, size in layouts.items():
            if size is None or not rows * columns:
                continue
            grid = -(-rows // size[0]), -(-columns // size[1])
            if _without_ones(scales.spec.shape) == _without_ones((*stack, *grid)):
                return ScaledBlocks(label, codes, scales.reshaped((math.prod(stack), *grid)), size)
    raise EffortError(
        f"{name} has shape {list(codes.spec.shape)}, and its scales {list(scales.spec.shape)} "
        "are not floats for the tensor, each row, or each block of the config's weight_block_size"
    )


def _without_ones(shape: Shape) -> list[int]:
    return [length for length in shape if length != 1]
