"""Group quantization, as MLX and GGUF store it: `weight = scale * level + bias`."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

MOST_COLUMNS = 256  # that a coder takes at once
# The largest share of a group's range that a trial clips from each end, by the bits of a code.
_CLIPPING = {2: 0.26, 3: 0.16, 4: 0.09, 5: 0.05, 6: 0.025, 8: 0.006}


@dataclass(frozen=True)
class Grid:
    """The values that a group of neighbouring inputs of one output can take.

    A group's scale and bias are 16-bit floats. With `multiples` they are integers, which multiply
    two fp16 of the group's block: a scale, and a minimum that is the bias's negative.

    A coder gives each block's `fields` as rows of bytes, with a column for each output: the codes
    in two's complement, each group's scale and bias, and the block's own two. Those take two rows
    each, the low byte first.
    """

    lowest: int
    highest: int
    group: int
    block: int
    has_bias: bool = False
    multiples: tuple[int, int] | None = None  # the least and the most
    table: tuple[int, ...] = ()  # uneven levels, which the codes then count from 0
    bf16: bool = False

    @property
    def bits(self) -> int:
        return (len(self.table) - 1 if self.table else self.highest - self.lowest).bit_length()

    @property
    def groups(self) -> int:
        return self.block // self.group

    @property
    def fields(self) -> int:
        return self.block + 4 * self.groups + 4

    @functools.cached_property
    def trials(self) -> np.ndarray:
        """`[25, 2]`: where level 0 and the highest level are put, as shares of a group's range.

        With a bias the range is from the least weight to the greatest, and otherwise from zero to
        the weight of the greatest size. The first trial clips nothing.
        """
        most = _CLIPPING[self.bits]
        if self.has_bias:
            cuts = np.linspace(0, most, 5)
            return np.array([(low, 1 - high) for low in cuts for high in cuts], np.float32)
        # The peak goes to the lowest level, which reaches furthest, or to the highest.
        toward_lowest = (1 - most * np.r_[0:14, -3:0] / 9) * self.highest / self.lowest
        tops = np.r_[toward_lowest, 1 - most * np.arange(8) / 4]
        return np.stack([np.zeros_like(tops), tops], axis=1).astype(np.float32)
