"""How a Planes matrix lies in memory for the CPU's kernels.

A file keeps a rank's rows together, so that the first ranks can be loaded alone. A matvec wants
the opposite: all that it reads of a column in one run. So the outputs are cut into tiles, whose
sums fit the first-level cache, and a tile has one record per column: its scales, then its ranks.
The scales of a narrow tile would push its short rows off their cache lines, so they all come first.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from effort.backends.cpu.flow import LINE, Pointer
from effort.backends.cpu.planes.bits import BUCKET, BUCKET_BYTES
from effort.backends.cpu.planes.decode import output_factors
from effort.backends.cpu.simd import Vec
from effort.backends.cpu.workspace import aligned
from effort.formats import Matrix

TILE_BUCKETS = 64  # at most: a cache line of scales
NORMS_PADDING = 128  # zeros, for the inputs that fill the last panel


class Layout(NamedTuple):
    """The sizes of a packed matrix."""

    inputs: Any
    ranks: Any
    tiles: Any
    buckets: Any  # in a tile
    first_row: Any  # its offset in a tile, and likewise in bytes from here on
    record: Any  # from one column's rows to the next's
    scales_stride: Any
    size: Any  # of a tile

    @classmethod
    def of(cls, matrix: Matrix) -> Layout:
        n = matrix.tensors["scales"].shape[1]
        tiles = -(-n // TILE_BUCKETS)
        buckets = n if tiles == 1 else -(-n // (4 * tiles)) * 4
        rows = matrix.ranks * buckets * BUCKET_BYTES
        if buckets < 16:
            first_row, record, stride = -(-matrix.inputs * buckets // LINE) * LINE, rows, buckets
        else:  # rows of whole cache lines are worth starting on one
            first_row = LINE if buckets % 4 == 0 else -(-buckets // 16) * 16
            record = stride = first_row + rows
        size = first_row + (matrix.inputs - 1) * record + rows
        counts = matrix.inputs, matrix.ranks, -(-n // buckets), buckets
        return cls(*counts, first_row, record, stride, size)

    @property
    def row(self) -> Any:
        return self.buckets * BUCKET_BYTES

    @property
    def all_buckets(self) -> Any:
        """Of all the tiles, in whole registers."""
        return self.tiles * self.buckets + 3 & -4

    def arrange(self, matrices: Sequence[Matrix]) -> np.ndarray:
        records = aligned((len(matrices), self.tiles, self.size), np.uint8)
        for matrix, tiles in zip(matrices, records, strict=True):
            by_column = matrix.tensors["planes"].reshape(self.ranks, self.inputs, -1).swapaxes(0, 1)
            for number, tile in enumerate(tiles):
                scales = matrix.tensors["scales"][:, number * self.buckets :][:, : self.buckets]
                rows = by_column[..., number * self.row :][..., : self.row]
                as_strided(tile, scales.shape, (self.scales_stride, 1))[:] = scales
                as_strided(tile[self.first_row :], rows.shape, (self.record, self.row, 1))[:] = rows
        return records


class Weights(NamedTuple):
    """A projection's experts, packed: arrays, or in a kernel pointers."""

    layout: Layout
    records: Any
    all_norms: Any  # of the columns
    all_inverse_norms: Any
    all_factors: Any  # of the outputs

    @classmethod
    def of(cls, matrices: Sequence[Matrix]) -> Weights:
        layout = Layout.of(matrices[0])
        norms = np.stack([np.pad(m.tensors["norms"], (0, NORMS_PADDING)) for m in matrices])
        inverses = np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0)
        factors = [output_factors(m, layout.tiles * layout.buckets * BUCKET) for m in matrices]
        return cls(layout, layout.arrange(matrices), norms, inverses, np.stack(factors))

    def tile(self, expert: Vec, number: Vec) -> Pointer:
        return self.records + (expert * self.layout.tiles + number) * self.layout.size

    def norms(self, expert: Vec) -> Pointer:
        return self.all_norms + expert * (self.layout.inputs + NORMS_PADDING)

    def inverse_norms(self, expert: Vec) -> Pointer:
        return self.all_inverse_norms + expert * (self.layout.inputs + NORMS_PADDING)

    def factors(self, expert: Vec) -> Pointer:
        return self.all_factors + expert * self.layout.tiles * self.layout.buckets * BUCKET
