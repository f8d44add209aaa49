"""Vectors as the Fitted product takes them: in the stored order, as integers, block by block."""

from effort.backends.cpu import flow, panels, scores, simd
from effort.backends.cpu.fitted.layout import BLOCK, Blocks
from effort.backends.cpu.flow import Pointer, Variable, as_long_as, loop, stack
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.product import Assignment
from effort.backends.cpu.simd import Vec
from effort.formats.planes import RANK_OFFSETS
from effort.formats.selection import BINS

# Up to this depth, an input times a scale is rounded to a byte. Deeper columns are more exact than
# that, and are multiplied as int16.
DEEPEST_IN_BYTES = 5
_BYTE_RANGE = float(int(127 * 2**15 / panels.WEIGHT_RANGE))
_ROW_BINS = BINS + max(RANK_OFFSETS)


def _choose(matrix: Blocks, values: Pointer, effort: Vec, masks: Pointer) -> Vec:
    """Leave in each column's mask the bits that the effort reads, and return their count."""
    sizes = stack(_ROW_BINS, "i4")
    sizes.clear(_ROW_BINS)
    for column in loop(matrix.columns):
        found, depth = scores.bin_of(values[column]), matrix.depths[column]
        for rank, offset in enumerate(RANK_OFFSETS):
            size = simd.minimum(simd.maximum(depth - 2 * rank, 0), 2)
            sizes[found + offset] += simd.where(found > 0, size, 0)
    wanted = scores.rows_wanted(effort, matrix.all_rows)
    cutoff, reached = Variable(_ROW_BINS), Variable(0)
    with as_long_as(lambda: (reached.value < wanted) & (cutoff.value > 1)):
        cutoff.value -= 1
        reached.value += sizes[cutoff.value]

    everything = wanted >= matrix.loaded_rows
    for first in loop(matrix.columns, BLOCK):
        found = scores.bin_of((values + first).load(BLOCK))
        depths, kept = (matrix.depths + first).load(BLOCK).to("i4"), found.like(0)
        for offset in RANK_OFFSETS:
            kept += simd.where((found > 0) & (found + offset >= cutoff.value), kept.like(2), 0)
        kept = simd.where(everything, depths, simd.minimum(kept, depths))
        levels = kept.like(flow.count(1) << matrix.block_depths[first // BLOCK])
        (masks + first).store((levels - (levels >> kept)).to("i2"))
        (values + first).store(simd.where(kept > 0, (values + first).load(BLOCK), 0.0))
    return simd.where(everything, matrix.loaded_rows, reached.value)


@Kernel
def pack(
    task: Task,
    table: Pointer,
    assigned: Pointer,
    vectors: Vec,
    xs: Pointer,
    x_stride: Vec,
    sharing: Vec,
    each: Vec,
    effort: Pointer,
    most_columns: Vec,
    all_values: Pointer,
    packed: Pointer,
    units: Pointer,
    masks: Pointer,
    rows_read: Pointer,
    *,
    reads_all: bool,
) -> None:
    """Inputs as `[block, vector, BLOCK]`, times their columns' norms, which evens the scales."""
    assignment, values = Assignment.at(assigned, vectors), all_values + task.thread * most_columns
    for place in loop(simd.minimum((task.number + 1) * each, vectors), start=task.number * each):
        vector = assignment.order[place]
        matrix, x = (
            Blocks.read(table, assignment.experts[vector]),
            xs + vector // sharing * x_stride,
        )
        for first in loop(matrix.columns, 8):
            gathered = simd.from_lanes([x[matrix.inputs[first + n]] for n in range(8)])
            scored = gathered * (matrix.norms + first).load(8)
            (values + first).store(simd.where((matrix.depths + first).load(8) > 0, scored, 0.0))
        if reads_all:
            rows_read[vector] = matrix.loaded_rows
        else:
            rows_read[vector] = _choose(matrix, values, effort[0], masks + place * most_columns)
        for block in loop(matrix.columns // BLOCK):
            deep, at = matrix.block_depths[block] > DEEPEST_IN_BYTES, block * vectors + place
            limit = simd.where(deep, simd.full(0, panels.INPUT_RANGE, "f4"), _BYTE_RANGE)
            integers, units[at] = panels.quantize((values + block * BLOCK).load(BLOCK), limit)
            (packed + at * BLOCK).store(integers)
