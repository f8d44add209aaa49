"""Capturing the inputs of a stage's projections, as the calibration text passes through it."""

from __future__ import annotations

import mlx.core as mx
import numpy as np

from effort.families import layout
from effort.quantize.arrays import Array, in_mlx, library
from effort.quantize.hessian import Hessians
from effort.quantize.layers import EndOfStage, Stack, by_expert
from effort.quantize.weights import SourceMatrices

_SIZED_TOKENS = 32  # of each batch, whose outputs tell the size of all


class Capture:
    """The Hessians of the `wanted` projections that one stage calls, and their outputs' size."""

    def __init__(self, source: SourceMatrices, hidden_size: int, wanted: set[Stack]) -> None:
        self._source, self._hidden_size, self._wanted = source, hidden_size, wanted
        self.groups: dict[Stack, tuple[Hessians, list[Stack]]] = {}  # by the first that takes them
        self.powers: dict[Stack, float] = {}  # the sums of the outputs' squares
        self._last: tuple[Stack, Array, np.ndarray] | None = None

    def hook(self, stack: Stack, x: mx.array, experts: np.ndarray) -> mx.array:
        vectors = self._source.arithmetic.array(x)
        sized = slice(-1, None, -max(len(x) // _SIZED_TOKENS, 1))
        if stack in self._wanted:
            self._record(stack, vectors, experts)
        if is_head := stack[0].name == layout.HEAD_MATRIX:  # only the logits' size is wanted
            vectors, experts, sized = vectors[sized], experts[sized], slice(None)
        y = by_expert(stack, vectors, experts, self._source.forward)
        if stack in self._wanted:
            squares = np.asarray(library(y).square(y[sized]).sum(axis=1))
            self.powers[stack] += float(np.median(squares)) * len(x)
        if is_head:
            raise EndOfStage
        return in_mlx(y)

    def _record(self, stack: Stack, x: Array, experts: np.ndarray) -> None:
        if stack not in self.powers:
            self.powers[stack] = 0.0
            first, *given = self._last or (stack,)
            if given and len(first) == len(stack) and all(map(_are_equal, given, (x, experts))):
                self.groups[first][1].append(stack)
            else:
                self.add_group(stack)
                self._last = stack, x, experts
        if stack in self.groups:
            self.groups[stack][0].add(x, experts)

    def add_group(self, stack: Stack) -> None:
        shape = len(stack), stack[0].shape[1], self._hidden_size
        self.groups[stack] = Hessians(self._source.arithmetic, *shape), [stack]

    def end_batch(self) -> None:
        self._last = None


def _are_equal(one: Array, other: Array) -> bool:
    return bool(np.asarray(library(one).array_equal(one, other)))
