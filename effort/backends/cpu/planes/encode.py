"""Encoding Planes.

A vector's 16 lanes are 16 input columns, so the rotation is additions between whole vectors, and
a bucket's peak needs no reduction across lanes. A task takes a tile that fits the cache.
"""

import numpy as np

from effort.backends.cpu import halves, simd
from effort.backends.cpu.flow import Pointer, Variable, loop, stack
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.planes import bits
from effort.backends.cpu.planes.bits import BUCKET, BUCKET_BYTES
from effort.backends.cpu.simd import Vec
from effort.backends.cpu.workspace import Workspace
from effort.errors import NonFiniteError
from effort.formats import Planes, planes
from effort.io.arrays import Tensors

LANES = 16
TILE_COLUMNS = 256
TILE_BUCKETS = 4  # a cache line of each row
_STRIDE = TILE_COLUMNS + LANES  # so that a bucket's 64 values fall in different cache sets
_NOT_FINITE = -1


@Kernel
def _sum_rows(task: Task, source: Pointer, outputs: Vec, inputs: Vec, sums: Pointer) -> None:
    """A lane adds at most 8,192 halves, which fp64 holds exactly."""
    first, whole = task.number * BUCKET, inputs & -LANES
    for row in loop(simd.minimum(first + BUCKET, outputs), start=first):
        weights = source + row * inputs
        last = halves.load_weights(weights + (inputs - LANES), LANES) & halves.MAGNITUDE
        last = simd.where(simd.constant(range(LANES), "i2") >= whole + LANES - inputs, last, 0)
        total, peak = Variable(halves.widen(last).to("f8")), Variable(last)
        for i in loop(whole, LANES):
            sizes = halves.load_weights(weights + i, LANES) & halves.MAGNITUDE
            total.value += halves.widen(sizes).to("f8")
            peak.value = simd.maximum(peak.value, sizes)
        units = simd.lane_sum((total.value * 2.0**24).to("i8"))
        sums[row] = simd.where(simd.largest_lane(peak.value) < 0x7C00, units, _NOT_FINITE)


def _rotate_eights(
    source: Pointer, outputs: Vec, inputs: Vec, factors: Pointer, top: Vec, width: Vec, out: Pointer
) -> None:
    """Level a bucket's rows, and do the strides 1, 2 and 4. Padding has a factor of zero."""
    for eight in loop(BUCKET, 8):
        rows = [top + eight + i for i in range(8)]
        starts = [source + simd.minimum(row, outputs - 1) * inputs for row in rows]
        for column in loop(width, LANES):
            column = simd.minimum(column, width - LANES)
            values = []
            for row, start in zip(rows, starts, strict=True):
                (start + inputs * 8 + column).prefetch()
                weights = halves.widen(halves.load_weights(start + column, LANES))
                values.append(weights * factors[row])
            for i, value in enumerate(bits.butterflies(values)):
                (out + (eight + i) * _STRIDE + column).store(value)


def _finish_rotation(values: Pointer, rotated: Pointer) -> Vec:
    """The strides 8, 16 and 32. Returns each column's peak."""
    peak = Variable(simd.full(LANES, 0.0, "f4"))
    for i in loop(8):
        eights = [(values + (i + 8 * j) * _STRIDE).load(LANES) for j in range(8)]
        for j, value in enumerate(bits.butterflies(eights)):
            (rotated + (i + 8 * j) * LANES).store(value)
            peak.value = simd.maximum(peak.value, abs(value))
    return peak.value


def _pack(rotated: Pointer, reciprocal: Vec, lines: Pointer) -> None:
    """Write 16 bytes for each rank and column, into `lines[rank, column, 64]`."""

    def code(output: Vec) -> Vec:
        level = simd.floor((rotated + output * LANES).load(LANES) * reciprocal).to("i4")
        return (simd.minimum(simd.maximum(level, -128), 127) + 128).view("u4")

    words = stack(16 * LANES, "u4")  # by rank and by word of the 16 bytes
    for at in loop(4):
        fours = [[code(at * 16 + 4 * byte + k) for byte in range(4)] for k in range(4)]
        codes = [a | b << 8 | c << 16 | d << 24 for a, b, c, d in fours]
        for n, value in enumerate(reversed(bits.transpose_fields(codes))):
            (words + (at + 4 * n) * LANES).store(value)
    for rank in loop(4):
        turned = [(words + (rank * 4 + word) * LANES).load(LANES) for word in range(4)]
        for _ in range(2):
            turned = [half for i in (0, 1) for half in simd.interleave(turned[i], turned[i + 2])]
        for lane in range(LANES):
            line = lines + (rank * TILE_COLUMNS + lane) * (TILE_BUCKETS * BUCKET_BYTES)
            line.store(turned[lane % 4].part(lane & -4, 4))


