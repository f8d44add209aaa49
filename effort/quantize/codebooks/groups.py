"""What MLX's and GGUF's codebooks share: a matrix has one type, with groups along the inputs."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from effort.families.layout import Slot
from effort.formats.grid import MOST_COLUMNS, Grid
from effort.io.arrays import F32, Tensors
from effort.quantize.arrays import Array, joined, library
from effort.quantize.codebooks import Codebook, priced
from effort.quantize.ldlq import Block, Coded, Factor, ldlq
from effort.quantize.weights import SourceMatrix


class Fields(NamedTuple):
    """A number for each bit of a block's fields, the lowest first. `~n` is bit `n` inverted."""

    codes: np.ndarray  # `[block, grid.bits]`
    scales: np.ndarray  # `[groups, 16]`
    biases: np.ndarray
    scale: np.ndarray  # `[16]`, of the block
    minimum: np.ndarray

    @classmethod
    def of(cls, grid: Grid) -> Fields:
        bits = np.arange(8 * grid.fields).reshape(-1, 8)
        words = bits[grid.block :].reshape(-1, 2, 16)
        return cls(bits[: grid.block, : grid.bits], words[:-1, 0], words[:-1, 1], *words[-1])


class GroupType(NamedTuple):
    grid: Grid
    layout: Mapping[str, np.ndarray]  # for each tensor, a block's bits in the order of the file

    @property
    def block_bytes(self) -> int:
        return sum(bits.size for bits in self.layout.values()) // 8


class Groups(Codebook):
    """Its one item is the matrix, and its options are types."""

    block = MOST_COLUMNS
    takes_mlx = True

    @abc.abstractmethod
    def types(self, inputs: int) -> Mapping[str, GroupType]:
        """By name, those for a matrix of this width."""

    def prices(self, slot: Slot) -> dict[str, float]:
        outputs, inputs = slot.shape
        types = self.types(inputs).items()
        return {name: outputs * (inputs // t.grid.block) * t.block_bytes for name, t in types}

    def losses(self, matrix: SourceMatrix, costs: np.ndarray) -> np.ndarray:
        """Outliers set a group's error, so a sample of rows is coded in each type."""
        (sample, fisher), unit = matrix.sample(), costs.max() or 1
        weights, rows = matrix.arithmetic.transposed(sample), slice(0, len(sample))
        factor = Factor(matrix.stored, None, costs[matrix.stored] / unit)
        size = self.block if library(weights) is np else len(costs)  # a GPU codes them all at once
        lost = [
            ldlq(weights, rows, factor, size, partial(self.code, matrix, np.array([n])))[1]
            for n in range(len(self.types(len(costs))))
        ]
        energy = float(costs / unit @ np.square(sample).sum(axis=0)) or 1
        return fisher * unit * energy * priced(np.array([lost]) / energy)

    def _chosen(self, matrix: SourceMatrix, choice: np.ndarray) -> GroupType:
        return list(self.types(matrix.slot.shape[1]).values())[choice[0]]

    def code(self, matrix: SourceMatrix, choice: np.ndarray, block: Block) -> Coded:
        grid, unit = self._chosen(matrix, choice).grid, block.costs.max() or 1
        given = block.weights, block.carried, block.feedback, (block.costs / unit).astype(F32)
        errors, fields, losses = matrix.arithmetic.code_groups(grid, *given)
        return Coded(errors, fields, losses.sum() * unit)

    def pack(
        self,
        matrix: SourceMatrix,
        choice: np.ndarray,
        rows: slice,
        fields: Sequence[Array],
        order: np.ndarray,
    ) -> Tensors:
        grid, layout = self._chosen(matrix, choice)
        coded, found, packed = _coded_rows(grid, order), joined(list(fields)), {}
        for part, bits in layout.items():
            places = np.where(bits < 0, ~bits, bits)
            sources = 8 * coded[:, places // 8] + places % 8
            sources = np.where(bits < 0, ~sources, sources).reshape(-1, 8)
            packed[part] = matrix.arithmetic.gather_bits(found.reshape(-1, found.shape[2]), sources)
        return packed


def _coded_rows(grid: Grid, order: np.ndarray) -> np.ndarray:
    """`[blocks, grid.fields]`: the coder's row for each field, in the order of the file."""
    coded = np.argsort(order).reshape(-1, grid.block)
    first, within = coded[:, :1] // grid.block * grid.fields, coded % grid.block
    words = np.append(within[:, :: grid.group] // grid.group, [[grid.groups]] * len(coded), axis=1)
    words = (grid.block + 4 * words[..., None] + np.arange(4)).reshape(len(coded), -1)
    return first + np.hstack([within, words])
