"""The kernel that encodes FP16 and Q8.

A vector's 16 lanes are 16 input columns, and they stay so until the last store. Ranking is then
a sorting network between registers, and the stats and outliers of 16 bucket rows come out side
by side with no branch and no reduction across lanes. A strip of columns is ranked into scratch
that fits the cache, `[column group, rank, bucket, lane]`, and finished from there.
"""

from collections.abc import Callable

from effort.backends.cpu import halves, networks, simd
from effort.backends.cpu.flow import Pointer, Variable, loop, stack
from effort.backends.cpu.halves import MAGNITUDE, SIGN
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.simd import Vec
from effort.formats import Q8
from effort.io.arrays import INFINITY

LANES = 16
LEAST_BUCKETS = 16  # what one transposed store covers; shorter rows get padded output
SCRATCH_PADDING = 10  # a block of zeros, and an offset that spreads ranks over cache sets
Q8_MAGNITUDE = 0x7FF8  # without the position bits
PREFETCH_ROWS = 16  # about as far ahead as memory is slow


def _rank(
    source: Pointer, inputs: Vec, first: Vec, groups: Vec, n: Vec, scratch: Pointer, size: int
) -> Vec:
    """Rank every bucket of a strip. Returns the largest magnitude, to tell a NaN or overflow."""
    largest = Variable(simd.full(LANES, 0, "u2"))
    for bucket in loop(n):
        for group in loop(groups):
            column = simd.minimum(first + group * LANES, inputs - LANES)
            keys = []
            for position in range(size):
                row = source + (bucket * size + position) * inputs + column
                (row + inputs * PREFETCH_ROWS).prefetch()  # no hardware follows this stride
                bits = halves.load_weights(row, LANES)
                # Above: the magnitude. Below: what is stored, rotated to put the sign last and
                # with the position inverted, so that among equals the lowest comes first.
                above = bits << 1
                below = (above & (0x10000 - 2 * size) | bits >> 15) | (size - 1 - position) << 1
                keys.append(_interleave(below, above))
            ranked = [networks.sort_falling([key[side] for key in keys]) for side in (0, 1)]
            for rank, pair in enumerate(zip(*ranked, strict=True)):
                below = _lower_halves(*pair)
                stored = (below >> 1 | below << 15) ^ (size - 1)
                if rank == 0:
                    largest.value = simd.maximum(largest.value, stored & MAGNITUDE)
                line = (group * size + rank) * (n + SCRATCH_PADDING)
                (scratch + (line + bucket + 2) * LANES).prefetch()
                (scratch + (line + bucket) * LANES).store(stored)
    return simd.largest_lane(largest.value)


# Lane orders that keep within 128-bit blocks, where widening and narrowing are one instruction.
_SIDES = ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15])


def _interleave(below: Vec, above: Vec) -> list[Vec]:
    picks = [[lane + half for lane in side for half in (0, LANES)] for side in _SIDES]
    return [below.shuffle(above, side).view("u4") for side in picks]


def _lower_halves(left: Vec, right: Vec) -> Vec:
    order = _SIDES[0] + _SIDES[1]
    return left.view("u2").shuffle(right.view("u2"), [2 * order.index(i) for i in range(LANES)])


def _mean_and_least(line: Pointer, n: Vec, mask: int, out: Pointer) -> tuple[Vec, Vec]:
    """fp64 holds the sum of 8,192 halves exactly. Meanwhile `out` is brought into the cache."""
    total = Variable(simd.full(LANES, 0.0, "f8"))
    least = Variable(simd.full(LANES, mask, "u2"))
    for bucket in loop(n):
        (out + bucket * LANES).prefetch()
        sizes = (line + bucket * LANES).load(LANES) & mask
        total.value += halves.widen(sizes).to("f8")
        least.value = simd.minimum(least.value, sizes)
    return halves.round_once(total.value / n), least.value


def _store_stats(stats: Pointer, columns: list[Vec]) -> None:
    for lane, row in enumerate(networks.transpose(columns * 2)):
        (stats + 4 * lane).store(row.part(0, 4))


def _store_rows(out: Pointer, width: Vec, pair_or_half: Callable[[Vec], Vec]) -> None:
    """Transpose 16 rows of `width` buckets into place. The last block may overlap the others."""
    per_lane = 2 // out.dtype.itemsize
    block = 8 * per_lane
    for start in loop(width, block):
        start = simd.minimum(start, width - block)
        vectors = [pair_or_half(start + i * per_lane) for i in range(8)]
        for lane, row in enumerate(networks.transpose(vectors)):
            (out + width * lane + start).store(row)


def _finish_halves(line: Pointer, n: Vec, buckets: Pointer, stats: Pointer, mask: int) -> None:
    mean, _ = _mean_and_least(line, n, mask, buckets)
    _store_stats(stats, [mean] * 4)
    width = simd.maximum(n, LEAST_BUCKETS)
    _store_rows(buckets, width, lambda bucket: (line + bucket * LANES).load(LANES))


