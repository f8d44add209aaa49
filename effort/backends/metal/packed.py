"""Rotated matrices, packed as the kernels read them. `kernels/packed.h` has the layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from effort.backends.metal.kernel import ceil_div
from effort.formats import Matrix, Rotated, planes, selection

BUCKET = Rotated.size
DEPTHS = planes.MAX_DEPTH
LINE = 32  # words
ROW_WORDS, HALF_ROW_WORDS = 4, 2  # for each bucket

# A table's length, and where its fields are.
TABLE = 24
FIRST_LINE, WANTED, LOADED, ROW_BITS, FACTORS, SCALES, DEEPER, STARTS = 0, 1, 2, 3, 4, 5, 8, 16

# Each 16 bits, moved to the even bits of a word.
_SPREAD = np.bitwise_or.reduce(
    [(np.arange(1 << 16, dtype=np.uint32) >> k & 1) << 2 * k for k in range(16)]
)


class ExpertLayout(NamedTuple):
    """Where the parts of one expert's matrix lie in its words."""

    outputs: int
    inputs: int
    deeper: tuple[int, ...]  # for each bit of a code, how many columns have it loaded
    all_rows: int  # what an effort is a share of
    row_bits: int  # how many bits count as one of the rows read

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
        return ceil_div(self.rank_at(Rotated.all_ranks), LINE)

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
        for rank in range(Rotated.all_ranks):
            whole = self.deeper[2 * rank + 1] * self.buckets * HALF_ROW_WORDS
            table[STARTS + 2 * rank :][:2] = self.rank_at(rank), self.halves_at(rank) - whole
        return table


class PackedWords:
    """The experts of one projection, one after another in `data`: uint32 `[lines, 32]`."""

    def __init__(self, layouts: Sequence[ExpertLayout]) -> None:
        """`data` starts as lazy zeros, which take no memory until they are evaluated."""
        self.layouts = layouts
        self.outputs, self.inputs = layouts[0].outputs, layouts[0].inputs
        self.first_lines = np.cumsum([0, *(layout.lines for layout in layouts)]).tolist()
        self.data = mx.zeros((self.first_lines[-1], LINE), mx.uint32)
        self._tables = np.stack(list(map(ExpertLayout.table, layouts, self.first_lines)))

    def tables(self, effort: float) -> np.ndarray:
        tables = self._tables.copy()
        tables[:, WANTED] = [layout.wanted(effort) for layout in self.layouts]
        return tables


def load(matrices: Sequence[Matrix]) -> PackedWords:
    packed = PackedWords(list(map(_layout, matrices)))
    mx.eval(packed.data)
    lines = np.asarray(packed.data)
    for expert, layout in enumerate(packed.layouts):
        first, last = packed.first_lines[expert : expert + 2]
        _fill(lines[first:last].reshape(-1), layout, matrices[expert])
    return packed


def _layout(matrix: Matrix) -> ExpertLayout:
    depths, row_bits = matrix.columns.depths, matrix.rotated.row_bits
    deeper = tuple(int(np.count_nonzero(depths > bit)) for bit in range(DEPTHS))
    return ExpertLayout(matrix.outputs, matrix.inputs, deeper, matrix.all_rows, row_bits)


def _fill(words: np.ndarray, layout: ExpertLayout, matrix: Matrix) -> None:
    order, stored = matrix.columns.inputs, layout.deeper[0]
    words[:stored], words[stored : layout.inputs] = (
        order,
        np.delete(np.arange(layout.inputs), order),
    )
    words[layout.inputs :][:stored].view(np.float32)[:] = matrix.rotated.norms(matrix.tensors)

    # A factor is all that is left to do after the Hadamard sums.
    signs = np.resize(planes.SIGNS, layout.outputs) / np.float32(BUCKET**0.5)
    factors = planes.OUTPUT_FACTORS[matrix.tensors["gains"]] * signs
    words[layout.factors_at : layout.scales_at].view(np.float32)[:] = factors

    scales = words[layout.scales_at :][: stored * layout.scale_words].view(np.uint8)
    scales.reshape(stored, 4 * layout.scale_words)[:, : layout.buckets] = matrix.tensors["scales"]

    rows = words[layout.rows_at : layout.rank_at(Rotated.all_ranks)]
    rows.view(np.uint8)[:] = matrix.tensors["planes"].reshape(-1)
    for rank in range(Rotated.all_ranks):
        halves = words[layout.halves_at(rank) : layout.rank_at(rank + 1)]
        first, second = halves.view(np.uint16).reshape(-1, 2).T
        halves[:] = _SPREAD[first] << 1 | _SPREAD[second]
