"""Dequantizing FP16 and Q8. They differ only in the weight that a stored value stands for."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from effort.backends.cpu import halves, simd
from effort.backends.cpu.flow import Pointer, loop, stack
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.simd import Vec
from effort.formats import FP16, Q8, Matrix
from effort.io.arrays import U8, U16


class Weights(NamedTuple):
    """One matrix's tensors and sizes, or in a kernel pointers and scalars."""

    buckets: Any  # bytes for Q8, and uint16 for FP16
    stats: Any
    outliers: Any
    pairs: Any  # of outliers, in each row. FP16 has none
    inputs: Any
    outputs: Any
    rows: Any  # that are loaded

    @classmethod
    def of(cls, matrix: Matrix) -> Weights:
        buckets, stats, outliers = (
            np.require(matrix.tensors.get(part, np.empty((0, 0), U16)), requirements="C")
            for part in ("buckets", "bucket.stats", "outliers")
        )
        buckets = buckets if buckets.dtype == U8 else buckets.view(U16)
        sizes = outliers.shape[1] // 2, matrix.inputs, matrix.outputs, matrix.loaded_rows
        return cls(buckets, stats.view(U16), outliers, *sizes)

    @property
    def size(self) -> int:
        """The weights in a bucket."""
        return Q8.size if self.buckets.dtype == U8 else FP16.size

    def scatter(self, row: Vec, factor: Vec | float, y: Pointer) -> None:
        """Add a row's weights times `factor` to their outputs, one by one."""
        size, n = self.size, self.outputs // self.size
        if size == Q8.size:  # a byte's sign and code pick one of 32 levels
            low, step = (halves.widen((self.stats + row * 4 + k).load()) for k in (0, 1))
            levels, table = (simd.constant(range(16), "f4") * step + low) * factor, stack(32, "f4")
            table.store(simd.concatenate([levels, levels * -1.0]))
        for bucket in loop(n):
            bits = self.buckets[row * n + bucket]
            value = table[bits >> 3] if size == Q8.size else halves.widen(bits.to("u2")) * factor
            (y + bucket * size + (bits & size - 1)).add(value)

    def add_outlier(self, pair: Pointer, term: Vec, y: Pointer) -> None:
        (y + simd.minimum(pair[1], self.outputs - 1)).add(term)  # a damaged index stays in bounds


@Kernel
def _spread(_: Task, weights: Weights, first: Vec, count: Vec, columns: Pointer) -> None:
    for i in loop(count):
        column = columns + i * weights.outputs
        for row in loop(weights.rows, weights.inputs, first + i):
            weights.scatter(row, 1.0, column)
            for at in loop((row + 1) * weights.pairs, start=row * weights.pairs):
                pair = weights.outliers + at * 2
                weights.add_outlier(pair, halves.widen(pair.load()), column)


def columns(matrix: Matrix, span: range | None = None) -> np.ndarray:
    """fp32 `[in, out]`, or only the inputs of `span`."""
    span = range(matrix.inputs) if span is None else span
    out = np.zeros((len(span), matrix.outputs), np.float32)
    _spread(Weights.of(matrix), span.start, len(span), out).run()
    return out
