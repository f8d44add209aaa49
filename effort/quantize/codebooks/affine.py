"""MLX's affine codebook: 2 to 8 bits, with a scale and a bias for each 32, 64 or 128 inputs."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from effort.formats.grid import Grid
from effort.quantize.codebooks.groups import Fields, Groups, GroupType


@dataclass(frozen=True)
class Affine(Groups):
    bf16: bool  # the type of the scales and biases, or else fp16

    def types(self, inputs: int) -> Mapping[str, GroupType]:
        return {
            f"Q{bits}G{group}": _type(bits, group, self.bf16)
            for bits in (2, 3, 4, 5, 6, 8)
            for group in (128, 64, 32)
            if not inputs % group
        }


@functools.cache
def _type(bits: int, group: int, bf16: bool) -> GroupType:
    """The codes are one stream of bits, the lowest first."""
    grid = Grid(0, 2**bits - 1, group, group, has_bias=True, bf16=bf16)
    fields = Fields.of(grid)
    parts = {"weight": fields.codes, "scales": fields.scales, "biases": fields.biases}
    return GroupType(grid, {part: numbers.ravel() for part, numbers in parts.items()})
