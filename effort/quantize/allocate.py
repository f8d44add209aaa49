"""Sharing a model's bytes among its columns, before most of them have been seen.

A column gets one more bit for as long as that saves more KL per byte than a threshold, which is
the same for the whole model: reverse water-filling. The threshold that spends what is left is found
again for each matrix, from its true costs and a forecast of all the matrices still to come.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from effort.families.layout import Slot
from effort.formats import Fitted
from effort.formats.fitted import ERROR_AT_DEPTH, HALF_ROW_BYTES, MAX_DEPTH
from effort.io.arrays import U8

_THRESHOLDS = np.arange(-100, 40, 0.125)  # as powers of two, like every saving and shift here
_PRICES = HALF_ROW_BYTES + (np.arange(MAX_DEPTH) == 0)  # of each bit, per bucket: with the scale
# Fisher information prices small errors. A large one also shrinks its column, and flips attention
# that was too sharp to have a gradient. Without this term, such a matrix can get almost no bits.
_LARGE_ERRORS = 8
_SAVINGS = np.log2(-np.diff(ERROR_AT_DEPTH + _LARGE_ERRORS * ERROR_AT_DEPTH**2) / _PRICES)
_USUAL_SHIFT = -0.5  # feedback leaves about so much of a column's cost


def role(slot: Slot) -> str:
    """What matrices in the same place of different layers and experts have in common."""
    return re.sub(r"\.\d+", "", slot.name)


def fixed_bytes(slot: Slot) -> int:
    """What a matrix takes at no depth: its gains and depths."""
    return sum(slot.shape)


class Offers:
    """Every bit that a matrix's columns could have, the best buy first."""

    def __init__(self, slot: Slot, costs: np.ndarray) -> None:
        buckets, self._inputs = -(-slot.shape[0] // Fitted.size), len(costs)
        levels = np.log2(np.maximum(costs / buckets, 2.0**-70)).clip(max=30)
        self.level = float(np.median(levels))
        savings = (levels + _SAVINGS[:, None]).ravel()
        self._order = np.argsort(-savings, kind="stable")
        self.savings = savings[self._order]
        self.spent = buckets * np.cumsum(_PRICES[self._order // self._inputs])

    def curve(self) -> np.ndarray:
        """The bytes that each of `_THRESHOLDS` would spend."""
        return np.append(0, self.spent)[np.searchsorted(-self.savings, -_THRESHOLDS)]

    def depths(self, room: float, others: np.ndarray | None = None) -> np.ndarray:
        """The most that fit in `room` bytes, beside `others`' curve at the same threshold."""
        beside = 0 if others is None else np.interp(self.savings, _THRESHOLDS, others)
        bought = self._order[self.spent + beside <= room]
        return np.bincount(bought % self._inputs, minlength=self._inputs).astype(U8)


@dataclass
class Expected:
    """The matrices of one projection that are still to come."""

    curve: np.ndarray
    level: float
    count: int


class Forecast:
    """What the rest will want. Costs judged without feedback are shifted as their role's were."""

    def __init__(self) -> None:
        self._expected: dict[str, dict[Slot, Expected]] = defaultdict(dict)
        self._shifts: dict[str, list[float]] = defaultdict(lambda: [_USUAL_SHIFT] * 2)

    def expect(self, first: Slot, count: int, offers: Offers) -> None:
        """`first` stands for its projection's `count` matrices."""
        self._expected[role(first)][first] = Expected(offers.curve(), offers.level, count)

    def shift_of(self, first: Slot, offers: Offers) -> float:
        return offers.level - self._expected[role(first)][first].level

    def settle(self, first: Slot, shift: float) -> None:
        """One of a projection's matrices is no longer to come."""
        self._expected[role(first)][first].count -= 1
        self._shifts[role(first)].append(shift)

    def curve(self) -> np.ndarray:
        total = np.zeros(len(_THRESHOLDS))
        for name, expected in self._expected.items():
            unshifted = sum(each.count * each.curve for each in expected.values())
            total += np.interp(_THRESHOLDS - np.median(self._shifts[name]), _THRESHOLDS, unshifted)
        return total
