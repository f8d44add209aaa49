"""The matvec of FP16 and Q8: choose the rows, then add up only those.

Scattering each weight to its position would cost a load and a store per weight. For Q8 the
positions stay in registers instead. Accumulator `s` sums the weights whose position has all the
bits of `s`, which takes one AND and one add for 16 weights; inclusion and exclusion separates
the positions once, at the end. Rows go through in groups, scaled together to fill 16 bits.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

from effort.backends.cpu import halves, scores, simd
from effort.backends.cpu.emit import has_feature
from effort.backends.cpu.flow import Pointer, Rows, Variable, as_long_as, loop, stack, when
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.ordered.decode import Weights
from effort.backends.cpu.simd import Vec
from effort.formats import FP16
from effort.formats.selection import BINS

LANES = 16
GROUP = 16  # more rows would round each more coarsely; fewer would flush more often
FP16_TILE = 256  # buckets whose outputs stay in the first-level cache
SUMS_SLACK = 8 * LANES  # the last block of a row may be partly a repeat


class Chosen(NamedTuple):
    """The rows that a vector reads, rising, and the input that multiplies each."""

    rows: Any
    factors: Any
    length: Any  # of the list, or for a whole batch the room that each vector's has

    def at(self, start: Vec, length: Vec) -> Chosen:
        return Chosen(self.rows + start, self.factors + start, length)


@Kernel
def choose(
    task: Task, weights: Weights, xs: Pointer, wanted: Pointer, chosen: Chosen, counts: Pointer
) -> None:
    """List one vector's rows. Zeros follow them."""
    stats, inputs, loaded = weights.stats, weights.inputs, weights.rows
    rows, factors, _ = chosen.at(task.number * chosen.length, loaded)
    x, bins, cutoff = xs + task.number * inputs, rows, Variable(0)
    with when(wanted[0] < loaded):
        for first in loop(loaded, inputs):
            for i in loop(inputs & -8, 8):
                means = ((stats.view("u8") + first + i).load(8) >> 48).to("u2")
                (bins + first + i).store(scores.bin_of(halves.widen(means) * (x + i).load(8)))
            for i in loop(inputs, start=inputs & -8):
                mean = (stats + (first + i) * 4 + 3).load()
                bins[first + i] = scores.bin_of(halves.widen(mean) * x[i])
        histogram = stack(BINS, "i4")
        histogram.clear(BINS)
        for row in loop(loaded):
            histogram[bins[row]] += 1
        cutoff.value, above = cutoff.value + (BINS - 1), Variable(histogram[BINS - 1])
        with as_long_as(lambda: (above.value < wanted[0]) & (cutoff.value > 1)):
            cutoff.value -= 1
            above.value += histogram[cutoff.value]
    count = Variable(0)
    for first in loop(loaded, inputs):
        for i in loop(inputs):  # no branch: at half effort it would be a coin toss
            keep = bins[first + i] >= cutoff.value
            rows[count.value], factors[count.value] = first + i, x[i]
            count.value += keep
    counts[task.number] = count.value
    for array in (rows, factors):
        (array + count.value).clear(2 * GROUP)


def _keep_where(values: Vec, bits: Vec, bit: int) -> Vec:
    if has_feature("avx2"):  # one instruction, where a mask takes two more to build
        return simd.intrinsic("llvm.x86.avx2.psign.w", values, bits & bit)
    return simd.where((bits & bit).equals(0), values.like(0), values)


def _signed(values: Vec, bits: Vec) -> Vec:
    if has_feature("avx2"):
        return simd.intrinsic("llvm.x86.avx2.psign.w", values, bits | 1)
    return simd.where(bits < 0, values.like(0) - values, values)


def _add_group(
    buckets: Pointer,
    n: Vec,
    rows: Pointer,
    lows: Pointer,
    steps: Pointer,
    unit: Vec,
    sums: Pointer,
) -> None:
    """Add a group to `sums`, `[block, subset, lane]`. `rows` also lists the next group."""
    spread = stack(2 * GROUP * LANES, "i2")
    starts = stack(GROUP, "i8")
    for row in loop(GROUP):
        starts[row] = rows[row] * n
        for which, source in enumerate((lows, steps)):
            value = simd.full(LANES, (source + row).load(), "i2")
            (spread + (row * 2 + which) * LANES).store(value)
    next_row, next_byte = Variable(n.like(0)), Variable(n.like(0))
    for block in loop(n, LANES):
        column = simd.minimum(block, n - LANES)
        totals = [Variable(simd.full(LANES, 0, "i2")) for _ in range(8)]
        for four in loop(GROUP, 4):
            # A turn reads 64 bytes, and asks for as many of the next group, in the order of memory.
            (buckets + rows[next_row.value + GROUP] * n + next_byte.value).prefetch()
            more = next_byte.value + 64 < n
            next_row.value = simd.minimum(
                simd.where(more, next_row.value, next_row.value + 1), GROUP - 1
            )
            next_byte.value = simd.where(more, next_byte.value + 64, 0)
            for row in (four + i for i in range(4)):
                bits = (buckets.view("i1") + starts[row] + column).load(LANES).to("i2")
                low, step = ((spread + (row * 2 + which) * LANES).load(LANES) for which in (0, 1))
                scaled = ((bits << 8 & 0x7800).to("i4") * step >> 16).to("i2")
                subsets = [_signed(scaled + low, bits)]
                for bit in (1, 2, 4):
                    subsets += [_keep_where(values, bits, bit) for values in subsets]
                for total, values in zip(totals, subsets, strict=True):
                    total.value += values
        for subset, total in enumerate(totals):
            (sums + block * 8 + subset * LANES).add(total.value.to("f4") * unit)


