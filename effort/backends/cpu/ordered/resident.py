"""FP16 or Q8 matrices, ready to multiply. They share the memory of their tensors."""

from collections.abc import Sequence

import numpy as np

from effort.backends.cpu.ordered import decode, multiply
from effort.backends.cpu.pool import Program
from effort.backends.cpu.product import BRIEF_TOKENS
from effort.backends.cpu.workspace import Workspace
from effort.formats import Matrix, selection

_DECODED_WEIGHTS = 1 << 22  # at a time, which bounds the scratch memory
_MOST_PARTS = 8  # the tasks that share one vector's rows
_ROWS_PER_PART = 4096


class OrderedResident:
    def __init__(self, work: Workspace, matrices: Sequence[Matrix]) -> None:
        self._experts = [_OrderedMatrix(work, matrix) for matrix in matrices]
        self._like = matrices[0]

    def __call__(
        self, x: np.ndarray, experts: np.ndarray | None, effort: float
    ) -> tuple[np.ndarray, np.ndarray]:
        if experts is None:
            return self._experts[0](x, effort)
        y, counts = np.empty((len(x), self._like.outputs), np.float32), np.empty(len(x), np.uint32)
        for expert in np.unique(experts):
            its = experts == expert
            y[its], counts[its] = self._experts[expert](x[its], effort)
        return y, counts

    def compile(self) -> None:
        decode.columns(self._like, range(0))


class _OrderedMatrix:
    def __init__(self, work: Workspace, matrix: Matrix) -> None:
        self._work, self._matrix, self._arrays = work, matrix, decode.arrays_of(matrix)
        self._loaded = matrix.ranks * matrix.inputs
        self._single: tuple[Program, list[np.ndarray]] | None = None

    def __call__(self, x: np.ndarray, effort: float) -> tuple[np.ndarray, np.ndarray]:
        matrix = self._matrix
        wanted = selection.rows_wanted(effort, matrix.format.all_ranks * matrix.inputs)
        if wanted >= self._loaded and len(x) > BRIEF_TOKENS:  # decoding once, for BLAS, is faster
            return self._every_row(x), np.full(len(x), self._loaded, np.uint32)
        y, counts = np.empty((len(x), matrix.outputs), np.float32), np.empty(len(x), np.uint32)
        brief = len(x) <= BRIEF_TOKENS
        for start in range(0, len(x), BRIEF_TOKENS):
            some = slice(start, start + BRIEF_TOKENS)
            with self._work.lock:
                program, (inputs, goal, rows_read, parts) = self._program(len(x[some]), brief)
                inputs[:], goal[0] = x[some], wanted
                self._work.start(program)
                y[some], counts[some] = parts.sum(axis=1), rows_read
        return y, counts

    def _program(self, vectors: int, brief: bool) -> tuple[Program, list[np.ndarray]]:
        if vectors == 1 and brief and self._single:
            return self._single
        scratch, matrix, loaded = self._work.scratch, self._matrix, self._loaded
        parts = min(max(loaded // _ROWS_PER_PART, 2), _MOST_PARTS) if brief else 1
        x, wanted = scratch("x", (vectors, matrix.inputs), "f4"), np.zeros(1, np.int64)
        counts, y = (
            np.zeros(vectors, np.uint32),
            scratch("y", (vectors, parts, matrix.outputs), "f4"),
        )
        room = loaded + 2 * multiply.GROUP
        rows, factors = (
            scratch("rows", vectors * room, "u4"),
            scratch("factors", vectors * room, "f4"),
        )
        chosen = rows, factors, room, counts
        sums = scratch("sums", (self._work.threads, matrix.outputs + multiply.SUMS_SLACK), "f4")
        choose = multiply.choose(self._arrays[1], x, matrix.inputs, loaded, wanted, *chosen)
        add = multiply.add_rows(*self._arrays, matrix.outputs, *chosen, parts, sums, y)
        program = Program([[(choose, vectors)], [(add, vectors * parts)]], brief)
        if vectors == 1 and brief:
            self._single = program, [x, wanted, counts, y]
        return program, [x, wanted, counts, y]

    def _every_row(self, x: np.ndarray) -> np.ndarray:
        matrix, step = self._matrix, max(_DECODED_WEIGHTS // self._matrix.outputs, 1)
        y = np.zeros((len(x), matrix.outputs), np.float32)
        for start in range(0, matrix.inputs, step):
            span = range(start, min(start + step, matrix.inputs))
            y += x[:, start : span.stop] @ decode.columns(matrix, span)
        return y