@Kernel
def _encode_tile(
    task: Task,
    source: Pointer,
    outputs: Vec,
    inputs: Vec,
    factors: Pointer,
    ranks: Vec,
    rows: Pointer,
    scales: Pointer,
) -> None:
    n, across = (outputs + (BUCKET - 1)) // BUCKET, (inputs + (TILE_COLUMNS - 1)) // TILE_COLUMNS
    left = simd.minimum(task.number % across * TILE_COLUMNS, inputs - LANES)
    first, line = task.number // across * TILE_BUCKETS, TILE_BUCKETS * BUCKET_BYTES
    width = simd.minimum(inputs - left, TILE_COLUMNS)
    buckets = simd.minimum(n - first, TILE_BUCKETS)
    values, rotated = stack(BUCKET * _STRIDE, "f4"), stack(BUCKET * LANES, "f4")
    lines, peaks = stack(4 * TILE_COLUMNS * line, "u1"), stack(TILE_BUCKETS * TILE_COLUMNS, "u1")
    for bucket in loop(buckets):
        top = (first + bucket) * BUCKET
        _rotate_eights(source + left, outputs, inputs, factors, top, width, values)
        for column in loop(width, LANES):
            column = simd.minimum(column, width - LANES)
            byte = bits.byte_for(_finish_rotation(values + column, rotated))
            (peaks + bucket * TILE_COLUMNS + column).store(byte.to("u1"))
            scale = bits.scale_of(byte)
            reciprocal = simd.where(byte > 0, scale.like(128.0) / scale, 0.0)
            _pack(rotated, reciprocal, lines + column * line + bucket * BUCKET_BYTES)
    for rank in loop(ranks):
        for column in loop(width):
            row = rows + ((rank * inputs + left + column) * n + first) * BUCKET_BYTES
            (row + n * (16 * BUCKET_BYTES)).prefetch()
            for at in loop(buckets * BUCKET_BYTES, BUCKET_BYTES):
                held = lines + (rank * TILE_COLUMNS + column) * line + at
                (row + at).store(held.load(BUCKET_BYTES))
    for column in loop(width):
        for bucket in loop(buckets):
            scales[(left + column) * n + first + bucket] = peaks[bucket * TILE_COLUMNS + column]


@Kernel
def _norms(
    task: Task, scales: Pointer, inputs: Vec, n: Vec, squares: Pointer, norms: Pointer
) -> None:
    first = task.number * TILE_COLUMNS
    for column in loop(simd.minimum(first + TILE_COLUMNS, inputs), start=first):
        total = Variable(simd.full(0, 0.0, "f8"))
        for bucket in loop(n):
            total.value += squares[scales[column * n + bucket]]
        norms[column] = simd.sqrt(total.value / n)


def encode_planes(work: Workspace, source: np.ndarray, fmt: Planes, out: Tensors) -> None:
    outputs, inputs = source.shape
    n, wide = out["scales"].shape[1], max(inputs, LANES)
    rows, scales = out["planes"], out["scales"]
    if inputs < LANES:  # too narrow for one vector: work in padded arrays and cut the result out
        source = np.pad(source, ((0, 0), (0, wide - inputs)))
        rows, scales = np.empty((fmt.ranks, wide, rows.shape[1]), "u1"), np.empty((wide, n), "u1")

    sums = np.empty(outputs, np.int64)
    work.run([(_sum_rows(source, outputs, wide, sums), n)])
    if sums.min() == _NOT_FINITE:
        raise NonFiniteError
    out["gains"][:] = planes.gain_bytes(sums, inputs)

    # The signs and the rotation's 1/8 go into each row's factor, where they are exact too.
    factors = np.zeros((n, BUCKET), np.float32)
    factors.reshape(-1)[:outputs] = planes.SCALES[out["gains"]] / (8 * planes.HEADROOM)
    tile = _encode_tile(source, outputs, wide, factors * planes.SIGNS, fmt.ranks, rows, scales)
    norms = _norms(scales, inputs, n, np.square(planes.SCALES, dtype="f8"), out["norms"])
    across = -(-wide // TILE_COLUMNS)
    work.run([(tile, across * -(-n // TILE_BUCKETS))], [(norms, across)])
    if inputs < LANES:
        out["planes"][:] = rows[:, :inputs].reshape(out["planes"].shape)
        out["scales"][:] = scales[:inputs]
