"""Codebooks: the ways that a target can store a matrix, and how to code and pack one."""

from __future__ import annotations

import abc
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from effort.families.layout import Slot
from effort.io.arrays import Tensors
from effort.quantize.arrays import Array
from effort.quantize.ldlq import Block, Coded, Factor, ldlq
from effort.quantize.weights import SourceMatrix

# Fisher information prices small errors. A large one also shrinks its column, and flips attention
# that was too sharp to have a gradient. Without this term, such a matrix can get almost no bits.
_LARGE_ERRORS = 8


def priced(error: np.ndarray) -> np.ndarray:
    """What losing this share of a matrix's energy costs, as a share of losing all of it."""
    return error + _LARGE_ERRORS * error**2


class Unit(NamedTuple):
    """Matrices that a format stores in one type: a projection, with all its experts.

    The head is the slot `layout.HEAD_MATRIX`, which in a tied model stands for the embeddings too.
    Other embedding tables are units whose slot is not `bucketed`.
    """

    name: str
    slots: tuple[Slot, ...]
    columns: np.ndarray | None = None  # the input at each stored place, if the format reorders them


class Codebook(abc.ABC):
    """Each *item* of a matrix takes one of the options. An item is the matrix, or each column.

    A `choice` holds each item's option. Codebooks that compare equal share their work on a matrix.
    """

    block: ClassVar[int] = 128  # the columns that `code` takes at once: at most `RUN_COLUMNS`
    takes_mlx: ClassVar[bool] = False  # arrays, as well as NumPy's. Otherwise it fits on the CPU

    @abc.abstractmethod
    def prices(self, slot: Slot) -> dict[str, float]:
        """Each option's name, and the bytes of an item under it."""

    @abc.abstractmethod
    def losses(self, matrix: SourceMatrix, costs: np.ndarray) -> np.ndarray:
        """`[items, options]`: the KL that each would add.

        A squared error in one weight adds its output's `matrix.fisher` times its input's cost.
        """

    def columns(self, matrix: SourceMatrix, rows: slice, band: np.ndarray) -> Array:
        """What is coded for a band of outputs: fp32 `[in, 64 * n]`."""
        return matrix.arithmetic.transposed(band)

    @abc.abstractmethod
    def code(self, matrix: SourceMatrix, choice: np.ndarray, block: Block) -> Coded:
        """Round a block of those columns, with feedback."""

    @abc.abstractmethod
    def pack(
        self,
        matrix: SourceMatrix,
        choice: np.ndarray,
        rows: slice,
        fields: Sequence[Any],
        order: np.ndarray,
    ) -> Tensors:
        """A band's tensors, from each block's fields. `order` has the columns' places in a row."""

    def join(self, matrix: SourceMatrix, whole: Tensors, band: Tensors, rows: slice) -> None:
        """Copy a band into the matrix's tensors, which are made with the first."""
        for part, array in band.items():
            if part not in whole:
                whole[part] = np.empty((matrix.slot.shape[0], *array.shape[1:]), array.dtype)
            whole[part][rows] = array[: rows.stop - rows.start]

    def quantize(
        self, matrix: SourceMatrix, choice: np.ndarray, factor: Factor
    ) -> tuple[Tensors, float]:
        """The matrix's tensors, and the mean squared error of its output vectors."""
        tensors: Tensors = {}
        code, lost = functools.partial(self.code, matrix, choice), 0.0
        places = np.argsort(matrix.stored)[factor.order]
        for rows in matrix.band_rows():
            if matrix.cache.get("rows") != rows:  # another size may just have needed them
                matrix.cache["columns"] = None
                columns = self.columns(matrix, rows, matrix.band(rows.start, rows.stop))
                matrix.cache |= {"rows": rows, "columns": columns}
            carry = matrix.arithmetic.carrier(factor.costs)
            fields, loss = ldlq(matrix.cache["columns"], rows, factor, self.block, code, carry)
            self.join(matrix, tensors, self.pack(matrix, choice, rows, fields, places), rows)
            lost += loss
        return tensors, lost
