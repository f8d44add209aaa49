"""A dense product in bytes, for the many tokens of a calibration. It needs AVX-512's VNNI.

Both sides are rotated along the inputs, which spreads an outlier over its 64 neighbours and leaves
the product as it was. Then each block of a row is rounded to bytes, with a step of its own.
"""

import numpy as np

from effort.backends.cpu import dots, halves, native, simd
from effort.backends.cpu.flow import Pointer, Variable, loop, stack
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.planes.bits import BUCKET, turn_back
from effort.backends.cpu.simd import Vec
from effort.backends.cpu.workspace import Workspace, aligned
from effort.errors import NonFiniteError

_BLOCK, _WORDS = 128, 32  # the inputs that share a step, and their words of four
_LANES, _PANEL = 16, 64  # outputs in a register, and in a task
_TOKENS, _TASK_TOKENS = 6, 96  # whose sums are in registers, and in the first-level cache
_TASK_ROWS, _TASK_COLUMNS = 16, 1024


def runs_here() -> bool:
    return native.target().has("avx512bw") and native.target().has("avx512vnni")


def _load(source: Pointer, lanes: int) -> Vec:
    """Of an array from `halves.as_source`."""
    if source.dtype == "u2":
        return (source.load(lanes).to("u4") << 16).view("f4")
    return source.load(lanes) if source.dtype == "f4" else source.load(lanes).view("f2").to("f4")


@Kernel
def _add_sizes(task: Task, weights: Pointer, rows: Vec, inputs: Vec, sizes: Pointer) -> None:
    first = task.number * _TASK_COLUMNS
    for row in loop(rows):
        for i in loop(simd.minimum(first + _TASK_COLUMNS, inputs), BUCKET, first):
            (sizes + i).add(abs(_load(weights + row * inputs + i, BUCKET)))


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
) -> None:
    first = task.number * _TASK_ROWS
    for row in loop(simd.minimum(first + _TASK_ROWS, rows), start=first):
        for i in loop(inputs, _BLOCK):
            parts = [
                turn_back(_load(source + row * inputs + j, BUCKET) * (factors + j).load(BUCKET))
                for j in (i, i + BUCKET)
            ]
            block, at = simd.concatenate(parts), i // _BLOCK * room + row
            step = simd.largest_lane(abs(block)) / 127.0 + 1e-35
            steps[at] = step + (parts[0].lane(0) + parts[1].lane(0)) * 0.0  # a NaN passes on
            rounded = simd.nearest(block, step.like(1.0) / step)
            (values + at * _BLOCK).store(rounded.to("i1"))
            sums[at] = simd.lane_sum(rounded) * -128  # undoes making the weights unsigned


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
    panel, first = task.number % (outputs // _PANEL), task.number // (outputs // _PANEL)
    first, places = first * _TASK_TOKENS, range(0, _PANEL, _LANES)
    count, results = simd.minimum(tokens - first, _TASK_TOKENS), stack(_TASK_TOKENS * _PANEL, "f4")
    results.clear(count * _PANEL)
    for block in loop(blocks):
        weights = panels + (panel * blocks + block) * (_WORDS * _PANEL)
        for t in loop(count, _TOKENS):
            at = block * tokens + first + t
            totals = [
                [Variable(simd.full(_LANES, (sums + at + r).load(), "i4")) for _ in places]
                for r in range(_TOKENS)
            ]
            for word in loop(_WORDS):
                vectors = [(weights + word * _PANEL + k).load(_LANES).view("u1") for k in places]
                for r, its in enumerate(totals):
                    x = simd.full(_LANES, (words + (at + r) * _WORDS + word).load(), "i4")
                    for total, vector in zip(its, vectors, strict=True):
                        total.value = dots.VNNI.add(total.value, vector, x.view("i1"))
            for r, its in enumerate(totals):
                for k, total in zip(places, its, strict=True):
                    unit = (weight_steps + block * outputs + panel * _PANEL + k).load(_LANES)
                    place, scaled = results + (t + r) * _PANEL + k, total.value.to("f4") * unit
                    place.store(simd.multiply_add(scaled, steps[at + r], place.load(_LANES)))
    for t in loop(count):
        (y + (first + t) * outputs + panel * _PANEL).store((results + t * _PANEL).load(_PANEL))


def _whole_blocks(rows: np.ndarray) -> np.ndarray:
    missing = -rows.shape[1] % _BLOCK
    return np.pad(rows, ((0, 0), (0, missing))) if missing else rows


class BytesProduct:
    """From fp32 `x[tokens, in]` to `x @ weights.T`."""

    def __init__(self, work: Workspace, weights: np.ndarray) -> None:
        self._work, self._outputs = work, len(weights)
        source = _whole_blocks(halves.as_source(weights))
        # The inputs take on their columns' sizes, so that a loud one with small weights is quiet.
        self._sizes = np.zeros(source.shape[1], np.float32)
        tasks = -(-source.shape[1] // _TASK_COLUMNS)
        work.run([(_add_sizes(source, *source.shape, self._sizes), tasks)])
        if not np.isfinite(self._sizes).all():
            raise NonFiniteError
        inverses = np.divide(1, self._sizes, np.zeros_like(self._sizes), where=self._sizes > 1e-30)
        with work.lock:
            words, steps, _ = self._narrowed(source, inverses, _PANEL)
            by_panel = words.reshape(len(words), -1, _PANEL, _WORDS).transpose(1, 0, 3, 2)
            self._panels, self._steps = aligned(by_panel.shape, "i4"), steps.copy()
            np.bitwise_xor(by_panel, -0x7F7F7F80, out=self._panels)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        with self._work.lock:
            narrowed = self._narrowed(_whole_blocks(halves.as_source(x)), self._sizes, _TOKENS)
            (blocks, outputs), tokens = self._steps.shape, narrowed[0].shape[1]
            y = np.empty((tokens, outputs), np.float32)
            job = _multiply(self._panels, self._steps, outputs, blocks, *narrowed, tokens, y)
            self._work.run([(job, outputs // _PANEL * -(-tokens // _TASK_TOKENS))])
        return y[: len(x), : self._outputs]

    def _narrowed(
        self, source: np.ndarray, factors: np.ndarray, multiple: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Words, steps and sums, by block and row, in scratch memory. Added rows get no step."""
        rows, scratch = len(source), self._work.scratch
        shape = source.shape[1] // _BLOCK, rows + -rows % multiple
        words = scratch("words", (*shape, _WORDS), "i4")
        steps, sums = scratch("steps", shape, "f4"), scratch("sums", shape, "i4")
        steps[:, rows:] = 0
        job = _narrow(source, *source.shape, factors, shape[1], words.view("i1"), steps, sums)
        self._work.run([(job, -(-rows // _TASK_ROWS))])
        return words, steps, sums
