"""A dense product in bytes, for the many tokens of a calibration. It needs AVX2.

Both sides are rotated along the inputs, which spreads an outlier over its 64 neighbours and leaves
the product as it was. Then each block of a row is rounded to bytes, with a step of its own.

Without VNNI, the fast product of bytes has sums of 16 bits. A step then also bounds the length of
what one lane adds up, so that by Cauchy-Schwarz no sum can overflow. That costs the weights a bit.
"""

from typing import NamedTuple

import numpy as np

from effort.backends.cpu import dots, halves, native, simd
from effort.backends.cpu.fitting.layers import new_array
from effort.backends.cpu.flow import LINE, Pointer, Variable, loop, stack
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.planes.bits import BUCKET, inverse_rotation
from effort.backends.cpu.simd import Vec
from effort.backends.cpu.workspace import Workspace, aligned
from effort.errors import NonFiniteError

_TOKENS, _TASK_TOKENS = 6, 192  # whose sums are in registers, and in the cache
_TASK_ROWS, _TASK_COLUMNS = 16, 1024
_WEIGHTS_LENGTH, _INPUTS_LENGTH = 146.0, 216.0  # rounding adds under 3, and 149 * 219 < 2^15


class Tiling(NamedTuple):
    dots: dots.Dots
    block: int  # the inputs that share a step
    lanes: int  # the outputs in a register
    panel: int  # and in a task
    offset: int  # makes the weights unsigned, and is one more than the largest

    @property
    def words(self) -> int:
        return self.block // 4


VNNI = Tiling(dots.VNNI, 4 * BUCKET, 16, 64, 128)
AVX512 = Tiling(dots.PAIRS, BUCKET, 16, 64, 64)
AVX2 = Tiling(dots.PAIRS, BUCKET, 8, 16, 64)


def runs_here() -> bool:
    return native.target().has("avx2")


def _tiling() -> Tiling:
    cpu = native.target()
    return VNNI if cpu.has_vnni else AVX512 if cpu.has("avx512bw") else AVX2


@Kernel
def _add_sizes(task: Task, weights: Pointer, rows: Vec, inputs: Vec, sizes: Pointer) -> None:
    first = task.number * _TASK_COLUMNS
    for row in loop(rows):
        for i in loop(simd.minimum(first + _TASK_COLUMNS, inputs), BUCKET, first):
            (sizes + i).add(abs(halves.load_floats(weights + row * inputs + i, BUCKET)))


