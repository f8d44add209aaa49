"""Dense fp16 tensors: rounding to them, and multiplying by one."""

import numpy as np

from effort.backends.cpu import halves, simd
from effort.backends.cpu.flow import Pointer, Variable, loop
from effort.backends.cpu.matmul import DECODE_TOKENS
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.simd import Vec
from effort.backends.cpu.workspace import Workspace
from effort.errors import NonFiniteError
from effort.io.arrays import F16, INFINITY, U16, Allocate

LANES = 16
_TABLE_ROWS = 1024


@Kernel
def _round(_: Task, source: Pointer, count: Vec, out: Pointer) -> Vec:
    """Round at least `LANES` weights. Returns the largest magnitude."""
    largest = Variable(simd.full(LANES, 0, "u2"))
    for start in loop(count, LANES):
        start = simd.minimum(start, count - LANES)
        bits = halves.load_weights(source + start, LANES)
        largest.value = simd.maximum(largest.value, bits & halves.MAGNITUDE)
        (out + start).store(bits)
    return simd.largest_lane(largest.value)


def to_half(source: np.ndarray, allocate: Allocate) -> np.ndarray:
    """Round weights from `halves.as_source` to fp16."""
    flat = source.reshape(-1)
    if len(flat) < LANES:
        flat = np.pad(flat, (0, LANES))
    out = allocate(flat.shape, U16)
    if _round(flat, len(flat), out).run() >= INFINITY:
        raise NonFiniteError
    return out[: source.size].view(F16).reshape(source.shape)


@Kernel
def _multiply(
    task: Task, table: Pointer, outputs: Vec, inputs: Vec, x: Pointer, vectors: Vec, y: Pointer
) -> None:
    first, wide = task.number * _TABLE_ROWS, 2 * LANES
    for row in loop(simd.minimum(first + _TABLE_ROWS, outputs), start=first):
        for t in loop(vectors):
            weights, vector = table + row * inputs, x + t * inputs
            totals = Variable(simd.full(wide, 0.0, "f4"))
            for i in loop(inputs & -wide, wide):
                values = halves.widen((weights + i).load(wide))
                totals.value = simd.multiply_add(values, (vector + i).load(wide), totals.value)
            total = Variable(simd.lane_sum(totals.value))
            for i in loop(inputs, start=inputs & -wide):
                total.value += halves.widen((weights + i).load()) * vector[i]
            y[t * outputs + row] = total.value


def multiply(work: Workspace, table: np.ndarray, x: np.ndarray) -> np.ndarray:
    """`x @ table.T` in fp32 for an fp16 table, without an fp32 copy of it."""
    y = np.empty((len(x), len(table)), np.float32)
    if len(x) <= DECODE_TOKENS and table.dtype == F16:  # for more, widening for BLAS is faster
        x = np.require(x, np.float32, "C")
        job = _multiply(table.view(U16), *table.shape, x, len(x), y)
        work.run([(job, -(-len(table) // _TABLE_ROWS))])
    else:
        for start in range(0, len(table), _TABLE_ROWS):
            rows = slice(start, start + _TABLE_ROWS)
            y[:, rows] = x @ table[rows].astype(np.float32).T
    return y
