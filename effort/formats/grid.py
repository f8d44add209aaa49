"""Group quantization, as MLX and GGUF store it: `weight = scale * level + bias`."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

MOST_COLUMNS = 256  # that a coder takes at once
TRIALS = 32
# By the bits of a code: the least and the most that a trial clips, as a share of a group's range.
# A wider range than is needed still gives a fresh chance that the weights fall near the levels.
_CLIPPING = {
    2: (0, 0.28),
    3: (-0.02, 0.14),
    4: (-0.035, 0.06),
    5: (-0.045, 0.035),
    6: (-0.03, 0.02),
    8: (-0.02, 0.005),
}
_CLIPPING_WITHOUT_BIAS = {
    3: (-0.1, 0.3),
    4: (-0.25, 0.15),
    5: (-0.14, 0.08),
    6: (-0.2, 0.04),
    8: (-0.07, 0.008),
}
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly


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
        """`[TRIALS, 2]`: where level 0 and the highest level are put, as shares of a group's range.

        With a bias the range is from the least weight to the greatest, and otherwise from zero to
        the weight of the greatest size. The first trial clips nothing.
        """
        if self.has_bias:
            (least, most), n = _CLIPPING[self.bits], np.arange(TRIALS - 1)
            cuts = least + (most - least) * np.c_[(n + 0.5) / len(n), (n * _GOLDEN + 0.3) % 1]
            return np.r_[[(0, 1)], np.c_[cuts[:, 0], 1 - cuts[:, 1]]].astype(np.float32)
        kept = 1 - np.r_[0, np.linspace(*_CLIPPING_WITHOUT_BIAS[self.bits], TRIALS // 2 - 1)]
        tops = np.r_[kept * self.highest / self.lowest, kept]  # the peak goes to either end
        return np.c_[np.zeros(TRIALS), tops].astype(np.float32)