def _nine_largest(line: Pointer, n: Vec) -> Pointer:
    """Each row's top keys, `[9, LANES]`: magnitude, inverted bucket, sign, position."""
    for extra in range(7):  # zeros in later buckets lose every tie
        (line + (n + extra) * LANES).store(simd.full(LANES, 0, "u2"))
    top = stack(9 * LANES, "u4")
    for side in loop(LANES, 8):  # 8 lanes at a time, so that the keys stay in registers
        kept = [Variable(simd.full(8, 0, "u4")) for _ in range(9)]
        for start in loop(n, 8):
            inverted = simd.full(8, (start ^ 0x3FFF) << 4, "u4")
            keys = []
            for i in range(8):
                bits = (line + (start + i) * LANES + side).load(8).to("u4")
                # The product lays copies at bits 0 and 16; the shift brings the sign to bit 3.
                key = bits * 0x10001 & (Q8_MAGNITUDE << 16 | 7) | bits >> 12 & 8
                keys.append(key | inverted - (i << 4))
            best, ninth = networks.merge_largest(
                [variable.value for variable in kept[:8]], networks.sort_falling(keys)
            )
            for variable, key in zip(
                kept, [*best, simd.maximum(kept[8].value, ninth)], strict=True
            ):
                variable.value = key
        for place, variable in enumerate(kept):
            (top + place * LANES + side).store(variable.value)
    return top


def _finish_q8(
    line: Pointer, n: Vec, buckets: Pointer, stats: Pointer, outliers: Pointer, pairs: Vec
) -> None:
    def size_of(keys: Vec) -> Vec:
        return halves.widen((keys >> 16).to("u2") & Q8_MAGNITUDE)

    mean, least = _mean_and_least(line, n, Q8_MAGNITUDE, buckets)
    top, used = _nine_largest(line, n), simd.minimum(pairs, n - 1)
    smallest = halves.widen(least).to("f8")
    span = size_of((top + used * LANES).load(LANES)).to("f8") - smallest
    low_bits = halves.round_once(smallest + span * (1 / 32))
    step_bits = halves.round_once(span * (1 / 16))
    _store_stats(stats, [low_bits, step_bits, mean, mean])
    low, step = halves.widen(low_bits), halves.widen(step_bits)
    per_step = simd.where(step > 0.0, step.like(1.0) / step, 0.0)

    # Clamping the halves first is cheaper than clamping floats. This is past the top level.
    beyond = halves.round_once(low.to("f8") + step.to("f8") * 16.0) + 1
    beyond = simd.minimum(beyond, INFINITY - 1)

    def code_of(bits: Vec) -> Vec:
        # Between the levels `size - low` is exact, and the true quotient is either on a
        # boundary or 2^-13 from one. The error here is below 2^-18, so the bias makes it exact.
        size = halves.widen(simd.minimum(simd.maximum(bits & Q8_MAGNITUDE, low_bits), beyond))
        level = simd.multiply_add(size - low, per_step, 0.5 + 2.0**-14)
        return simd.minimum(simd.saturate(level.to("i4"), "i2"), 15).view("u2")

    for pair in loop(pairs):
        keys = (top + pair * LANES).load(LANES)
        size = size_of(keys)
        lost = size.to("f8") - low - step.to("f8") * code_of((keys >> 16).to("u2"))
        residual = halves.round_once(simd.where((keys & 8) > 0, lost * -1.0, lost))
        index = (keys >> 4 & 0x3FFF ^ 0x3FFF) << 3 | keys & 7
        both = simd.where(pair < used, index << 16 | residual, 0)
        for lane in range(LANES):
            (outliers.view("u4") + pairs * lane + pair).store(both.lane(lane))

    def byte(bucket: Vec) -> Vec:
        bits = (line + bucket * LANES).load(LANES)
        return (bits & SIGN) >> 8 | bits & 7 | code_of(bits) << 3

    width = simd.maximum(n, LEAST_BUCKETS)
    _store_rows(buckets, width, lambda bucket: byte(bucket) | byte(bucket + 1) << 8)


@Kernel
def strip(
    task: Task,
    source: Pointer,
    inputs: Vec,
    n: Vec,
    width: Vec,
    scratches: Pointer,
    scratch_length: Vec,
    buckets: Pointer,
    stats: Pointer,
    outliers: Pointer,
    pairs: Vec,
    peaks: Pointer,
    *,
    size: int,
) -> None:
    """Encode `width` columns. Bytes are Q8's, and halves FP16's or Q8's before quantizing."""
    first, scratch = task.number * width, scratches + task.thread * scratch_length
    groups = (simd.minimum(width, inputs - first) + (LANES - 1)) // LANES
    peaks[task.number] = _rank(source, inputs, first, groups, n, scratch, size)
    for rank in loop(size):
        for group in loop(groups):
            line = scratch + (group * size + rank) * (n + SCRATCH_PADDING) * LANES
            row = rank * inputs + simd.minimum(first + group * LANES, inputs - LANES)
            places = buckets + row * simd.maximum(n, LEAST_BUCKETS), stats + row * 4
            if buckets.dtype == "u1":
                _finish_q8(line, n, *places, outliers + row * pairs * 2, pairs)
            else:
                _finish_halves(line, n, *places, Q8_MAGNITUDE if size == Q8.size else MAGNITUDE)
