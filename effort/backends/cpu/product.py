"""A product as phases of a program, so that a whole model can run without leaving the kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from effort.backends.cpu.flow import LINE, Pointer
from effort.backends.cpu.pool import Phase, Program
from effort.backends.cpu.simd import Vec
from effort.backends.cpu.workspace import Workspace
from effort.formats import Matrix, selection

# Up to here a product is bound by memory, as in a reply, and each vector's result is the same as
# it would be alone.
BRIEF_TOKENS = 16
MOST_TOKENS = 256  # of one product, which bounds its scratch memory
_MOST_OUTPUTS = 1 << 22  # likewise a bound: vectors times outputs, for a tall matrix


class Assignment(NamedTuple):
    """Which expert takes each vector: the rows of one array, or in a kernel pointers to them."""

    experts: Any
    order: Any  # the vectors, sorted by their experts
    starts: Any  # in `order`, of each segment: the vectors of one expert. Unused ones are empty

    @staticmethod
    def array(vectors: int) -> np.ndarray:
        """With every vector for the first expert."""
        array = np.zeros((3, vectors + 1), np.int32)
        array[1], array[2, 1:] = np.arange(vectors + 1), vectors
        return array

    @classmethod
    def at(cls, array: Pointer, vectors: Vec) -> Assignment:
        return cls(*(array + (vectors + 1) * row for row in range(3)))

    def fill(self, chosen: np.ndarray) -> None:
        self.experts[:-1], self.order[:-1] = chosen, np.argsort(chosen, kind="stable")
        starts = np.flatnonzero(np.diff(chosen[self.order[:-1]], prepend=-1))
        self.starts[: len(starts)], self.starts[len(starts) :] = starts, len(chosen)

    def segment(self, number: Vec) -> tuple[Vec, Vec, Vec]:
        """Its first place in `order`, its count of vectors, and its expert."""
        first = self.starts[number]
        return first, self.starts[number + 1] - first, self.experts[self.order[first]]


class Operands(NamedTuple):
    """Where a product finds its inputs and leaves its results. The arrays are the caller's."""

    x: np.ndarray  # `[rows, at least in]`, with memory to spare after it
    y: np.ndarray  # from `results`, a row for each vector
    effort: np.ndarray  # one fp64
    rows_read: np.ndarray  # uint32, for each vector
    assignment: np.ndarray
    per_token: int = 1  # vectors, each for another expert
    lane: int = 0  # products that run side by side need scratch memory of their own

    @property
    def vectors(self) -> int:
        return len(self.y)

    @property
    def sharing(self) -> int:
        """The vectors that take each row of `x`."""
        return len(self.y) // len(self.x)

    @property
    def brief(self) -> bool:
        return self.vectors <= BRIEF_TOKENS * self.per_token


def strided(rows: np.ndarray) -> tuple[np.ndarray, int]:
    """As a kernel takes them."""
    return rows, rows.strides[0] // rows.itemsize


def results(work: Workspace, name: object, vectors: int, outputs: int) -> np.ndarray:
    """Rows of whole cache lines. One more keeps them out of each other's cache sets."""
    return work.scratch(name, (vectors, -(-outputs // 16) * 16 + LINE // 4), np.float32)


def pieces(vectors: int, most: int = MOST_TOKENS) -> list[slice]:
    """Even pieces, so that none is left too short to share the work of decoding."""
    count = -(-vectors // most)
    return [slice(vectors * n // count, vectors * (n + 1) // count) for n in range(count)]


class PhasedResident:
    """The matrices of one projection, one for each expert, in a format that has such phases."""

    padded_outputs: int  # that the kernels write

    def __init__(self, work: Workspace, matrices: Sequence[Matrix]) -> None:
        self.work, self.experts = work, len(matrices)
        self.inputs, self.outputs = matrices[0].inputs, matrices[0].outputs
        self._rows = {(matrix.all_rows, matrix.loaded_rows) for matrix in matrices}
        self._brief: dict[tuple[int, bool], tuple[Program, Operands]] = {}

    def phases(self, given: Operands, reads_all: bool) -> list[Phase]:
        raise NotImplementedError

    def reads_all(self, effort: float) -> bool:
        """Whether the effort leaves no rows to choose between."""
        return all(selection.rows_wanted(effort, rows) >= loaded for rows, loaded in self._rows)

    def segments(self, given: Operands) -> int:
        return min(self.experts, given.vectors)

    def parts(self, given: Operands, spans: int) -> int:
        """Into how many tasks to cut each of a vector's spans, whatever the count of tokens.

        A task starts with nothing prefetched, so these are the fewest that share out evenly.
        """
        threads, spans = self.work.threads, spans * given.per_token
        return 1 if spans >= 4 * threads else threads // math.gcd(threads, spans)

    def __call__(
        self, x: np.ndarray, experts: np.ndarray | None, effort: float
    ) -> tuple[np.ndarray, np.ndarray]:
        y, counts = np.empty((len(x), self.outputs), np.float32), np.empty(len(x), np.uint32)
        reads_all = self.reads_all(effort)
        most = min(max(_MOST_OUTPUTS // self.outputs, 3 * BRIEF_TOKENS), MOST_TOKENS)
        for some in pieces(len(x), most):
            with self.work.lock:
                program, given = self._program(some.stop - some.start, reads_all)
                given.x[:], given.effort[0] = x[some], effort
                if self.experts > 1:
                    chosen = np.zeros(len(x), int) if experts is None else experts.astype(int)
                    Assignment(*given.assignment).fill(chosen[some])
                self.work.start(program)
                y[some], counts[some] = given.y[:, : self.outputs], given.rows_read
        return y, counts

    def compile(self) -> None:
        with self.work.lock:
            for vectors, reads_all in ((1, False), (1, True), (BRIEF_TOKENS + 1, True)):
                self._program(vectors, reads_all)

    def _program(self, vectors: int, reads_all: bool) -> tuple[Program, Operands]:
        if made := self._brief.get((vectors, reads_all)):
            return made
        given = Operands(
            self.work.scratch("x", (vectors, self.inputs), np.float32),
            results(self.work, "y", vectors, self.padded_outputs),
            np.ones(1),
            np.zeros(vectors, np.uint32),
            Assignment.array(vectors),
        )
        made = Program(self.phases(given, reads_all), given.brief), given
        if given.brief:
            self._brief[vectors, reads_all] = made
        return made
