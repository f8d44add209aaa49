"""The matvec of Planes below effort 1, from the chosen rows. It is bound by memory.

A group of columns becomes int8 coefficients, input times scale, with one fp32 unit per bucket.
All its ranks share them. Rows are interleaved so that one instruction multiplies and adds several
of them, and the sums stay in that shuffled order, still rotated, until `finish`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from effort.backends.cpu import dots, simd
from effort.backends.cpu.dots import Dots
from effort.backends.cpu.flow import Pointer, Variable, loop, stack
from effort.backends.cpu.matmul import Batch
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.planes import bits
from effort.backends.cpu.planes.bits import BUCKET, BUCKET_BYTES
from effort.backends.cpu.planes.choose import Selection
from effort.backends.cpu.planes.layout import TILE_BUCKETS, Layout, Weights
from effort.backends.cpu.planes.prefetch import Prefetcher
from effort.backends.cpu.simd import Vec

# A task's sums: one per output of a tile, then for each bucket what its fields' middles add.
_MIDDLES = TILE_BUCKETS * BUCKET
SUMS = _MIDDLES + TILE_BUCKETS
FINISH_BUCKETS = 16  # for each task
_ROWS_AT_ONCE = 4
# Counted from here, a group's sum of four-bit fields fits 16 bits, whatever wraps on the way.
_JOINED_ZERO = 8


class _Group(NamedTuple):
    offsets: Pointer  # of its columns' records, padded to whole turns with repeats
    scale_offsets: Pointer
    length: Vec  # with the padding
    ranks: Vec


class _Coefficients(NamedTuple):
    words: Pointer  # `[rows / ways, bucket]`
    units: Pointer  # each bucket's, for rank 0
    sums: Pointer  # each bucket's


def _stage(choice: Selection, number: Vec, layout: Layout, x: Pointer, factors: Pointer) -> _Group:
    start, end = choice.starts[number], choice.starts[number + 1]
    offsets, scale_offsets = (stack(dots.best().group, "i8") for _ in range(2))
    length = end - start + 3 & -_ROWS_AT_ONCE
    for j in loop(length):
        column = choice.order[simd.minimum(start + j, end - 1)]
        offsets[j], scale_offsets[j] = column * layout.record, column * layout.scales_stride
        factors[j] = simd.where(start + j < end, x[column], 0.0)
    return _Group(offsets, scale_offsets, length, choice.ranks[number])


def _quantize(
    tile: Pointer,
    buckets: Vec,
    group: _Group,
    factors: Pointer,
    middles: Pointer,
    ahead: Prefetcher,
    how: Dots,
) -> _Coefficients:
    lanes = max(simd.register_bytes() // 4, 8)
    words, units = stack(how.group // how.ways * TILE_BUCKETS, "u4"), stack(TILE_BUCKETS, "f4")
    values, sums = stack(how.group * lanes, "f4"), stack(TILE_BUCKETS, "i4")
    # A field counts from -1.5, at each rank a quarter as much as at the last.
    offset = (group.ranks.like(256) - (group.ranks.like(256) >> group.ranks * 2)).to("f4") / -128.0
    for rank in (1, 3) if how.joins_ranks else ():
        offset += (group.ranks > rank).to("i4").to("f4") * (_JOINED_ZERO / 4**rank)
    for bucket in loop(buckets, lanes):
        peak = Variable(simd.full(lanes, 1, "i4"))
        for four in loop(group.length, _ROWS_AT_ONCE):
            ahead.advance()
            for j in (four + i for i in range(_ROWS_AT_ONCE)):
                value = (
                    bits.scale_of((tile + group.scale_offsets[j] + bucket).load(lanes)) * factors[j]
                )
                (values + j * lanes).store(value)
                # As integers, so that a NaN is the largest and reaches the result.
                peak.value = simd.maximum(peak.value, abs(value).view("i4"))
        unit = (peak.value.view("f4") + 1e-30) * (1 / 127)
        inverse, total = unit.like(1.0) / unit, Variable(simd.full(lanes, 0, "i4"))
        for j in loop(group.length, how.ways):
            rows = [
                simd.nearest((values + (j + i) * lanes).load(lanes), inverse)
                for i in range(how.ways)
            ]
            total.value += sum(rows[1:], rows[0])
            word = rows[0] & 0xFF
            for byte in range(1, 4):
                word |= (rows[byte % how.ways] & 0xFF) << 8 * byte
            (words + j // how.ways * TILE_BUCKETS + bucket).store(word)
        (units + bucket).store(unit * 0.5)
        (sums + bucket).store(total.value)
        (middles + bucket).add(total.value.to("f4") * (unit * 0.5 * offset))
    return _Coefficients(words, units, sums)


def _interleaved(rows: Sequence[Vec]) -> list[Vec]:
    """Two or four rows' bytes side by side. Vector `t` has the `t`-th part of each bucket."""
    if len(rows) == 2:
        return simd.interleave(*rows)
    pairs = zip(simd.interleave(*rows[:2]), simd.interleave(*rows[2:]), strict=True)
    return [v.view("u1") for a, b in pairs for v in simd.interleave(a.view("u2"), b.view("u2"))]


