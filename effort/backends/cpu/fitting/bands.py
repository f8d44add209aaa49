"""Passes over a band of a matrix's rows, in the source's type, and over its codes."""

import numpy as np

from effort.backends.cpu import halves, simd
from effort.backends.cpu.flow import Pointer, Variable, loop, stack, when
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.planes.bits import BUCKET, butterflies
from effort.backends.cpu.simd import Vec
from effort.backends.cpu.workspace import Workspace
from effort.formats import Fitted
from effort.formats.fitted import stored_order
from effort.formats.planes import SIGNS

LANES = 16
_TASK_COLUMNS = 256


def takes(band: np.ndarray) -> bool:
    return not band.shape[1] % LANES


@Kernel
def _row_sizes(task: Task, band: Pointer, rows: Vec, inputs: Vec, sizes: Pointer) -> None:
    first = task.number * BUCKET
    for row in loop(simd.minimum(first + BUCKET, rows), start=first):
        total, peak = (Variable(simd.full(LANES, 0.0, "f4")) for _ in range(2))
        for i in loop(inputs, LANES):
            size = abs(halves.load_floats(band + row * inputs + i, LANES))
            total.value, peak.value = total.value + size, simd.maximum(size, peak.value)
        sizes[row] = simd.lane_sum(total.value) / inputs
        sizes[rows + row] = simd.largest_lane(peak.value)


def row_sizes(work: Workspace, band: np.ndarray) -> tuple[np.ndarray, float]:
    """As `PlainArithmetic.row_sizes`. A NaN is sure to be in a mean."""
    sizes = np.empty((2, len(band)), np.float32)
    work.run([(_row_sizes(halves.as_source(band), *band.shape, sizes), -(-len(band) // BUCKET))])
    return sizes[0], float(sizes.max())


@Kernel
def _energies(
    task: Task, band: Pointer, rows: Vec, inputs: Vec, weighing: Pointer, sums: Pointer
) -> None:
    first = task.number * BUCKET
    for row in loop(simd.minimum(first + BUCKET, rows), start=first):
        for i in loop(inputs, LANES):
            values = halves.load_floats(band + row * inputs + i, LANES)
            (sums + task.number * inputs + i).add(values * values * weighing[row])


def column_energies(work: Workspace, band: np.ndarray, weighing: np.ndarray) -> np.ndarray:
    sums = np.zeros((-(-len(band) // BUCKET), band.shape[1]), np.float32)
    job = _energies(halves.as_source(band), *band.shape, weighing.astype("f4"), sums)
    work.run([(job, len(sums))])
    return sums.sum(axis=0)


def _turned(vectors: list[Vec]) -> list[Vec]:
    """The transpose of a square."""
    half, lanes = len(vectors) // 2, np.arange(len(vectors))
    picks = (lanes // 2 + lanes % 2 * len(vectors)).tolist()
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [a.shuffle(b, [p + up for p in picks]) for a, b in pairs for up in (0, half)]
    return vectors


@Kernel
def _columns(
    task: Task,
    band: Pointer,
    rows: Vec,
    inputs: Vec,
    factors: Pointer,
    outputs: Vec,
    out: Pointer,
    *,
    rotates: bool,
) -> None:
    """The lanes are columns until the last step, so a rotation adds whole vectors."""
    first, left = task.number % (outputs // BUCKET), task.number // (outputs // BUCKET)
    first, left, values = first * BUCKET, left * _TASK_COLUMNS, stack(BUCKET * LANES, "f4")
    for column in loop(simd.minimum(left + _TASK_COLUMNS, inputs), LANES, left):
        for top in loop(BUCKET, LANES):
            found = []
            for row in (first + top + k for k in range(LANES)):
                place = band + simd.minimum(row, rows - 1) * inputs + column
                (place + 4 * LANES).prefetch()
                found.append(halves.load_floats(place, LANES) * factors[row])
            for k, value in enumerate(_turned(butterflies(found) if rotates else found)):
                (values + k * BUCKET + top).store(value)
        for lane in loop(LANES):
            parts = simd.parts((values + lane * BUCKET).load(BUCKET), LANES)
            place = out + (column + lane) * outputs + first
            place.store(simd.concatenate(butterflies(parts) if rotates else parts))


def columns(work: Workspace, band: np.ndarray, levels: np.ndarray | None = None) -> np.ndarray:
    """As `PlainArithmetic.rotated`, or without `levels` as `transposed`."""
    factors = np.ones(len(band)) if levels is None else levels * np.resize(SIGNS / 8, len(band))
    factors = np.pad(factors.astype("f4"), (0, -len(band) % BUCKET))
    out = np.empty((band.shape[1], len(factors)), np.float32)
    given = halves.as_source(band), *band.shape, factors, len(factors), out
    tasks = len(factors) // BUCKET * -(-len(out) // _TASK_COLUMNS)
    work.run([(_columns(*given, rotates=levels is not None), tasks)])
    return out


@Kernel
def _pack(
    task: Task, codes: Pointer, outputs: Vec, order: Pointer, ranks: Pointer, planes: Pointer
) -> None:
    """One column. A product gathers the fields of a word's four codes at its top."""
    column, length = task.number, outputs // 8
    for rank in loop(Fitted.all_ranks):
        start, rows, half_rows = (ranks[rank * 3 + n] for n in range(3))
        source, shift = codes + order[column] * outputs, rank.like(6) - rank * 2
        with when(column < rows):
            for i in loop(outputs, BUCKET):
                fields = (source + i).load(BUCKET).view("u4") >> shift & 0x03030303
                place = planes + (start + column * 2) * length + i // 4
                place.store((fields * 0x01041040 >> 24).to("u1"))
        with when((column >= rows) & (column < rows + half_rows)):
            for i in loop(outputs, BUCKET):
                fields = (source + i).load(BUCKET).view("u8") >> shift + 1 & 0x0101010101010101
                place = planes + (start + rows + column) * length + i // 8
                place.store((fields * 0x0102040810204080 >> 56).to("u1"))


def pack_planes(work: Workspace, codes: np.ndarray, depths: np.ndarray) -> np.ndarray:
    """The `planes` of `formats.fitted.pack`."""
    fmt, order = Fitted.of_depths(depths), stored_order(depths)
    planes = np.empty((fmt.bits, codes.shape[1] // 8), np.uint8)
    ranks = np.array([fmt.rank(r) for r in range(fmt.all_ranks)], np.int64)
    if len(order):
        work.run([(_pack(codes, codes.shape[1], order, ranks, planes), len(order))])
    return planes
