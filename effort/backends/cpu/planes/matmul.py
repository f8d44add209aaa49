"""The matmul of Planes at effort 1, which reads every loaded row.

A strip of buckets, one register wide, is unpacked into int16 panels with its scales multiplied in,
and every vector uses them. Decoding is bound by memory, so its tasks each sweep a run of whole
records. Prefill is bound by arithmetic, so its tasks each keep a few buckets' sums in the cache.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from effort.backends.cpu import dots, flow, panels, simd
from effort.backends.cpu.flow import LINE, Pointer, Variable, loop, stack, when
from effort.backends.cpu.matmul import CHUNK_TOKENS, Batch
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.panels import Quantized
from effort.backends.cpu.planes import bits
from effort.backends.cpu.planes.bits import BUCKET, BUCKET_BYTES
from effort.backends.cpu.planes.layout import Layout, Weights
from effort.backends.cpu.simd import Vec

DECODE_DEPTH, PREFILL_DEPTH = 32, 128  # the inputs of a panel
TASK_BUCKETS = 4  # in prefill: a cache line of each row
FINISH_BUCKETS = 16  # for each task
PREFILL_SUMS = CHUNK_TOKENS * TASK_BUCKETS * BUCKET
_LANES = 16
_QUARTERS = 4  # the panels of a strip: each has a quarter of each bucket


def _side() -> int:
    """The buckets of a strip."""
    return simd.register_bytes() // BUCKET_BYTES


@Kernel
def quantize_inputs(
    task: Task, weights: Weights, batch: Batch, each: Vec, quantized: Quantized, *, depth: int
) -> None:
    """Round the inputs to int16, times their columns' norms, which evens the weights."""
    for place in batch.places(task, each):
        vector, inputs = batch.order[place], weights.layout.inputs
        x, norms = batch.x(vector), weights.norms(batch.experts[vector])
        batch.rows_read[vector] = weights.layout.ranks * inputs
        for first in loop(inputs, depth):
            parts = []
            for i in (first + n for n in range(0, depth, _LANES)):
                part = (x + simd.minimum(i, inputs)).load(_LANES) * (norms + i).load(_LANES)
                parts.append(simd.where(simd.constant(range(_LANES), "i4") < inputs - i, part, 0.0))
            quantized.put(first // depth * batch.vectors + place, simd.concatenate(parts))


class _Strip(NamedTuple):
    """`depth` columns of a strip, from the column `first` and the tile's bucket `bucket`."""

    layout: Layout
    tile: Pointer
    inverse_norms: Pointer
    first: Vec
    bucket: Vec
    depth: int

    def column(self, number: Vec) -> Vec:
        """Those past the last repeat it, and their steps are zero."""
        return simd.minimum(self.first + number, self.layout.inputs - 1)


def _steps(strip: _Strip) -> tuple[Pointer, Vec]:
    """The scales over their norms as int16 `[pair of columns, bucket, 2]`, and each lane's unit."""
    side, lane = _side(), np.arange(_LANES)
    length = strip.depth * side
    scale_bytes, ratios, steps = stack(length, "u1"), stack(length, "f4"), stack(length, "i2")
    for i in loop(strip.depth, 2):
        places = [strip.column(i + n) * strip.layout.scales_stride for n in (0, 1)]
        a, b = ((strip.tile + at + strip.bucket).load(side) for at in places)
        (scale_bytes + i * side).store(
            a.shuffle(b, [n // 2 + n % 2 * side for n in range(2 * side)])
        )
    peak, columns = Variable(simd.full(_LANES, 0.0, "f4")), lane // (2 * side) * 2 + lane % 2
    for at in loop(length, _LANES):
        inverses = (strip.inverse_norms + strip.first + at // side).load(_LANES // side)
        ratio = bits.scale_of((scale_bytes + at).load(_LANES)) * inverses.pick(columns.tolist())
        (ratios + at).store(ratio)
        peak.value = simd.maximum(peak.value, ratio)
    largest = peak.value
    for stride in (s for s in (1, 2, 4, 8) if s == 1 or s >= 2 * side):
        largest = simd.maximum(largest, largest.pick((lane ^ stride).tolist()))
    unit = largest * (1 / panels.WEIGHT_RANGE) + 1e-30
    inverse = unit.like(1.0) / unit
    for at in loop(length, _LANES):
        (steps + at).store(simd.saturate(simd.nearest((ratios + at).load(_LANES), inverse), "i2"))
    return steps, unit.pick([n // 4 * 2 for n in range(panels.lanes())])


def _unpack(strip: _Strip, unpacked: Pointer, prefetch: Callable[[Pointer], None]) -> Vec:
    """Fill `unpacked[quarter, pair of columns, field, lane]`. Returns the weights' units."""
    layout, width, lanes = strip.layout, simd.register_bytes(), panels.lanes()
    steps, unit = _steps(strip)
    # A rank that is not loaded reads a constant, which leaves each code in its interval's middle.
    sources = []
    for rank in range(1, 4):
        filler, loaded = stack(width, "u1"), layout.ranks > rank
        filler.store(simd.full(width, layout.ranks.equals(rank).to("i8") * 0xAA, "u1"))
        row = strip.tile + layout.first_row + layout.row * rank + strip.bucket * BUCKET_BYTES
        sources.append((flow.either(loaded, row, filler), simd.where(loaded, flow.count(-1), 0)))
    top = strip.tile + layout.first_row + strip.bucket * BUCKET_BYTES
    low_bytes = simd.full(width, layout.ranks.equals(4).to("i8") * 0x80, "u1")
    for pair in loop(strip.depth // 2):
        records = [strip.column(pair * 2 + n) * layout.record for n in (0, 1)]
        prefetch(top + records[0])
        rows = [[(top + at).load(width) ^ 0xAA for at in records]]  # which makes the codes signed
        rows += [[(row + (at & moves)).load(width) for at in records] for row, moves in sources]
        step = (steps.view("i4") + pair * _side()).load(_side())
        step = step.pick([n // 4 for n in range(lanes)]).view("i2")
        for half in (0, 1):
            ranks = [simd.interleave(*row)[half].view("u4") for row in reversed(rows)]
            for field, codes in enumerate(bits.transpose_fields(ranks)):
                for n, wide in enumerate(simd.interleave(low_bytes, codes.view("u1"))):
                    at = (pair + (2 * half + n) * strip.depth // 2) * 4 + field
                    (unpacked + at * lanes).store(dots.multiply_high(wide.view("i2"), step))
    return unit


def _add_strip(
    strip: _Strip,
    x: panels.PanelInputs,
    sums: Pointer,
    vectors: Vec,
    prefetch: Callable[[Pointer], None],
) -> None:
    """Add to `sums[quarter, vectors, field, lane]`."""
    shape = strip.depth // 2, 4 * panels.lanes()
    unpacked = stack(_QUARTERS * shape[0] * shape[1], "i4")
    unit = _unpack(strip, unpacked, prefetch)
    for quarter in loop(_QUARTERS):
        panel, its = unpacked + quarter * (shape[0] * shape[1]), sums + quarter * vectors * shape[1]
        panels.multiply(panels.of_shorts(), panel, shape, unit, x, its)


def _rotated(sums: Pointer, bucket: Vec, place: Vec, vectors: Vec) -> Vec:
    """One vector's sums for a bucket, from those of a run of strips, in the outputs' order."""
    lanes, within = panels.lanes(), bucket % _side()
    start = sums + (bucket - within) * BUCKET * vectors + place * (4 * lanes) + within * 4
    pieces = [
        (start + vectors * (quarter * 4 * lanes) + field * lanes).load(4)
        for quarter in range(_QUARTERS)
        for field in range(4)
    ]
    return simd.concatenate(pieces).pick(
        [o // 16 * 16 + o % 4 * 4 + o % 16 // 4 for o in range(64)]
    )


@Kernel
def decode_step(
    task: Task, weights: Weights, batch: Batch, quantized: Quantized, parts: Vec, all_sums: Pointer
) -> None:
    """Partial sums for a few vectors. Tasks go by segment, tile and part: a run of the columns."""
    layout, depth, part = weights.layout, DECODE_DEPTH, task.number % parts
    number, side, vectors = task.number // parts % layout.tiles, _side(), batch.vectors
    place, count, expert = batch.segment(task.number // parts // layout.tiles)
    with when(count > 0):
        tile, groups = weights.tile(expert, number), (layout.inputs + (depth - 1)) // depth
        start, stop = groups * part // parts, groups * (part + 1) // parts
        sums = all_sums + (part * layout.all_buckets + number * layout.buckets) * BUCKET * vectors
        strips, width = (layout.buckets + (side - 1)) // side, 4 * panels.lanes()
        for quarter in loop(strips * _QUARTERS):
            (sums + (quarter * vectors + place) * width).clear(count * width)

        # The next group's records are asked for in the order of memory, at the pace of the work.
        lines = 8 * simd.register_bytes() // LINE + 1
        step = (layout.record * 2 + strips * lines - 1) // (strips * lines)
        ahead, rows = Variable(0), tile + (layout.first_row - LINE)

        def prefetch(_: Pointer) -> None:
            for _line in range(lines):
                (rows + ahead.value).prefetch()
                ahead.value += step

        for line in loop((start + 1) * depth * layout.record, LINE, start * depth * layout.record):
            (rows + line).prefetch()
        for group in loop(stop, start=start):
            x = quantized.get(group * vectors + place, count, depth)
            ahead.value = simd.minimum(group + 1, stop - 1) * depth * layout.record
            for bucket in loop(layout.buckets, side):
                inverses = weights.inverse_norms(expert)
                strip = _Strip(layout, tile, inverses, group * depth, bucket, depth)
                its = sums + bucket * BUCKET * vectors + place * width
                _add_strip(strip, x, its, vectors, prefetch)


@Kernel
def finish(task: Task, weights: Weights, batch: Batch, parts: Vec, all_sums: Pointer) -> None:
    """Add up the partial sums, and undo the rotation. Tasks go by vector and run of buckets."""
    layout, vectors = weights.layout, batch.vectors
    buckets = layout.tiles * layout.buckets
    runs = (buckets + (FINISH_BUCKETS - 1)) // FINISH_BUCKETS
    place, first = task.number // runs, task.number % runs * FINISH_BUCKETS
    vector = batch.order[place]
    y, factors = batch.ys.row(vector), weights.factors(batch.experts[vector])
    for bucket in loop(simd.minimum(first + FINISH_BUCKETS, buckets), start=first):
        total = Variable(simd.full(BUCKET, 0.0, "f4"))
        for part in loop(parts):
            total.value += _rotated(all_sums, part * layout.all_buckets + bucket, place, vectors)
        bits.store_bucket(y, bucket * BUCKET, total.value, factors)


@Kernel
def prefill(
    task: Task, weights: Weights, batch: Batch, quantized: Quantized, all_sums: Pointer
) -> None:
    """The whole matmul for many vectors. Tasks go by segment, tile and run of buckets."""
    layout, depth = weights.layout, PREFILL_DEPTH
    runs = (layout.buckets + (TASK_BUCKETS - 1)) // TASK_BUCKETS
    number, left = task.number // runs % layout.tiles, task.number % runs * TASK_BUCKETS
    place, count, expert = batch.segment(task.number // runs // layout.tiles)
    with when(count > 0):
        tile, sums = weights.tile(expert, number), all_sums + task.thread * PREFILL_SUMS
        buckets = simd.minimum(layout.buckets - left, TASK_BUCKETS)
        sums.clear(count * (TASK_BUCKETS * BUCKET))

        def prefetch(top: Pointer) -> None:
            for column in (depth, depth + 1):
                for rank in range(4):
                    row = simd.minimum(layout.ranks - 1, rank) * layout.row
                    (top + layout.record * column + row).prefetch()

        for first in loop(layout.inputs, depth):
            x = quantized.get(first // depth * batch.vectors + place, count, depth)
            for bucket in loop(buckets, _side()):
                inverses = weights.inverse_norms(expert)
                strip = _Strip(layout, tile, inverses, first, left + bucket, depth)
                _add_strip(strip, x, sums + bucket * BUCKET * count, count, prefetch)
        for n in loop(count):
            for bucket in loop(buckets):
                at = (number * layout.buckets + left + bucket) * BUCKET
                rotated, y = _rotated(sums, bucket, n, count), batch.ys.row(batch.order[place + n])
                bits.store_bucket(y, at, rotated, weights.factors(expert))
