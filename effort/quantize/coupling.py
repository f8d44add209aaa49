"""How the errors of neighbouring outputs add up or cancel: blocks of their Fisher matrix.

A query counts only by its product with keys, which fill few of a head's directions, and so does a
key. Feedback among the outputs can push an error into the other directions.
"""

from __future__ import annotations

import re

import numpy as np

from effort.families import layout
from effort.families.layout import Slot
from effort.formats import Fitted
from effort.quantize.arrays import Array, detached, sums_of_squares
from effort.quantize.hessian import capped

SIZE = Fitted.size
_LEAST_AGREEMENT = 0.25  # below this the blocks are mostly chance, and feedback would do harm
_DAMPING = 0.2  # of the mean diagonal


def may_have(slot: Slot) -> bool:
    """Whether it is worth looking. A head's or a feed-forward block's outputs are nearly apart."""
    is_plain = slot.name == layout.HEAD_MATRIX or re.search(r"\.(feed_forward|mlp)\.", slot.name)
    return not is_plain and not slot.shape[0] % SIZE


class Coupling:
    """Of one matrix. Odd and even windows are summed apart, so that each can check the other."""

    def __init__(self, outputs: int) -> None:
        self._halves: list[Array] = [0.0, 0.0]
        self._blocks = outputs // SIZE

    def add(self, window: int, gradients: Array) -> None:
        """Each window has the same say."""
        gradients = capped(gradients)
        if size := float(sums_of_squares(gradients, 1).sum()):
            by_block = (gradients / size**0.5).reshape(-1, self._blocks, SIZE).swapaxes(0, 1)
            self._halves[window % 2] += detached(by_block.swapaxes(1, 2) @ by_block)

    def blocks(self) -> np.ndarray | None:
        """`[outputs / 64, 64, 64]`, with a mean diagonal of 1, if the halves agree on them."""
        if any(isinstance(half, float) for half in self._halves):
            return None
        even, odd = map(np.asarray, self._halves)
        whole = even + odd
        squares = whole.diagonal(axis1=1, axis2=2)
        inverses = 1 / np.maximum(squares, 1e-6 * squares.mean())
        weighing = inverses[:, :, None] * inverses[:, None] * (1 - np.eye(SIZE, dtype="f4"))
        if 4 * (even * odd * weighing).sum() <= _LEAST_AGREEMENT * (whole**2 * weighing).sum():
            return None
        return (whole / squares.mean() + _DAMPING * np.eye(SIZE, dtype="f4")) / (1 + _DAMPING)
