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
_AT_ONCE = 8  # of a bucket's values, whose aims are in registers


def _trials(target: Vec, levels: Vec) -> tuple[Vec, Vec]:
    """The scale bytes to try, and their cells' widths. A bucket of zeros gets the byte 0."""
    reaching = bits.byte_for(simd.full(_LANES, simd.largest_lane(abs(target)), "f4"))
    tried = simd.minimum(simd.maximum(reaching + simd.constant(range(1, -15, -1), "i4"), 1), 255)
    return simd.where(reaching > 0, tried, 0), bits.scale_of(tried) / levels


def _cells(values: Vec, inverse_width: Vec, levels: Vec) -> Vec:
    cells = simd.floor(values * inverse_width)
    return simd.maximum(simd.minimum(cells, levels - 1.0), levels * -1.0)


def _best_scale(target: Vec, levels: Vec) -> tuple[Vec, Vec]:
    """The scale byte that leaves the least squared error, with `levels` on each side of zero."""
    sizes, (tried, widths) = abs(target), _trials(target, levels)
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
    return best.value, target


def _best_scale_across(target: Vec, levels: Vec, across: Pointer) -> tuple[Vec, Vec]:
    """The same with feedback among the values, and what they then aim at. A lane tries a scale."""
    tried, widths = _trials(target, levels)
    values, table = stack(BUCKET, "f4"), stack(2 * _LANES, "f4")
    aims, errors = stack(BUCKET * _LANES, "f4"), stack(BUCKET * _LANES, "f4")
    values.store(target)
    inverses, loss = widths.like(1.0) / widths, Variable(widths.like(0.0))
    for done in loop(BUCKET, _AT_ONCE):
        rows = [done.like(BUCKET - 1 - n) - done for n in range(_AT_ONCE)]
        sums = [Variable(widths.like(values[k])) for k in rows]
        for m in loop(BUCKET, start=rows[0] + 1):
            error = (errors + m * _LANES).load(_LANES)
            for k, aim in zip(rows, sums, strict=True):
                aim.value = simd.multiply_add(error, across[k * BUCKET + m], aim.value)
        for n, m in enumerate(rows):
            decoded = (_cells(sums[n].value, inverses, levels) + 0.5) * widths
            error, miss = widths.like(values[m]) - decoded, sums[n].value - decoded
            loss.value = simd.multiply_add(miss * miss, across[m * BUCKET + m], loss.value)
            (aims + m * _LANES).store(sums[n].value)
            (errors + m * _LANES).store(error)
            for k, aim in zip(rows[n + 1 :], sums[n + 1 :], strict=True):
                aim.value = simd.multiply_add(error, across[k * BUCKET + m], aim.value)
    table.store(simd.concatenate([loss.value, tried.view("f4")]))
    best = Variable(0)
    for trial in loop(SCALES_TRIED, start=1):
        best.value = simd.where(table[trial] < table[best.value], trial, best.value)
    for k in loop(BUCKET):
        values[k] = aims[k * _LANES + best.value]
    return table.view("i4")[best.value + _LANES], values.load(BUCKET)


@Kernel
def _code(
    task: Task,
    weights: Pointer,
    carried: Pointer,
    feedback: Pointer,
    stride: Vec,
    depths: Pointer,
    across: Pointer,
    columns: Vec,
    buckets: Vec,
    codes: Pointer,
    scales: Pointer,
    losses: Pointer,
    *,
    is_across: bool,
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
            byte, aims = (
                _best_scale_across(target.value, levels, across + task.number * BUCKET * BUCKET)
                if is_across
                else _best_scale(target.value, levels)
            )
            scales[at] = byte
            width = bits.scale_of(simd.full(1, byte, "i4")).lane(0) / levels
            cell = _cells(aims, simd.where(byte > 0, width.like(1.0) / width, 0.0), levels)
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
    across: np.ndarray | None = None,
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
    arrays = weights, carried, *given, depths, weights if across is None else across
    work.run([(_code(*arrays, *shape, *results, is_across=across is not None), shape[1])])
    return weights, *results
