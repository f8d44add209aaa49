"""Reading a Fitted matrix as its file holds it."""

from typing import NamedTuple

import numpy as np

from effort.backends.cpu import simd
from effort.backends.cpu.flow import Pointer, Variable, loop, when
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.planes import bits
from effort.backends.cpu.planes.bits import BUCKET
from effort.backends.cpu.planes.decode import output_factors
from effort.backends.cpu.simd import Vec
from effort.formats import Fitted, Matrix, fitted
from effort.formats.fitted import HALF_ROW_BYTES


def stored_arguments(matrix: Matrix) -> tuple[np.ndarray, np.ndarray, int]:
    """What makes a `StoredColumns` in a kernel."""
    assert isinstance(matrix.format, Fitted)
    ranks = np.zeros((Fitted.all_ranks, len(fitted.Rank._fields)), np.int64)
    ranks[: matrix.ranks] = [matrix.format.rank(rank) for rank in range(matrix.ranks)]
    return np.require(matrix.tensors["planes"], None, "C"), ranks, matrix.tensors["scales"].shape[1]


class StoredColumns(NamedTuple):
    planes: Pointer
    ranks: Pointer  # a `fitted.Rank` for each, or zeros where it is not loaded
    buckets: Vec

    def codes(self, column: Vec, bucket: Vec) -> Vec:
        """A bucket's codes, their first bits highest. Past the last column they are zeros."""
        codes, output = Variable(simd.full(BUCKET, 0, "u1")), np.arange(BUCKET)
        length = self.buckets * HALF_ROW_BYTES

        def set_where(stored: Vec, places: np.ndarray, value: Vec) -> None:
            tested = stored.pick((places // 8).tolist()) & simd.constant(1 << places % 8, "u1")
            codes.value |= simd.where(tested.equals(0), codes.value.like(0), value)

        for rank in loop(Fitted.all_ranks):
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
    _: Task,
    stored: Pointer,
    ranks: Pointer,
    buckets: Vec,
    scales: Pointer,
    depths: Pointer,
    inputs: Pointer,
    count: Vec,
    factors: Pointer,
    columns: Pointer,
) -> None:
    source = StoredColumns(stored, ranks, buckets)
    for column in loop(count):
        middle = (column.like(256) >> depths[column]).to("f4") * 0.5 - 128.0
        for bucket in loop(buckets):
            step = bits.scale_of(scales[column * buckets + bucket]) / 128.0
            rotated = (source.codes(column, bucket).to("i4").to("f4") + middle) * step
            weights = bits.turn_back(rotated) * (factors + bucket * BUCKET).load(BUCKET)
            (columns + (inputs[column] * buckets + bucket) * BUCKET).store(weights)


def decode_fitted(matrix: Matrix) -> np.ndarray:
    order, scales = fitted.stored_order(matrix.tensors["depths"]), matrix.tensors["scales"]
    depths = np.minimum(matrix.tensors["depths"][order], 2 * matrix.ranks)
    columns = np.zeros((matrix.inputs, scales.shape[1] * BUCKET), np.float32)
    factors, scales = output_factors(matrix, columns.shape[1]), np.require(scales, None, "C")
    _decode(*stored_arguments(matrix), scales, depths, order, len(order), factors, columns).run()
    return columns[:, : matrix.outputs]
