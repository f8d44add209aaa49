"""How a Planes matrix lies in memory for the CPU's kernels.

A file keeps a rank's rows together, so that the first ranks can be loaded alone. A product wants
the opposite: all that it reads of a column in one run. So the outputs are cut into tiles, whose
sums fit the first-level cache, and a tile has one record per column: its scales, then its ranks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from effort.backends.cpu.flow import LINE, Pointer
from effort.backends.cpu.planes.bits import BUCKET, BUCKET_BYTES
from effort.backends.cpu.workspace import aligned
from effort.formats import Matrix

TILE_BUCKETS = 64  # at most: a cache line of scales
NORMS_PADDING = 128  # zeros, for the inputs that fill the last panel


class Layout(NamedTuple):
    """Python's ints, or in a kernel its scalars."""

    inputs: Any
    ranks: Any
    tiles: Any
    buckets: Any  # in a tile
    first_row: Any  # its offset in a record
    record: Any  # in bytes

    @classmethod
    def of(cls, matrix: Matrix) -> Layout:
        n = matrix.tensors["scales"].shape[1]
        tiles = -(-n // TILE_BUCKETS)
        buckets = n if tiles == 1 else -(-n // (4 * tiles)) * 4
        # Rows of whole cache lines are worth starting on one.
        first_row = LINE if buckets % 4 == 0 and buckets >= 16 else -(-buckets // 16) * 16
        record = first_row + matrix.ranks * buckets * BUCKET_BYTES
        return cls(matrix.inputs, matrix.ranks, -(-n // buckets), buckets, first_row, record)

    @classmethod
    def read(cls, words: Pointer) -> Layout:
        return cls(*(words[n] for n in range(len(cls._fields))))

    @property
    def row(self) -> Any:
        return self.buckets * BUCKET_BYTES

    @property
    def all_buckets(self) -> Any:
        """Of all the tiles, in whole registers."""
        return self.tiles * self.buckets + 3 & -4

    def tile(self, records: Pointer, expert: Any, number: Any) -> Pointer:
        return records + (expert * self.tiles + number) * self.inputs * self.record

    def norms(self, all_norms: Pointer, expert: Any) -> Pointer:
        return all_norms + expert * (self.inputs + NORMS_PADDING)

    def factors(self, all_factors: Pointer, expert: Any) -> Pointer:
        return all_factors + expert * self.tiles * self.buckets * BUCKET

    def arrange(self, matrices: Sequence[Matrix]) -> np.ndarray:
        records = aligned((len(matrices), self.tiles, self.inputs, self.record), np.uint8)
        for matrix, tiles in zip(matrices, records, strict=True):
            by_column = matrix.tensors["planes"].reshape(self.ranks, self.inputs, -1).swapaxes(0, 1)
            for number, tile in enumerate(tiles):
                scales = matrix.tensors["scales"][:, number * self.buckets :][:, : self.buckets]
                rows = by_column[..., number * self.row :][..., : self.row]
                tile[:, : scales.shape[1]] = scales
                places = tile[:, self.first_row :].reshape(self.inputs, self.ranks, self.row)
                places[..., : rows.shape[2]] = rows
        return records
