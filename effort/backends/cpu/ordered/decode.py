"""FP16 and Q8 rows, spread back over their columns."""

import numpy as np

from effort.backends.cpu import halves, simd
from effort.backends.cpu.flow import Pointer, loop, stack
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.simd import Vec
from effort.formats import FP16, Q8, Matrix
from effort.io.arrays import U8, U16


def arrays_of(matrix: Matrix) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """The buckets, as bytes for Q8 and uint16 for FP16, the stats, the outliers and their pairs."""
    buckets, stats, outliers = (
        np.require(matrix.tensors.get(part, np.empty((0, 0), U16)), requirements="C")
        for part in ("buckets", "bucket.stats", "outliers")
    )
    buckets = buckets if buckets.dtype == U8 else buckets.view(U16)
    return buckets, stats.view(U16), outliers, outliers.shape[1] // 2


def q8_levels(stats: Pointer, factor: Vec | float) -> Pointer:
    """What a byte of a Q8 row stands for, by its sign and code, times `factor`."""
    low, step = (halves.widen((stats + n).load()) for n in (0, 1))
    levels, table = (simd.constant(range(16), "f4") * step + low) * factor, stack(32, "f4")
    table.store(simd.concatenate([levels, levels * -1.0]))
    return table


@Kernel
def _spread(
    _: Task,
    buckets: Pointer,
    stats: Pointer,
    outliers: Pointer,
    pairs: Vec,
    inputs: Vec,
    outputs: Vec,
    ranks: Vec,
    first: Vec,
    count: Vec,
    columns: Pointer,
) -> None:
    is_q8 = buckets.dtype == U8
    size = Q8.size if is_q8 else FP16.size
    n = outputs // size
    for i in loop(count):
        column = columns + i * outputs
        for row in loop(ranks * inputs, inputs, first + i):
            levels = q8_levels(stats + row * 4, 1.0) if is_q8 else None
            for bucket in loop(n):
                bits = buckets[row * n + bucket]
                value = levels[bits >> 3] if levels else halves.widen(bits.to("u2"))
                (column + bucket * size + (bits & size - 1)).add(value)
            for pair in loop((row + 1) * pairs, start=row * pairs):
                output = simd.minimum(outliers[pair * 2 + 1], outputs - 1)  # even if damaged
                (column + output).add(halves.widen((outliers + pair * 2).load()))


def columns(matrix: Matrix, span: range | None = None) -> np.ndarray:
    """fp32 `[in, out]`, or only the inputs of `span`."""
    span = range(matrix.inputs) if span is None else span
    out = np.zeros((len(span), matrix.outputs), np.float32)
    shape = matrix.inputs, matrix.outputs, matrix.ranks
    _spread(*arrays_of(matrix), *shape, span.start, len(span), out).run()
    return out
