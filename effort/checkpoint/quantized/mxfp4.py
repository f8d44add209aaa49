"""Experts in MXFP4, as gpt-oss is published: blocks of 32 four-bit floats, and a scale for each."""

from effort.checkpoint.quantized.mlx_folder import Groups
from effort.checkpoint.quantized.tensor import Quantized
from effort.errors import EffortError
from effort.families.values import Config
from effort.io.arrays import U8
from effort.io.tensorfile import Stored

_BLOCK = 32


def take(tensors: dict[str, Stored], settings: Config) -> dict[str, Quantized]:
    """Removes the parts from `tensors`. A stack is `[experts, out, in]`, under mlx-lm's name."""
    found = {}
    for stack in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        blocks, scales = tensors.pop(f"{stack}_blocks"), tensors.pop(f"{stack}_scales", None)
        if scales is None:
            raise EffortError(f"the checkpoint has no {stack}_scales")
        shape = scales.spec.shape
        sound = scales.spec.dtype == U8 and len(shape) > 1 and all(shape)
        if not sound or blocks.spec != (U8, (*shape, _BLOCK // 2)):
            raise EffortError(f"{stack}_blocks and its scales are not the bytes of MXFP4 blocks")
        columns = shape[-1] * _BLOCK
        codes = blocks.reshaped((*shape[:-1], columns // 2))
        packing = Groups("", "mxfp4", 4, columns, codes, scales)
        found[f"{stack}.weight"] = Quantized.of(packing, (*shape[:-1], columns))
    return found
