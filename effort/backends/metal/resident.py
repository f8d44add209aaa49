"""Planes and Fitted matrices as the kernels read them. `kernels/resident.h` has the layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from effort.backends.metal.kernel import ceil_div
from effort.formats import ByFormat, Fitted, Matrix, Planes, fitted, planes, selection

BUCKET = Planes.size
DEPTHS = fitted.MAX_DEPTH
LINE = 32  # words
ROW_WORDS, HALF_ROW_WORDS = 4, 2  # for each bucket

# A table's length, and where its fields are.
TABLE = 24
FIRST_LINE, WANTED, LOADED, ROW_BITS, FACTORS, SCALES, DEEPER, STARTS = 0, 1, 2, 3, 4, 5, 8, 16

# Each 16 bits, moved to the even bits of a word.
_SPREAD = np.bitwise_or.reduce(
    [(np.arange(1 << 16, dtype=np.uint32) >> k & 1) << 2 * k for k in range(16)]
)


class Columns(NamedTuple):
    """What differs between Planes and Fitted."""

    inputs: np.ndarray  # each column's, in stored order, with those of depth 0 last
    depths: np.ndarray  # likewise, and as loaded
    norms: np.ndarray  # of those that are stored
    row_bits: int  # how many bits count as one of the rows read


def _of_planes(matrix: Matrix) -> Columns:
    depths = np.full(matrix.inputs, 2 * matrix.ranks)
    return Columns(np.arange(matrix.inputs), depths, matrix.tensors["norms"], 2)


def _of_fitted(matrix: Matrix) -> Columns:
    depths = matrix.tensors["depths"]
    order = np.concatenate([fitted.stored_order(depths), np.flatnonzero(depths == 0)])
    loaded = np.minimum(depths[order], 2 * matrix.ranks)
    return Columns(order, loaded, planes.norms_of(matrix.tensors["scales"]), 1)


_COLUMNS = ByFormat("the Metal back end", {Planes: _of_planes, Fitted: _of_fitted})


class ExpertLayout(NamedTuple):
    """Where one expert's words are."""

    outputs: int
    inputs: int
    deeper: tuple[int, ...]  # for each bit of a code, how many columns have it loaded
    all_rows: int  # what an effort is a share of
    row_bits: int

    @property
    def buckets(self) -> int:
        return ceil_div(self.outputs, BUCKET)

    @property
    def scale_words(self) -> int:
        return ceil_div(self.buckets, 4)

    @property
    def factors_at(self) -> int:
        return 2 * self.inputs

    @property
    def scales_at(self) -> int:
        return self.factors_at + self.outputs

    @property
    def rows_at(self) -> int:
        return ceil_div(self.scales_at + self.deeper[0] * self.scale_words, LINE) * LINE

    @property
    def lines(self) -> int:
        return ceil_div(self.rank_at(Planes.all_ranks), LINE)

    def rank_at(self, rank: int) -> int:
        return self.rows_at + sum(self.deeper[: 2 * rank]) * self.buckets * HALF_ROW_WORDS

    def halves_at(self, rank: int) -> int:
        return self.rank_at(rank) + self.deeper[2 * rank + 1] * self.buckets * ROW_WORDS

    def wanted(self, effort: float) -> int:
        """The bits to read, or 0 for all that are loaded."""
        bits = selection.rows_wanted(effort, self.all_rows) * self.row_bits
        return bits if bits < sum(self.deeper) else 0

    def table(self, first_line: int) -> np.ndarray:
        table = np.zeros(TABLE, np.uint32)
        table[[FIRST_LINE, LOADED, ROW_BITS]] = first_line, sum(self.deeper), self.row_bits
        table[[FACTORS, SCALES]] = self.factors_at, self.scales_at
        table[DEEPER : DEEPER + DEPTHS] = self.deeper
        for rank in range(Planes.all_ranks):
            whole = self.deeper[2 * rank + 1] * self.buckets * HALF_ROW_WORDS
            table[STARTS + 2 * rank :][:2] = self.rank_at(rank), self.halves_at(rank) - whole
        return table


class ResidentWords:
    """The experts of one projection, one after another in `data`: uint32 `[lines, 32]`."""

    def __init__(self, blocks: Sequence[ExpertLayout]) -> None:
        """The data is zeros, which take no memory until they are evaluated."""
        self.blocks = blocks
        self.outputs, self.inputs = blocks[0].outputs, blocks[0].inputs
        self.first_lines = np.cumsum([0, *(block.lines for block in blocks)]).tolist()
        self.data = mx.zeros((self.first_lines[-1], LINE), mx.uint32)
        self._tables = np.stack(list(map(ExpertLayout.table, blocks, self.first_lines)))

    def tables(self, effort: float) -> np.ndarray:
        tables = self._tables.copy()
        tables[:, WANTED] = [block.wanted(effort) for block in self.blocks]
        return tables


def load(matrices: Sequence[Matrix]) -> ResidentWords:
    columns = [_COLUMNS[matrix.format](matrix) for matrix in matrices]
    resident = ResidentWords(list(map(_block, matrices, columns)))
    mx.eval(resident.data)
    lines = np.asarray(resident.data)
    for expert, block in enumerate(resident.blocks):
        first, last = resident.first_lines[expert : expert + 2]
        _fill(lines[first:last].reshape(-1), block, matrices[expert], columns[expert])
    return resident


def _block(matrix: Matrix, columns: Columns) -> ExpertLayout:
    deeper = tuple(int(np.count_nonzero(columns.depths > bit)) for bit in range(DEPTHS))
    return ExpertLayout(matrix.outputs, matrix.inputs, deeper, matrix.all_rows, columns.row_bits)


def _fill(words: np.ndarray, block: ExpertLayout, matrix: Matrix, columns: Columns) -> None:
    stored = block.deeper[0]
    words[: block.inputs] = columns.inputs
    words[block.inputs :][:stored].view(np.float32)[:] = columns.norms

    # A factor is all that is left to do after the Hadamard sums.
    signs = np.resize(planes.SIGNS, block.outputs) / np.float32(BUCKET**0.5)
    factors = planes.OUTPUT_FACTORS[matrix.tensors["gains"]] * signs
    words[block.factors_at : block.scales_at].view(np.float32)[:] = factors

    scales = words[block.scales_at :][: stored * block.scale_words].view(np.uint8)
    scales.reshape(stored, 4 * block.scale_words)[:, : block.buckets] = matrix.tensors["scales"]

    rows = words[block.rows_at : block.rank_at(Planes.all_ranks)]
    rows.view(np.uint8)[:] = matrix.tensors["planes"].reshape(-1)
    for rank in range(Planes.all_ranks):
        halves = words[block.halves_at(rank) : block.rank_at(rank + 1)]
        first, second = halves.view(np.uint16).reshape(-1, 2).T
        halves[:] = _SPREAD[first] << 1 | _SPREAD[second]