def _joined(first: Vec, second: Vec) -> list[Vec]:
    """Two ranks as four-bit fields: the even outputs' in one vector, the odd ones' in the other."""
    first, second = first.view("u2"), second.view("u2")
    swapped = (first ^ second >> 2) & 0x3333
    return [(second ^ swapped << 2).view("u1"), (first ^ swapped).view("u1")]


def _add_ranks(
    rows: Pointer, row_bytes: Vec, group: _Group, given: _Coefficients, weight: Vec,
    sums: Pointer, ahead: Prefetcher, how: Dots, ranks: int,
) -> None:  # fmt: skip
    """One rank or two. `weight` is that of the last."""
    width = simd.register_bytes()
    buckets, lanes = width // BUCKET_BYTES, width // how.ways
    of_lanes = [i * buckets // lanes for i in range(lanes)]
    fields = how.fields if ranks == 1 else ((0, 15), (4, 15))
    for byte in loop(row_bytes, width):
        bucket, start = byte // BUCKET_BYTES, simd.full(lanes, 0, how.total_type)
        if ranks == 2:
            start = ((given.sums + bucket).load(buckets) * -_JOINED_ZERO).to("i2").pick(of_lanes)
        totals = [Variable(start) for _ in range(4 * how.ways)]
        for first in loop(group.length, _ROWS_AT_ONCE // ranks):
            ahead.advance()
            for j in (first + i for i in range(0, _ROWS_AT_ONCE // ranks, how.ways)):
                word = (given.words + j // how.ways * TILE_BUCKETS + bucket).load(buckets)
                coefficients = word.pick([i // 4 for i in range(4 * buckets)]).view("i1")
                places = [rows + byte + group.offsets[j + i] for i in range(how.ways)]
                if ranks == 2:
                    loaded = [_joined(p.load(width), (p + row_bytes).load(width)) for p in places]
                else:
                    loaded = [[p.load(width)] for p in places]
                for odd, side_by_side in enumerate(zip(*loaded, strict=True)):
                    for t, vector in enumerate(map(simd.in_order, _interleaved(side_by_side))):
                        for k, (shift, mask) in enumerate(fields):
                            total = totals[4 * t + ranks * k + odd]
                            field = (vector.view("u2") >> shift).view("u1") & mask
                            total.value = simd.in_order(how.add(total.value, field, coefficients))
        unit = ((given.units + bucket).load(buckets) * weight).pick(of_lanes)
        for n, total in enumerate(totals):
            place = sums + byte * 4 + n * lanes
            place.store(simd.multiply_add(total.value.to("f4"), unit, place.load(lanes)))


@Kernel
def add_rows(
    task: Task, weights: Weights, batch: Batch, choices: Pointer, parts: Vec, all_sums: Pointer
) -> None:
    """Sum the chosen rows. Tasks go by tile, vector and part, which is every `parts`-th group."""
    layout, how, vector = weights.layout, dots.best(), task.number // parts % batch.vectors
    tile = weights.tile(batch.experts[vector], task.number // parts // batch.vectors)
    choice, x = Selection.at(choices, layout.inputs, vector), batch.x(vector)
    sums, factors = all_sums + task.number * SUMS, stack(how.group, "f4")
    sums.clear((layout.buckets + 3 & -4) * BUCKET)
    (sums + _MIDDLES).clear(TILE_BUCKETS)
    ahead = Prefetcher(tile, layout, choice, _ROWS_AT_ONCE * simd.register_bytes())
    ahead.aim_at(task.number % parts)
    for number in loop(choice.group_count[0], parts, task.number % parts):
        ahead.catch_up()
        ahead.aim_at(number + parts)
        group = _stage(choice, number, layout, x, factors)
        given = _quantize(tile, layout.buckets, group, factors, sums + _MIDDLES, ahead, how)
        weight, rank = Variable(simd.full(0, 4.0, "f4")), Variable(0)
        for ranks in (2, 1) if how.joins_ranks else (1,):
            for _ in loop((group.ranks - rank.value) // ranks):
                rows = tile + layout.first_row + rank.value * layout.row
                weight.value *= 0.25**ranks
                _add_ranks(rows, layout.row, group, given, weight.value, sums, ahead, how, ranks)
                rank.value += ranks


@Kernel
def finish(task: Task, weights: Weights, batch: Batch, parts: Vec, all_sums: Pointer) -> None:
    """Add up the parts, and undo the rotation. Tasks go by tile, vector and run of buckets."""
    layout, how, vectors = weights.layout, dots.best(), batch.vectors
    runs = (layout.buckets + (FINISH_BUCKETS - 1)) // FINISH_BUCKETS
    first, sums = task.number % runs * FINISH_BUCKETS, all_sums + task.number // runs * parts * SUMS
    count = simd.minimum(layout.buckets - first, FINISH_BUCKETS)
    tile, vector = task.number // runs // vectors, task.number // runs % vectors
    total = stack(FINISH_BUCKETS * BUCKET, "f4")
    middles = Variable(simd.full(FINISH_BUCKETS, 0.0, "f4"))
    total.clear(FINISH_BUCKETS * BUCKET)
    for part in loop(parts):
        middles.value += (sums + part * SUMS + _MIDDLES + first).load(FINISH_BUCKETS)
        for at in loop((count + 3 & -4) * BUCKET, BUCKET):
            (total + at).add((sums + part * SUMS + first * BUCKET + at).load(BUCKET))
    offsets = stack(FINISH_BUCKETS, "f4")
    offsets.store(middles.value)

    side, piece = simd.register_bytes() // BUCKET_BYTES, BUCKET_BYTES // how.ways
    byte, field = np.divmod(np.arange(BUCKET), 4)
    order = (byte // piece * 4 + field) * piece + byte % piece
    masks = np.array([how.fields[k][1] for k in field])
    # A mask may keep the fields below its own, whose sum is then taken off here.
    has_lower = simd.constant(masks & (masks > 3), "f4")
    unshift = simd.constant([4 / 2 ** int(mask).bit_length() for mask in masks], "f4")
    lower = [output - (output % 4 > 0) for output in range(BUCKET)]
    for bucket in loop(count):
        start = total + bucket // side * (side * BUCKET) + bucket % side * piece
        pieces = [(start + n * side * piece).load(piece) for n in range(4 * how.ways)]
        rotated = simd.concatenate(pieces).pick(order.tolist())
        rotated = (rotated - rotated.pick(lower) * has_lower) * unshift + offsets[bucket]
        at = (tile * layout.buckets + first + bucket) * BUCKET
        bits.store_bucket(batch.ys.row(vector), at, rotated, weights.factors(batch.experts[vector]))
