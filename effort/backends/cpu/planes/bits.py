"""The scale bytes, the Hadamard rotation and the two-bit fields of Planes, as kernel code."""

from collections.abc import Sequence

import numpy as np

from effort.backends.cpu import simd
from effort.backends.cpu.flow import Pointer
from effort.backends.cpu.simd import Vec
from effort.formats.planes import SCALES, SIGNS

BUCKET = 64  # outputs
BUCKET_BYTES = 16  # of one row

# A scale byte is the exponent and three mantissa bits of an fp32, less this.
_SCALE_BIAS = (int(SCALES[1].view(np.int32)) >> 20) - 1


def scale_of(scale_bytes: Vec) -> Vec:
    wide = scale_bytes.to("i4")
    if 32 <= wide.lanes * 4 <= simd.register_bytes():
        wide = simd.in_order(wide)  # or LLVM compares the bytes, and widens them twice
    return simd.where(wide > 0, wide + _SCALE_BIAS << 20, 0).view("f4")


def byte_for(peaks: Vec) -> Vec:
    """The smallest scale byte that reaches each peak, as int32."""
    bits = peaks.view("i4")
    return simd.where(bits > 0, simd.maximum((bits + 0xFFFFF >> 20) - _SCALE_BIAS, 1), 0)


def butterflies(vectors: Sequence[Vec]) -> list[Vec]:
    """The Hadamard transform across a power of two of vectors, the shortest stride first."""
    values, stride = list(vectors), 1
    while stride < len(values):
        for low in (i for i in range(len(values)) if not i & stride):
            a, b = values[low], values[low + stride]
            values[low], values[low + stride] = a + b, a - b
        stride *= 2
    return values


def inverse_rotation(rotated: Vec) -> Vec:
    """The inverse rotation: from a bucket's 64 rotated values to its outputs."""
    lanes = np.arange(BUCKET)
    for stride in (1, 2, 4, 8, 16, 32):
        signs = simd.constant(np.where(lanes & stride, -1.0, 1.0), "f4")
        rotated = simd.multiply_add(rotated, signs, rotated.pick((lanes ^ stride).tolist()))
    return rotated * simd.constant(SIGNS / 8, "f4")


def store_bucket(y: Pointer, at: Vec, rotated: Vec, factors: Pointer) -> None:
    """Write the outputs from `at`: a bucket's rotated values, with rotation and gains undone."""
    (y + at).store(inverse_rotation(rotated) * (factors + at).load(BUCKET))


def transpose_fields(vectors: Sequence[Vec]) -> list[Vec]:
    """Of four uint32 vectors, byte by byte: field `k` of vector `j` becomes field `j` of `k`.

    It turns four neighbours' codes into their bytes of the four ranks, last rank first, and back.
    """
    values = list(vectors)
    for stride, mask in ((1, 0x33333333), (2, 0x0F0F0F0F)):
        for low in (i for i in range(4) if not i & stride):
            a, b, shift = values[low], values[low + stride], 2 * stride
            swapped = (a >> shift ^ b) & mask
            values[low], values[low + stride] = a ^ swapped << shift, b ^ swapped
    return values


def codes_of(rows: Sequence[Vec], ranks: Vec) -> list[Vec]:
    """From the bytes of four ranks, of which only the first `ranks` count, to signed codes.

    Lane `j` of vector `k` is output `4j + k`: `(code + middle / 256) / 128` of its scale.
    """
    kept = ((ranks.like(0xFF00) >> ranks * 2 & 0xFF) * 0x01010101).to("u4")
    codes = transpose_fields([row.view("u4") for row in reversed(rows)])
    return [(code & kept ^ 0x80808080).view("i1") for code in codes]


def middle(ranks: Vec) -> Vec:
    """Half the width of the interval that so many ranks leave open, in 256ths of a code."""
    return ranks.like(1 << 15) >> ranks * 2


# The order that makes outputs of `codes_of`'s four vectors, laid end to end.
OUTPUT_ORDER = [output % 4 * BUCKET_BYTES + output // 4 for output in range(BUCKET)]
