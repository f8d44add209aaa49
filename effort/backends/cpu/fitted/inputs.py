"""Vectors as the Fitted matmul takes them: in the stored order, as integers, block by block."""

from effort.backends.cpu import flow, panels, scores, simd
from effort.backends.cpu.fitted.layout import BLOCK, Blocks
from effort.backends.cpu.flow import Pointer, Rows, Variable, as_long_as, loop, stack
from effort.backends.cpu.matmul import Batch
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.panels import Quantized
from effort.backends.cpu.simd import Vec
from effort.formats.planes import RANK_OFFSETS
from effort.formats.selection import BINS

# Up to this depth, an input times a scale is rounded to a byte. Deeper columns are more exact than
# that, and are multiplied as int16. `docs/performance.md` has what the rounding costs.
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
def quantize_inputs(
    task: Task,
    table: Pointer,
    batch: Batch,
    each: Vec,
    scratch: Rows,
    quantized: Quantized,
    masks: Rows,
    *,
    reads_all: bool,
) -> None:
    """Round the inputs to integers, times their columns' norms, which evens the scales."""
    values = scratch.row(task.thread)
    for place in batch.places(task, each):
        vector = batch.order[place]
        matrix, x = Blocks.read(table, batch.experts[vector]), batch.x(vector)
        for first in loop(matrix.columns, 8):
            gathered = simd.from_lanes([x[matrix.inputs[first + n]] for n in range(8)])
            scored = gathered * (matrix.norms + first).load(8)
            (values + first).store(simd.where((matrix.depths + first).load(8) > 0, scored, 0.0))
        if reads_all:
            batch.rows_read[vector] = matrix.loaded_rows
        else:
            batch.rows_read[vector] = _choose(matrix, values, batch.effort[0], masks.row(place))
        for block in loop(matrix.columns // BLOCK):
            deep = matrix.block_depths[block] > DEEPEST_IN_BYTES
            limit = simd.where(deep, simd.full(0, panels.INPUT_RANGE, "f4"), _BYTE_RANGE)
            its = (values + block * BLOCK).load(BLOCK)
            quantized.put(block * batch.vectors + place, its, limit)
