"""Bit allocation: options with a price and a loss go in, and one choice for each item comes out.

An item moves to a dearer option for as long as that saves more KL per byte than a multiplier, which
is the same for the whole model: reverse water-filling.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from effort.families.layout import Slot

_MULTIPLIERS = np.arange(-100, 40, 0.125)  # as powers of two, like every saving and shift here
_PRIOR_MATRICES = 2  # the estimates' bias is taken to be none, with the weight of so many


class Options(NamedTuple):
    prices: np.ndarray  # `[options]`, in bytes for one item
    losses: np.ndarray  # `[items, options]`, in KL


class Upgrades:
    """Every move to a dearer option that some multiplier would buy, the best buy first."""

    def __init__(self, options: Options) -> None:
        (prices, losses), items = options, np.arange(len(options.losses))
        at = self._cheapest = np.where(prices > prices.min(), np.inf, losses).argmin(axis=1)
        self.least, moves = float(prices[at].sum()), []
        saved = np.full(len(items), _MULTIPLIERS[-1])
        for _ in prices[1:]:
            extra = prices - prices[at, None]
            gains = np.maximum(losses[items, at, None] - losses, 0) / np.where(extra > 0, extra, 1)
            # An option that saves nothing is still bought, last: a size is met, not only kept to.
            to = np.where(extra > 0, gains + 1e-300 / (1 + extra.clip(0)), -1).argmax(axis=1)
            saved = np.minimum(np.log2(gains[items, to] + 2.0 ** _MULTIPLIERS[1]), saved)
            moving = extra[items, to] > 0
            moves.append(np.stack([saved, extra[items, to], items, to])[:, moving])
            at = np.where(moving, to, at)
        found = np.hstack([np.empty((4, 0)), *moves])
        self.savings, self.extras, self._items, self._to = found[
            :, np.argsort(-found[0], stable=True)
        ]
        self.spent = self.least + np.cumsum(self.extras)

    def curve(self) -> np.ndarray:
        """The bytes that each of `_MULTIPLIERS` would spend."""
        return np.append(self.least, self.spent)[np.searchsorted(-self.savings, -_MULTIPLIERS)]

    def choice(self, bought: int) -> np.ndarray:
        """Each item's option after so many of the moves."""
        choice = self._cheapest.copy()
        choice[self._items[:bought].astype(int)] = self._to[:bought]  # an item's last move stays
        return choice


def allocate(units: Sequence[Options], budget: int) -> list[int]:
    """One option for each unit of one item. Together they come as near `budget` as they can."""
    upgrades = [Upgrades(options) for options in units]
    owners = np.concatenate([np.full(len(u.savings), n) for n, u in enumerate(upgrades)])
    order = np.argsort(-np.concatenate([u.savings for u in upgrades]), stable=True)
    spent = (
        sum(u.least for u in upgrades)
        + np.concatenate([u.extras for u in upgrades])[order].cumsum()
    )
    bought = np.bincount(owners[order[spent <= budget]], minlength=len(units))
    chosen = [int(u.choice(count)[0]) for u, count in zip(upgrades, bought, strict=True)]

    # The next move is too large. What is left goes to the best of those that it can pay for.
    left = budget - sum(unit.prices[n] for unit, n in zip(units, chosen, strict=True))
    while moves := [
        ((losses[0, at] - losses[0, to]) / extra, number, to, extra)
        for number, ((prices, losses), at) in enumerate(zip(units, chosen, strict=True))
        for to, extra in enumerate(prices - prices[at])
        if 0 < extra <= left and losses[0, to] <= losses[0, at]
    ]:
        _, number, chosen[number], extra = max(moves)
        left -= extra
    return chosen


@dataclass
class Expected:
    """The matrices of one projection that are still to come."""

    curve: np.ndarray
    level: float
    count: int


class RunningBudget:
    """Allocation a matrix at a time, from its true costs and from estimates of those to come.

    The multiplier that would spend what is left is found again for each. The estimates are shifted
    by as much as those of the same role have turned out to be off.
    """

    def __init__(self, size: int) -> None:
        self._left = float(size)
        self._expected: dict[str, dict[Slot, Expected]] = defaultdict(dict)
        self._shifts: dict[str, list[float]] = defaultdict(lambda: [0.0] * _PRIOR_MATRICES)

    def expect(self, first: Slot, count: int, options: Options) -> None:
        """`first` stands for its projection's `count` matrices."""
        upgrades = Upgrades(options)
        expected = Expected(upgrades.curve(), float(upgrades.savings.mean()), count)
        self._expected[_role(first)][first] = expected

    def spend(self, first: Slot, options: Options) -> tuple[np.ndarray, int, float]:
        """Choose for one of a projection's matrices: the choice, and the arguments of `settle`."""
        upgrades = Upgrades(options)
        shift = float(upgrades.savings.mean()) - self._expected[_role(first)][first].level
        self.settle(first, 0, shift)
        others = np.interp(upgrades.savings, _MULTIPLIERS, self._curve())
        choice = upgrades.choice(int((upgrades.spent + others <= self._left).sum()))
        price = round(float(options.prices[choice].sum()))
        self._left -= price
        return choice, price, shift

    def settle(self, first: Slot, price: int, shift: float) -> None:
        """One of a projection's matrices is no longer to come."""
        self._left -= price
        self._expected[_role(first)][first].count -= 1
        self._shifts[_role(first)].append(shift)

    def _curve(self) -> np.ndarray:
        total = np.zeros(len(_MULTIPLIERS))
        for role, expected in self._expected.items():
            unshifted = sum(each.count * each.curve for each in expected.values())
            total += np.interp(_MULTIPLIERS - np.mean(self._shifts[role]), _MULTIPLIERS, unshifted)
        return total


def _role(slot: Slot) -> str:
    """What matrices in the same place of different layers and experts have in common."""
    return re.sub(r"\.\d+", "", slot.name)