def _add_q8(weights: Weights, chosen: Chosen, sums: Pointer, y: Pointer) -> None:
    buckets, stats, n = weights.buckets, weights.stats, weights.outputs // weights.size
    sums.clear(n * 8 + SUMS_SLACK)
    ranges, whole = stack(GROUP, "u4"), stack(2 * GROUP, "i2")
    for first in loop(chosen.length, GROUP):
        for k in loop(GROUP):
            ranges[k] = stats.view("u4")[chosen.rows[first + k] * 2]
        bits, factors = ranges.load(GROUP), (chosen.factors + first).load(GROUP)
        low, step = (halves.widen(half.to("u2")) * factors for half in (bits, bits >> 16))
        reach = simd.lane_sum(abs(low) + abs(step) * 15.0) + 1e-30
        # The sum must fit 16 bits, and so must each step with its five fractional bits.
        unit = simd.maximum(simd.largest_lane(abs(step)) / 1023.0, reach / 32700.0)
        scale = unit.like(1.0) / unit
        # The multiply rounds down by nearly half a unit on average, which `low` gives back.
        lost = simd.where(step.equals(0.0), step.like(0.0), 0.45)
        whole.store(simd.nearest(low * scale + lost, 1.0).to("i2"))
        (whole + GROUP).store(simd.nearest(step, scale * 32.0).to("i2"))
        _add_group(buckets, n, chosen.rows + first, whole, whole + GROUP, unit, sums)
    for block in loop(n, LANES):
        totals = [(sums + block * 8 + subset * LANES).load(LANES) for subset in range(8)]
        for bit, subset in itertools.product((1, 2, 4), range(8)):
            if not subset & bit:
                totals[subset] -= totals[subset | bit]
        by_output = [position * LANES + lane for lane in range(LANES) for position in range(8)]
        (y + simd.minimum(block, n - LANES) * 8).store(simd.concatenate(totals).pick(by_output))


def _add_fp16(weights: Weights, chosen: Chosen, y: Pointer) -> None:
    """Sixteen subsets would not fit the registers, so FP16 scatters."""
    buckets, n = weights.buckets, weights.outputs // weights.size
    for first in loop(n, FP16_TILE):
        end = simd.minimum(n, first + FP16_TILE)
        for k in loop(chosen.length):
            row, ahead = (buckets + chosen.rows[k + distance] * n for distance in (0, 4))
            factor = chosen.factors[k]
            for block in loop(end & -8, 8, first):
                (ahead + block).prefetch()
                products = halves.widen((row + block).load(8)) * factor
                for lane in range(8):
                    (y + (block + lane) * 16 + (row[block + lane] & 15)).add(products.lane(lane))
            for bucket in loop(end, start=end & -8):
                product = halves.widen((row + bucket).load()) * factor
                (y + bucket * 16 + (row[bucket] & 15)).add(product)


def _add_outliers(weights: Weights, chosen: Chosen, y: Pointer) -> None:
    pairs, add = weights.pairs, functools.partial(weights.add_outlier, y=y)
    for k in loop(chosen.length):
        first, factor = weights.outliers + pairs * 2 * chosen.rows[k], chosen.factors[k]
        (first + pairs * 64).prefetch()
        for start in loop(pairs & -8, 8):
            terms = halves.widen((first + start * 2).view("u4").load(8).to("u2")) * factor
            for lane in range(8):
                add(first + (start + lane) * 2, terms.lane(lane))
        for pair in loop(pairs & 7):
            add(first + pair * 2, halves.widen((first + pair * 2).load()) * factor)


@Kernel
def add_rows(
    task: Task, weights: Weights, lists: Chosen, counts: Pointer, parts: Vec, sums: Rows, ys: Rows
) -> None:
    """Sum one part of one vector's rows. A part is whole groups, so the rounding is the same."""
    vector, y = task.number // parts, ys.row(task.number)
    share = (counts[vector] + parts * GROUP - 1) // (parts * GROUP) * GROUP
    first = task.number % parts * share
    chosen = lists.at(vector * lists.length + first, simd.minimum(share, counts[vector] - first))
    y.clear(weights.outputs)
    if weights.size == FP16.size:
        _add_fp16(weights, chosen, y)
        return
    short = weights.outputs // weights.size < LANES
    with when(short):
        for k in loop(chosen.length):
            weights.scatter(chosen.rows[k], chosen.factors[k], y)
    with when(short ^ 1):
        _add_q8(weights, chosen, sums.row(task.thread), y)
    _add_outliers(weights, chosen, y)