def _by_lane(values: Vec, ways: int) -> Vec:
    """The sums of a block's values, for each lane of the total that a word of them goes to."""
    while values.lanes > 4:
        values = Vec.__add__(*simd.parts(values, values.lanes // 2))
    while values.lanes > 4 // ways:
        values = dots.add_neighbours(values)
    return values


@Kernel
def _narrow(
    task: Task,
    source: Pointer,
    rows: Vec,
    inputs: Vec,
    factors: Pointer,
    room: Vec,
    values: Pointer,
    steps: Pointer,
    sums: Pointer,
    *,
    are_weights: bool,
) -> None:
    first, tiling = task.number * _TASK_ROWS, _tiling()
    for row in loop(simd.minimum(first + _TASK_ROWS, rows), start=first):
        for i in loop(inputs, tiling.block):
            parts = [
                inverse_rotation(
                    halves.load_floats(source + row * inputs + j, BUCKET)
                    * (factors + j).load(BUCKET)
                )
                for j in (i + k for k in range(0, tiling.block, BUCKET))
            ]
            block, at = simd.concatenate(parts), i // tiling.block * room + row
            peak = simd.largest_lane(abs(block)) + 1e-33
            step = peak / (tiling.offset - 1.0 if are_weights else 127.0)
            if tiling.dots.ways == 2:
                shares = block * (peak.like(1.0) / peak)  # whose squares stay within fp32
                length = peak * simd.sqrt(simd.largest_lane(_by_lane(shares * shares, 2)))
                most = _WEIGHTS_LENGTH if are_weights else _INPUTS_LENGTH
                step = simd.maximum(step, length / most)
            steps[at] = sum((part.lane(0) * 0.0 for part in parts), step)  # a NaN passes on
            rounded = simd.nearest(block, step.like(1.0) / step)
            (values + at * tiling.block).store((rounded + tiling.offset * are_weights).to("i1"))
            undoing = _by_lane(rounded, tiling.dots.ways) * -tiling.offset
            (sums + at).store(undoing.to(tiling.dots.total_type).view("i4"))


@Kernel
def _multiply(
    task: Task,
    panels: Pointer,
    weight_steps: Pointer,
    outputs: Vec,
    blocks: Vec,
    words: Pointer,
    steps: Pointer,
    sums: Pointer,
    tokens: Vec,
    y: Pointer,
) -> None:
    """Tasks go by run of tokens, and then by panel."""
    tiling = _tiling()
    lanes, width = tiling.lanes, tiling.panel
    panel, first = task.number % (outputs // width), task.number // (outputs // width)
    first, places = first * _TASK_TOKENS, range(0, width, lanes)
    count, results = simd.minimum(tokens - first, _TASK_TOKENS), stack(_TASK_TOKENS * width, "f4")
    results.clear(count * width)
    ahead = -(-tiling.words * width // _TASK_TOKENS)
    for block in loop(blocks):
        weights = panels + (panel * blocks + block) * (tiling.words * width)
        units = weight_steps + (panel * blocks + block) * width
        for t in loop(count, _TOKENS):
            at = block * tokens + first + t
            # The next block's weights come from memory, a share with each run of tokens.
            for line in range(0, _TOKENS * ahead, LINE // 4):
                (weights + tiling.words * width + t * ahead + line).prefetch()
            for r, its in enumerate(_totals(weights, words + at * tiling.words, sums + at)):
                for k, total in zip(places, its, strict=True):
                    place = results + (t + r) * width + k
                    scaled = total.to("f4") * (units + k).load(lanes)
                    place.store(simd.multiply_add(scaled, steps[at + r], place.load(lanes)))
    for t in loop(count):
        (y + (first + t) * outputs + panel * width).store((results + t * width).load(width))


def _totals(weights: Pointer, words: Pointer, sums: Pointer) -> list[list[Vec]]:
    """One block's integer products, by token and register. On the way, a sum may wrap around."""
    tiling = _tiling()
    lanes, places = tiling.lanes, range(0, tiling.panel, tiling.lanes)
    starts = [simd.full(lanes, (sums + r).load(), "i4") for r in range(_TOKENS)]
    totals = [[Variable(start.view(tiling.dots.total_type)) for _ in places] for start in starts]
    for word in loop(tiling.words):
        vectors = [(weights + word * tiling.panel + k).load(lanes).view("u1") for k in places]
        for r, its in enumerate(totals):
            x = simd.full(lanes, (words + r * tiling.words + word).load(), "i4").view("i1")
            for total, vector in zip(its, vectors, strict=True):
                total.value = tiling.dots.add(total.value, vector, x)
    return [[_widened(total.value) for total in its] for its in totals]


def _widened(total: Vec) -> Vec:
    return total if total.dtype == "i4" else dots.pair_products(total, total.like(1))


def _whole_blocks(rows: np.ndarray) -> np.ndarray:
    missing = -rows.shape[1] % _tiling().block
    return np.pad(rows, ((0, 0), (0, missing))) if missing else rows


class BytesProduct:
    """From fp32 `x[tokens, in]` to `x @ weights.T`."""

    def __init__(self, work: Workspace, weights: np.ndarray) -> None:
        self._work, self._outputs, self._tiling = work, len(weights), _tiling()
        source, width = _whole_blocks(halves.as_source(weights)), self._tiling.panel
        # The inputs take on their columns' sizes, so that a loud one with small weights is quiet.
        self._sizes = np.zeros(source.shape[1], np.float32)
        tasks = -(-source.shape[1] // _TASK_COLUMNS)
        work.run([(_add_sizes(source, *source.shape, self._sizes), tasks)])
        if not np.isfinite(self._sizes).all():
            raise NonFiniteError
        inverses = np.divide(1, self._sizes, np.zeros_like(self._sizes), where=self._sizes > 1e-30)
        with work.lock:
            words, steps, _ = self._narrowed(source, inverses, are_weights=True)
            by_panel = words.reshape(len(words), -1, width, words.shape[2]).transpose(1, 0, 3, 2)
            self._panels = aligned(by_panel.shape, "i4")
            self._panels[:] = by_panel
            self._steps = steps.reshape(len(steps), -1, width).swapaxes(0, 1).copy()

    def __call__(self, x: np.ndarray) -> np.ndarray:
        with self._work.lock:
            source = _whole_blocks(halves.as_source(x))
            narrowed = self._narrowed(source, self._sizes, are_weights=False)
            (panels, blocks, width), tokens = self._steps.shape, narrowed[0].shape[1]
            _, y = new_array(tokens, panels * width)
            job = _multiply(self._panels, self._steps, y.shape[1], blocks, *narrowed, tokens, y)
            self._work.run([(job, panels * -(-tokens // _TASK_TOKENS))])
        return y[: len(x), : self._outputs]

    def _narrowed(
        self, source: np.ndarray, factors: np.ndarray, are_weights: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Words, steps and sums, by block and row, in scratch memory. Added rows get no step."""
        rows, scratch, tiling = len(source), self._work.scratch, self._tiling
        multiple = tiling.panel if are_weights else _TOKENS
        shape = source.shape[1] // tiling.block, rows + -rows % multiple
        words = scratch("words", (*shape, tiling.words), "i4")
        steps, sums = scratch("steps", shape, "f4"), scratch("sums", shape, "i4")
        steps[:, rows:] = 0
        given = source, *source.shape, factors, shape[1], words.view("i1"), steps, sums
        self._work.run([(_narrow(*given, are_weights=are_weights), -(-rows // _TASK_ROWS))])
        return words, steps, sums
