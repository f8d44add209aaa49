"""The `bucket_mul` kernels: choose the rows, then add up only those.

Scattering each weight to its position would cost a load and a store a weight. For Q8 the
positions stay in registers instead. Accumulator `s` sums the weights whose position has all the
bits of `s`, which takes one AND and one add for 16 weights; inclusion and exclusion separates
the positions once, at the end. Rows go through in groups, scaled together to fill 16 bits.
"""

import numpy as np
from numba import njit, prange, types

from effort.backends.cpu import halves, simd
from effort.backends.cpu.halves import half_value
from effort.backends.cpu.simd import Pointer, Variable, Vec
from effort.formats.selection import BIN_SHIFT, BINS, FIRST_BIN

LANES = 16
GROUP = 16  # more rows would round each more coarsely; fewer would flush more often
FP16_TILE = 256  # buckets whose outputs stay in the first-level cache


@simd.kernel(types.int32)
def _bin(mean: Vec, x: Vec) -> Vec:
    score = (halves.widen(mean) * x).view("i4") & 0x7FFFFFFF
    return simd.maximum(simd.minimum((score >> BIN_SHIFT) - FIRST_BIN, BINS - 1), 0)


@njit(nogil=True, cache=True)
def _select(stats: np.ndarray, x: np.ndarray, wanted: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows to read, rising, and the input that multiplies each."""
    inputs, loaded = len(x), len(stats)
    bins = np.zeros(loaded, np.uint16)
    cutoff = 0
    if wanted < loaded:
        words = stats.view(np.uint64).reshape(-1)
        for first in range(0, loaded, inputs):
            some, into = words[first : first + inputs], bins[first : first + inputs]
            for i in range(inputs):
                into[i] = _bin(np.uint16(some[i] >> np.uint64(48)), x[i])
        counts = np.zeros(BINS, np.int32)
        for value in bins:
            counts[value] += 1
        cutoff, above = BINS - 1, counts[BINS - 1]
        while above < wanted and cutoff > 1:
            cutoff -= 1
            above += counts[cutoff]
    rows, factors = np.empty(loaded, np.uint32), np.empty(loaded, np.float32)
    count = np.uint64(0)
    for first in range(0, loaded, inputs):
        into = bins[first : first + inputs]
        for i in range(inputs):  # no branch: at half effort it would be a coin toss
            rows[count], factors[count] = first + i, x[i]
            count += np.uint64(into[i] >= cutoff)
    return rows[:count], factors[:count]


def _keep_where(values: Vec, bits: Vec, bit: int) -> Vec:
    if simd.has_feature("avx2"):  # one instruction, where a mask takes two more to build
        return simd.target_intrinsic("llvm.x86.avx2.psign.w", values, bits & bit)
    return simd.where((bits & bit).equals(0), values.like(0), values)


def _signed(values: Vec, bits: Vec) -> Vec:
    if simd.has_feature("avx2"):
        return simd.target_intrinsic("llvm.x86.avx2.psign.w", values, bits | 1)
    return simd.where(bits < 0, values.like(0) - values, values)


@simd.kernel()
def _add_group(
    buckets: Pointer,
    n: Vec,
    starts: Pointer,
    lows: Pointer,
    steps: Pointer,
    unit: Vec,
    sums: Pointer,
) -> None:
    """Add a group to `sums`, `[block, subset, lane]`. `starts` also lists the next group."""
    spread = simd.stack(2 * GROUP * LANES, "i2")
    for row in simd.loop(GROUP):
        for which, source in enumerate((lows, steps)):
            value = simd.full(LANES, (source + row).load(), "i2")
            (spread + (row * 2 + which) * LANES).store(value)
    next_row, next_byte = Variable(n.like(0)), Variable(n.like(0))
    for block in simd.loop(n, LANES):
        column = simd.minimum(block, n - LANES)
        totals = [Variable(simd.full(LANES, 0, "i2")) for _ in range(8)]
        for four in simd.loop(GROUP, 4):
            # A turn reads 64 bytes, and asks for as many of the next group, in the order of memory.
            (buckets + (starts + GROUP + next_row.value).load() + next_byte.value).prefetch()
            more = next_byte.value + 64 < n
            next_row.value = simd.minimum(
                simd.where(more, next_row.value, next_row.value + 1), GROUP - 1
            )
            next_byte.value = simd.where(more, next_byte.value + 64, 0)
            for row in (four + i for i in range(4)):
                bits = (buckets.view("i1") + (starts + row).load() + column).load(LANES).to("i2")
                low, step = ((spread + (row * 2 + which) * LANES).load(LANES) for which in (0, 1))
                scaled = ((bits << 8 & 0x7800).to("i4") * step >> 16).to("i2")
                subsets = [_signed(scaled + low, bits)]
                for bit in (1, 2, 4):
                    subsets += [_keep_where(values, bits, bit) for values in subsets]
                for total, values in zip(totals, subsets, strict=True):
                    total.value += values
        for subset, total in enumerate(totals):
            place = sums + block * 8 + subset * LANES
            place.store(place.load(LANES) + total.value.to("f4") * unit)


@njit(nogil=True, cache=True, fastmath={"reassoc", "contract"})
def _add_q8(
    buckets: np.ndarray, stats: np.ndarray, rows: np.ndarray, factors: np.ndarray, y: np.ndarray
) -> None:
    n, count = buckets.shape[1], len(rows)
    padded = -(-count // GROUP) * GROUP
    starts = np.zeros(padded + GROUP, np.int64)
    lows, steps = np.zeros(padded, np.float32), np.zeros(padded, np.float32)
    for k, row in enumerate(rows):
        starts[k] = np.int64(row) * n
        lows[k] = half_value(stats[row, 0]) * factors[k]
        steps[k] = half_value(stats[row, 1]) * factors[k]
    sums = np.zeros((-(-n // LANES), 8, LANES), np.float32)
    whole = np.empty((2, GROUP), np.int16)
    for first in range(0, padded, GROUP):
        low, step = lows[first:], steps[first:]
        reach, widest = np.float32(1e-30), np.float32(0)
        for k in range(GROUP):
            reach += abs(low[k]) + np.float32(15) * abs(step[k])
            widest = max(widest, abs(step[k]))
        # The sum must fit 16 bits, and so must each step with its five fractional bits.
        unit = max(reach / np.float32(32700), widest / np.float32(1023))
        scale = np.float32(1) / unit
        for k in range(GROUP):
            # The multiply rounds down by nearly half a unit on average, which `low` gives back.
            lost = np.float32(0.45) if step[k] else np.float32(0)
            whole[0, k] = np.int32(np.rint(low[k] * scale + lost))
            whole[1, k] = np.int32(np.rint(step[k] * scale * np.float32(32)))
        _add_group(buckets, n, starts[first:], whole[0], whole[1], unit, sums)
    for block, total in enumerate(sums):
        for bit in (1, 2, 4):
            for subset in range(8):
                if not subset & bit:
                    for lane in range(LANES):
                        total[subset, lane] -= total[subset | bit, lane]
        column = min(block * LANES, n - LANES)
        for lane in range(LANES):
            for position in range(8):
                y[8 * (column + lane) + position] = total[position, lane]


@njit(nogil=True, cache=True)
def _add_short_q8(
    buckets: np.ndarray, stats: np.ndarray, rows: np.ndarray, factors: np.ndarray, y: np.ndarray
) -> None:
    for row, factor in zip(rows, factors):  # noqa: B905
        low, step = half_value(stats[row, 0]) * factor, half_value(stats[row, 1]) * factor
        for bucket, byte in enumerate(buckets[row]):
            level = low + step * (byte >> 3 & 15)
            y[8 * bucket + (byte & 7)] += -level if byte & 0x80 else level


@simd.kernel()
def _scatter_halves(row: Pointer, ahead: Pointer, n: Vec, factor: Vec, y: Pointer) -> None:
    """Sixteen subsets would not fit the registers, so FP16 scatters."""
    for block in simd.loop(n & -8, 8):
        (ahead + block).prefetch()
        products = halves.widen((row + block).load(8)) * factor
        for lane in range(8):
            place = y + (block + lane) * 16 + ((row + block + lane).load() & 15)
            place.store(place.load() + products.lane(lane))


@njit(nogil=True, cache=True)
def _add_fp16(buckets: np.ndarray, rows: np.ndarray, factors: np.ndarray, y: np.ndarray) -> None:
    n = buckets.shape[1]
    for first in range(0, n, FP16_TILE):
        width, tile = min(n - first, FP16_TILE), y[16 * first :]
        for k, factor in enumerate(factors):
            row, ahead = buckets[rows[k], first:], buckets[rows[min(k + 4, len(rows) - 1)], first:]
            _scatter_halves(row, ahead, width, factor, tile)
            for bucket in range(width & -8, width):
                tile[16 * bucket + (row[bucket] & 15)] += half_value(row[bucket]) * factor


@simd.kernel()
def _add_outliers(
    outliers: Pointer,
    pairs: Vec,
    rows: Pointer,
    factors: Pointer,
    count: Vec,
    y: Pointer,
    outputs: Vec,
) -> None:
    def add(pair: Pointer, term: Vec) -> None:
        # A damaged index must not write out of bounds.
        place = y + simd.minimum((pair + 1).load().to("i8"), outputs - 1)
        place.store(place.load() + term)

    for k in simd.loop(count):
        first, factor = outliers + pairs * 2 * (rows + k).load(), (factors + k).load()
        (first + pairs * 64).prefetch()
        for start in simd.loop(pairs & -8, 8):
            residuals = (first + start * 2).view("u4").load(8).to("u2")
            terms = halves.widen(residuals) * factor
            for lane in range(8):
                add(first + (start + lane) * 2, terms.lane(lane))
        for pair in simd.loop(pairs & 7):
            add(first + pair * 2, halves.widen((first + pair * 2).load()) * factor)


@njit(nogil=True, cache=True)
def _add_rows(
    buckets: np.ndarray,
    stats: np.ndarray,
    outliers: np.ndarray,
    rows: np.ndarray,
    factors: np.ndarray,
    y: np.ndarray,
) -> None:
    """Fill `y`, which is zero. `buckets` is bytes in both formats; FP16 has no `outliers` rows."""
    if not len(outliers):
        _add_fp16(buckets.view(np.uint16), rows, factors, y)
        return
    if buckets.shape[1] < LANES:
        _add_short_q8(buckets, stats, rows, factors, y)
    else:
        _add_q8(buckets, stats, rows, factors, y)
    _add_outliers(outliers, outliers.shape[1] // 2, rows, factors, len(rows), y, len(y))


@njit(nogil=True, cache=True, parallel=True)
def multiply_one(
    buckets: np.ndarray,
    stats: np.ndarray,
    outliers: np.ndarray,
    x: np.ndarray,
    wanted: int,
    parts: np.ndarray,
) -> int:
    """One vector, its rows shared between the threads. Each adds into its own row of `parts`."""
    rows, factors = _select(stats, x, wanted)
    # Whole groups, so that the rounding does not depend on the count of threads.
    share = -(-len(rows) // (GROUP * len(parts))) * GROUP
    for thread in prange(len(parts)):
        mine = slice(thread * share, (thread + 1) * share)
        _add_rows(buckets, stats, outliers, rows[mine], factors[mine], parts[thread])
    return len(rows)


@njit(nogil=True, cache=True, parallel=True)
def multiply_many(
    buckets: np.ndarray,
    stats: np.ndarray,
    outliers: np.ndarray,
    x: np.ndarray,
    wanted: int,
    y: np.ndarray,
    counts: np.ndarray,
) -> None:
    """A batch, its vectors shared between the threads."""
    for t in prange(len(x)):
        rows, factors = _select(stats, x[t], wanted)
        _add_rows(buckets, stats, outliers, rows, factors, y[t])
        counts[t] = len(rows)


@njit(nogil=True, cache=True, parallel=True, fastmath={"reassoc", "contract"})
def multiply_halves(table: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
    """`y = x @ table.T` for a dense fp16 table, without an fp32 copy of it."""
    for row in prange(len(table)):
        weights = table[row]
        for t in range(len(x)):
            total, vector = np.float32(0), x[t]
            for i in range(len(weights)):
                total += half_value(weights[i]) * vector[i]
            y[t, row] = total
