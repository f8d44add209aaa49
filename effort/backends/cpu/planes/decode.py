"""Dequantizing Planes."""

import numpy as np

from effort.backends.cpu import simd
from effort.backends.cpu.flow import Pointer, loop
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.planes import bits
from effort.backends.cpu.planes.bits import BUCKET, BUCKET_BYTES
from effort.backends.cpu.simd import Vec
from effort.formats import Matrix, planes


def output_factors(matrix: Matrix, length: int) -> np.ndarray:
    """What undoes each output's gain, and zeros for the padding."""
    return np.pad(planes.OUTPUT_FACTORS[matrix.tensors["gains"]], (0, length - matrix.outputs))


@Kernel
def _decode(
    _: Task,
    rows: Pointer,
    scales: Pointer,
    factors: Pointer,
    inputs: Vec,
    n: Vec,
    ranks: Vec,
    columns: Pointer,
) -> None:
    starts = [rows + simd.minimum(ranks - 1, r) * inputs * n * BUCKET_BYTES for r in range(4)]
    middle = bits.middle(ranks).to("f4") / 256.0
    for column in loop(inputs):
        for bucket in loop(n):
            at = column * n + bucket
            stored = [(start + at * BUCKET_BYTES).load(BUCKET_BYTES) for start in starts]
            codes = simd.concatenate(bits.codes_of(stored, ranks)).pick(bits.OUTPUT_ORDER)
            rotated = (codes.to("f4") + middle) * (bits.scale_of(scales[at]) / 128.0)
            bits.store_bucket(columns + column * n * BUCKET, bucket * BUCKET, rotated, factors)


def decode_planes(matrix: Matrix) -> np.ndarray:
    rows, scales = (np.require(matrix.tensors[part], None, "C") for part in ("planes", "scales"))
    n = scales.shape[1]
    columns = np.empty((matrix.inputs, n * BUCKET), np.float32)
    factors = output_factors(matrix, n * BUCKET)
    _decode(rows, scales, factors, matrix.inputs, n, matrix.ranks, columns).run()
    return columns[:, : matrix.outputs]
