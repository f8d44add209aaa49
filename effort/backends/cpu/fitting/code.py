"""Coding a block of columns with error feedback. A task takes one bucket through all of them."""

import numpy as np

from effort.backends.cpu import simd
from effort.backends.cpu.flow import Pointer, Variable, loop, stack, when
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.planes import bits
from effort.backends.cpu.simd import Vec
from effort.backends.cpu.workspace import Workspace
from effort.formats import Fitted
from effort.formats.fitted import SCALES_TRIED

BUCKET = Fitted.size
MOST_COLUMNS = 128
_LANES = 16  # of the scales to try, of which the first `SCALES_TRIED` count


def _best_scale(target: Vec, levels: Vec) -> Vec:
    """The scale byte that leaves the least squared error, with `levels` on each side of zero."""
    sizes = abs(target)
    reaching = bits.byte_for(simd.full(_LANES, simd.largest_lane(sizes), "f4"))
    tried = simd.minimum(simd.maximum(reaching + simd.constant(range(1, -15, -1), "i4"), 1), 255)
    widths = bits.scale_of(tried) / levels
    table = stack(3 * _LANES, "f4")
    for row, values in enumerate((tried, widths * widths, widths.like(1.0) / widths)):
        (table + row * _LANES).store(values)
    best, least = Variable(0), Variable(simd.full(0, np.inf, "f4"))
    for n in loop(SCALES_TRIED):
        cells = sizes * table[n + 2 * _LANES]
        missed = cells - simd.minimum(simd.floor(cells), levels - 1.0) - 0.5
        error = simd.lane_sum(missed * missed) * table[n + _LANES]
        best.value = simd.where(error < least.value, table.view("i4")[n], best.value)
        least.value = simd.minimum(error, least.value)
    return simd.where(reaching.lane(0) > 0, best.value, 0)


@Kernel
def _code(
    task: Task,
    weights: Pointer,
    carried: Pointer,
    feedback: Pointer,
    stride: Vec,
    depths: Pointer,
    columns: Vec,
    buckets: Vec,
    codes: Pointer,
    scales: Pointer,
    losses: Pointer,
) -> None:
    errors = stack(MOST_COLUMNS * BUCKET, "f4")
    for done in loop(columns):
        j = columns - 1 - done
        at = j * buckets + task.number
        for ahead in (weights, carried):
            for line in range(0, BUCKET, 16):
                (ahead + (at - buckets) * BUCKET + line).prefetch()
        true = (weights + at * BUCKET).load(BUCKET)
        target = Variable(true + (carried + at * BUCKET).load(BUCKET))
        for i in loop(columns, start=j + 1):
            error = (errors + i * BUCKET).load(BUCKET)
            target.value = simd.multiply_add(error, feedback[j * stride + i], target.value)
        decoded, depth = Variable(simd.full(BUCKET, 0.0, "f4")), depths[j]
        with when(depth > 0):
            levels = (depth.like(1) << depth - 1).to("f4")
            scales[at] = byte = _best_scale(target.value, levels)
            width = bits.scale_of(simd.full(1, byte, "i4")).lane(0) / levels
            cell = simd.floor(target.value * simd.where(byte > 0, width.like(1.0) / width, 0.0))
            cell = simd.maximum(simd.minimum(cell, levels - 1.0), levels * -1.0)
            decoded.value = (cell + 0.5) * width
            (codes + at * BUCKET).store(
                ((cell + levels).to("i4") << depth.like(8) - depth).to("u1")
            )
        left = target.value - decoded.value
        losses[at] = simd.lane_sum(left * left)
        for place in (errors + j * BUCKET, weights + at * BUCKET):
            place.store(true - decoded.value)


def code_buckets(
    work: Workspace,
    weights: np.ndarray,
    carried: np.ndarray,
    feedback: np.ndarray | None,
    depths: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """As `PlainArithmetic.code_buckets`. Only `feedback` may have a stride."""
    assert len(weights) <= MOST_COLUMNS
    shape = len(weights), weights.shape[1] // BUCKET
    results = np.zeros(weights.shape, "u1"), np.zeros(shape, "u1"), np.empty(shape, "f4")
    given = (
        (np.zeros(len(weights), "f4"), 0)
        if feedback is None
        else (feedback, feedback.strides[0] // 4)
    )
    work.run([(_code(weights, carried, *given, depths, *shape, *results), shape[1])])
    return weights, *results
