"""Reading a Fitted matrix as its file holds it, and dequantizing it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from effort.backends.cpu import simd
from effort.backends.cpu.flow import Pointer, Variable, loop, when
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.planes import bits
from effort.backends.cpu.planes.bits import BUCKET
from effort.backends.cpu.planes.decode import output_factors
from effort.backends.cpu.simd import Vec
from effort.backends.cpu.workspace import Workspace
from effort.formats import Matrix, Rotated
from effort.formats.fitted import HALF_ROW_BYTES

_TASK_COLUMNS = 64


class StoredColumns(NamedTuple):
    """A file's tensor `planes`, and what finds a column in it."""

    planes: Any
    ranks: Any  # a `formats.planes.Rank` for each
    buckets: Any

    @classmethod
    def of(cls, matrix: Matrix) -> StoredColumns:
        ranks = np.array(list(map(matrix.columns.rank, range(Rotated.all_ranks))), np.int64)
        planes = np.require(matrix.tensors["planes"], None, "C")
        return cls(planes, ranks, matrix.tensors["scales"].shape[1])

    def codes(self, column: Vec, bucket: Vec) -> Vec:
        """A bucket's codes, their first bits highest. Past the last column they are zeros."""
        codes, output = Variable(simd.full(BUCKET, 0, "u1")), np.arange(BUCKET)
        length = self.buckets * HALF_ROW_BYTES

        def set_where(stored: Vec, places: np.ndarray, value: Vec) -> None:
            tested = stored.pick((places // 8).tolist()) & simd.constant(1 << places % 8, "u1")
            codes.value |= simd.where(tested.equals(0), codes.value.like(0), value)

        for rank in loop(Rotated.all_ranks):
            start, rows, halves = (self.ranks[rank * 3 + n] for n in range(3))
            high = rank.like(0x80) >> rank * 2
            with when(column < rows):
                row = self.planes + (start + column * 2) * length
                stored = (row + bucket * 2 * HALF_ROW_BYTES).load(2 * HALF_ROW_BYTES)
                set_where(stored, 2 * output + 1, high)
                set_where(stored, 2 * output, high >> 1)
            with when((column >= rows) & (column < rows + halves)):
                row = self.planes + (start + rows + column) * length
                set_where((row + bucket * HALF_ROW_BYTES).load(HALF_ROW_BYTES), output, high)
        return codes.value


@Kernel
def _decode(
    task: Task,
    source: StoredColumns,
    scales: Pointer,
    stored: Any,  # `Columns`
    count: Vec,
    factors: Pointer,
    columns: Pointer,
) -> None:
    buckets, first = source.buckets, task.number * _TASK_COLUMNS
    for column in loop(simd.minimum(first + _TASK_COLUMNS, count), start=first):
        middle = (column.like(256) >> stored.depths[column]).to("f4") * 0.5 - 128.0
        for bucket in loop(buckets):
            step = bits.scale_of(scales[column * buckets + bucket]) / 128.0
            rotated = (source.codes(column, bucket).to("i4").to("f4") + middle) * step
            y = columns + stored.inputs[column] * buckets * BUCKET
            bits.store_bucket(y, bucket * BUCKET, rotated, factors)


def decode_fitted(matrix: Matrix) -> np.ndarray:
    scales = np.require(matrix.tensors["scales"], None, "C")
    columns = np.zeros((matrix.inputs, scales.shape[1] * BUCKET), np.float32)
    factors = output_factors(matrix, columns.shape[1])
    job = _decode(StoredColumns.of(matrix), scales, matrix.columns, len(scales), factors, columns)
    Workspace().run([(job, len(scales) // _TASK_COLUMNS + 1)])
    return columns[:, : matrix.outputs]
