"""Fitted back to dense columns."""

import numpy as np

from effort.backends.cpu import simd
from effort.backends.cpu.flow import Pointer, Variable, loop, when
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.planes import bits
from effort.backends.cpu.planes.bits import BUCKET
from effort.backends.cpu.planes.decode import output_factors
from effort.backends.cpu.simd import Vec
from effort.formats import Fitted, Matrix, fitted


def _fields(row: Pointer, bucket: Vec, width: int) -> Vec:
    """A bucket's fields of `width` bits, less their mean."""
    starts, size = np.arange(BUCKET) * width, BUCKET * width // 8
    words = (row + bucket * size).load(size).view("i4").pick((starts // 32).tolist())
    mask = (1 << width) - 1
    return (words >> simd.constant(starts % 32, "i4") & mask).to("f4") - mask / 2


@Kernel
def _decode(
    _: Task,
    planes: Pointer,
    starts: Pointer,
    depths: Pointer,
    scales: Pointer,
    factors: Pointer,
    order: Pointer,
    stored: Vec,
    n: Vec,
    columns: Pointer,
) -> None:
    for place in loop(stored):
        depth = depths[place]
        for bucket in loop(n):
            rotated = Variable(simd.full(BUCKET, 0.0, "f4"))
            for r in range(Fitted.all_ranks):
                row = planes + starts[place + stored * r]
                for width, has in ((2, depth > 2 * r + 1), (1, depth.equals(2 * r + 1))):
                    with when(has):
                        fields = _fields(row, bucket, width)
                        rotated.value = simd.multiply_add(fields, 1 / width / 4**r, rotated.value)
            weights = bits.turn_back(rotated.value * bits.scale_of(scales[place * n + bucket]))
            weights *= (factors + bucket * BUCKET).load(BUCKET)
            (columns + (order[place] * n + bucket) * BUCKET).store(weights)


def decode_fitted(matrix: Matrix) -> np.ndarray:
    planes, scales = (np.require(matrix.tensors[part], None, "C") for part in ("planes", "scales"))
    order, n = fitted.stored_order(matrix.tensors["depths"]), scales.shape[1]
    depths = np.minimum(matrix.tensors["depths"][order], 2 * matrix.ranks)
    # Each column's part of each rank follows the part before it, so a running sum finds them all.
    sizes = (depths - 2 * np.arange(Fitted.all_ranks)[:, None]).clip(0, 2).ravel() * planes.shape[1]
    columns = np.zeros((matrix.inputs, n * BUCKET), np.float32)
    starts, factors = np.cumsum(sizes) - sizes, output_factors(matrix, n * BUCKET)
    _decode(planes, starts, depths, scales, factors, order, len(order), n, columns).run()
    return columns[:, : matrix.outputs]
