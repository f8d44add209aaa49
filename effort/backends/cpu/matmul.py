"""A matmul as phases of a program, so that a whole model can run without leaving the kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from effort.backends.cpu import simd
from effort.backends.cpu.flow import LINE, Pointer, Rows, loop
from effort.backends.cpu.native import Arguments, Task
from effort.backends.cpu.panels import Quantized
from effort.backends.cpu.pool import Phase, Program
from effort.backends.cpu.simd import Vec
from effort.backends.cpu.workspace import Workspace
from effort.formats import Matrix, selection

# Up to here a matmul is bound by memory, as in decoding, and each vector's result is the same as it
# would be alone.
DECODE_TOKENS = 16
CHUNK_TOKENS = 256  # the most of one matmul, which bounds its scratch memory
_MOST_OUTPUTS = 1 << 22  # likewise a bound: vectors times outputs, for a tall matrix


class Assignment(NamedTuple):
    """Which expert takes each vector. Each array has one item to spare."""

    experts: Any
    order: Any  # the vectors, sorted by their experts
    starts: Any  # in `order`, of each segment: the vectors of one expert. Unused ones are empty

    @classmethod
    def to_first_expert(cls, vectors: int) -> Assignment:
        array = np.zeros((3, vectors + 1), np.int32)
        array[1], array[2, 1:] = np.arange(vectors + 1), vectors
        return cls(*array)

    def fill(self, chosen: np.ndarray) -> None:
        self.experts[:-1], self.order[:-1] = chosen, np.argsort(chosen, kind="stable")
        starts = np.flatnonzero(np.diff(chosen[self.order[:-1]], prepend=-1))
        self.starts[: len(starts)], self.starts[len(starts) :] = starts, len(chosen)


class Batch(NamedTuple):
    """`Operands` as a kernel gets them."""

    xs: Rows
    ys: Rows
    vectors: Any
    sharing: Any
    effort: Any
    rows_read: Any
    experts: Any
    order: Any
    starts: Any

    def x(self, vector: Vec) -> Pointer:
        return self.xs.row(vector // self.sharing)

    def places(self, task: Task, each: Vec) -> Iterator[Vec]:
        """A loop over a task's places in `order`, where every task takes `each`."""
        return loop(simd.minimum((task.number + 1) * each, self.vectors), start=task.number * each)

    def segment(self, number: Vec) -> tuple[Vec, Vec, Vec]:
        """A segment's first place in `order`, its count of vectors, and its expert."""
        first = self.starts[number]
        return first, self.starts[number + 1] - first, self.experts[self.order[first]]


class Operands(NamedTuple):
    """Where a matmul finds its inputs and leaves its results. The arrays are the caller's."""

    x: np.ndarray  # `[rows, at least in]`, with memory to spare after it
    y: np.ndarray  # from `results`, a row for each vector
    effort: np.ndarray  # one fp64
    rows_read: np.ndarray  # uint32, for each vector
    assignment: Assignment
    per_token: int = 1  # vectors, each for another expert
    lane: int = 0  # matmuls that run side by side need scratch memory of their own

    @property
    def vectors(self) -> int:
        return len(self.y)

    @property
    def sharing(self) -> int:
        """How many vectors take each row of `x`."""
        return len(self.y) // len(self.x)

    @property
    def decoding(self) -> bool:
        return self.vectors <= DECODE_TOKENS * self.per_token

    def chunk(self, start: int, stop: int) -> Operands:
        """Some whole tokens' vectors, for kernels that take them in their given order."""
        assignment = self.assignment._replace(experts=self.assignment.experts[start:])
        x, y = self.x[start // self.sharing : stop // self.sharing], self.y[start:stop]
        return self._replace(x=x, y=y, rows_read=self.rows_read[start:], assignment=assignment)

    def batch(self) -> Arguments:
        shape = Rows.of(self.x), Rows.of(self.y), self.vectors, self.sharing
        return Arguments(Batch(*shape, self.effort, self.rows_read, *self.assignment))


def results(work: Workspace, name: object, vectors: int, outputs: int) -> np.ndarray:
    """Scratch rows of whole cache lines. One more keeps them out of each other's cache sets."""
    return work.scratch(name, (vectors, -(-outputs // 16) * 16 + LINE // 4), np.float32)


def chunks(vectors: int, most: int = CHUNK_TOKENS) -> list[slice]:
    """Even chunks, so that none is left too short to share the work of unpacking weights."""
    count = -(-vectors // most)
    return [slice(vectors * n // count, vectors * (n + 1) // count) for n in range(count)]


class PhasedMatrices:
    """A projection's packed matrices, one for each expert, whose matmul can join a program."""

    padded_outputs: int  # that the kernels write

    def __init__(self, work: Workspace, matrices: Sequence[Matrix]) -> None:
        self.work, self.experts = work, len(matrices)
        self.inputs, self.outputs = matrices[0].inputs, matrices[0].outputs
        self._rows = {(matrix.all_rows, matrix.loaded_rows) for matrix in matrices}
        self._programs: dict[tuple[int, bool], tuple[Program, Operands]] = {}

    def phases(self, given: Operands, reads_all: bool) -> list[Phase]:
        raise NotImplementedError

    def reads_all(self, effort: float) -> bool:
        """Whether the effort leaves no rows to choose between."""
        return all(selection.rows_wanted(effort, rows) >= loaded for rows, loaded in self._rows)

    def scratch(self, given: Operands, name: str, length: int, dtype: str) -> np.ndarray:
        return self.work.scratch((name, given.lane), length, dtype)

    def quantized(self, given: Operands, inputs: int, per_panel: int) -> Arguments:
        """Scratch memory for the inputs as integers."""
        panels = -(-inputs // per_panel) * given.vectors
        values = self.scratch(given, "quantized", panels * per_panel, "i2")
        return Arguments(Quantized(values, self.scratch(given, "units", panels, "f4")))

    def segments(self, given: Operands) -> int:
        return min(self.experts, given.vectors)

    def __call__(
        self, x: np.ndarray, experts: np.ndarray | None, effort: float
    ) -> tuple[np.ndarray, np.ndarray]:
        y, counts = np.empty((len(x), self.outputs), np.float32), np.empty(len(x), np.uint32)
        reads_all = self.reads_all(effort)
        most = min(max(_MOST_OUTPUTS // self.outputs, 3 * DECODE_TOKENS), CHUNK_TOKENS)
        for some in chunks(len(x), most):
            with self.work.lock:
                program, given = self._program(some.stop - some.start, reads_all)
                given.x[:], given.effort[0] = x[some], effort
                if self.experts > 1:
                    chosen = np.zeros(len(x), int) if experts is None else experts.astype(int)
                    given.assignment.fill(chosen[some])
                self.work.start(program)
                y[some], counts[some] = given.y[:, : self.outputs], given.rows_read
        return y, counts

    def compile(self) -> None:
        with self.work.lock:
            for vectors, reads_all in ((1, False), (1, True), (DECODE_TOKENS + 1, True)):
                self._program(vectors, reads_all)

    def _program(self, vectors: int, reads_all: bool) -> tuple[Program, Operands]:
        if made := self._programs.get((vectors, reads_all)):
            return made
        given = Operands(
            self.work.scratch("x", (vectors, self.inputs), np.float32),
            results(self.work, "y", vectors, self.padded_outputs),
            np.ones(1),
            np.zeros(vectors, np.uint32),
            Assignment.to_first_expert(vectors),
        )
        made = Program(self.phases(given, reads_all), given.decoding), given
        if given.decoding:
            self._programs[vectors, reads_all] = made
        return made
