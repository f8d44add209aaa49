"""FP16 or Q8 matrices, ready to multiply. They share the memory of their tensors."""

from collections.abc import Sequence

import numpy as np

from effort.backends.cpu.flow import Rows
from effort.backends.cpu.matmul import DECODE_TOKENS
from effort.backends.cpu.native import Arguments
from effort.backends.cpu.ordered import decode, matvec
from effort.backends.cpu.pool import Program
from effort.backends.cpu.workspace import Workspace
from effort.formats import Matrix, selection

_DENSE_WEIGHTS = 1 << 22  # dequantized at a time, which bounds the scratch memory
_MOST_PARTS = 8  # the tasks that share one vector's rows
_ROWS_PER_PART = 4096


class PackedOrdered:
    def __init__(self, work: Workspace, matrices: Sequence[Matrix]) -> None:
        self._work, self._matrices = work, matrices
        self._weights = [Arguments(decode.Weights.of(matrix)) for matrix in matrices]
        self._for_one_vector: dict[int, tuple[Program, list[np.ndarray]]] = {}  # by expert

    def __call__(
        self, x: np.ndarray, experts: np.ndarray | None, effort: float
    ) -> tuple[np.ndarray, np.ndarray]:
        if experts is None:
            return self._of_expert(0, x, effort)
        y, counts = np.empty((len(x), self._matrices[0].outputs), "f4"), np.empty(len(x), "u4")
        for expert in np.unique(experts):
            its = experts == expert
            y[its], counts[its] = self._of_expert(expert, x[its], effort)
        return y, counts

    def compile(self) -> None:
        decode.columns(self._matrices[0], range(0))

    def _of_expert(
        self, expert: int, x: np.ndarray, effort: float
    ) -> tuple[np.ndarray, np.ndarray]:
        matrix, decoding = self._matrices[expert], len(x) <= DECODE_TOKENS
        wanted = selection.rows_wanted(effort, matrix.all_rows)
        if wanted >= matrix.loaded_rows and not decoding:
            return _through_blas(matrix, x), np.full(len(x), matrix.loaded_rows, np.uint32)
        y, counts = np.empty((len(x), matrix.outputs), np.float32), np.empty(len(x), np.uint32)
        for start in range(0, len(x), DECODE_TOKENS):
            some = slice(start, start + DECODE_TOKENS)
            with self._work.lock:
                made = self._for_one_vector.get(expert) if len(x) == 1 else None
                made = made or self._program(expert, len(x[some]), decoding)
                if len(x) == 1:
                    self._for_one_vector[expert] = made
                program, (inputs, goal, rows_read, parts) = made
                inputs[:], goal[0] = x[some], wanted
                self._work.start(program)
                y[some], counts[some] = parts.sum(axis=1), rows_read
        return y, counts

    def _program(
        self, expert: int, vectors: int, decoding: bool
    ) -> tuple[Program, list[np.ndarray]]:
        scratch, matrix, weights = self._work.scratch, self._matrices[expert], self._weights[expert]
        parts = min(max(matrix.loaded_rows // _ROWS_PER_PART, 2), _MOST_PARTS) if decoding else 1
        x, wanted = scratch("x", (vectors, matrix.inputs), "f4"), np.zeros(1, np.int64)
        y, counts = scratch("y", (vectors, parts, matrix.outputs), "f4"), np.zeros(vectors, "u4")
        room = matrix.loaded_rows + 2 * matvec.GROUP
        rows = scratch("rows", vectors * room, "u4")
        chosen = matvec.Chosen(rows, scratch("factors", vectors * room, "f4"), room)
        sums = scratch("sums", (self._work.threads, matrix.outputs + matvec.SUMS_SLACK), "f4")
        choose = matvec.choose(weights, x, wanted, chosen, counts)
        ys = Rows(y, matrix.outputs)
        add = matvec.add_rows(weights, chosen, counts, parts, Rows.of(sums), ys)
        phases = [[(choose, vectors)], [(add, vectors * parts)]]
        return Program(phases, decoding), [x, wanted, counts, y]


def _through_blas(matrix: Matrix, x: np.ndarray) -> np.ndarray:
    """For many vectors that read every row, dequantizing once is faster."""
    y = np.zeros((len(x), matrix.outputs), np.float32)
    step = max(_DENSE_WEIGHTS // matrix.outputs, 1)
    for start in range(0, matrix.inputs, step):
        span = range(start, min(start + step, matrix.inputs))
        y += x[:, start : span.stop] @ decode.columns(matrix, span)
    return y
