"""The integer dot products that each CPU has, for two-bit fields times signed bytes."""

from collections.abc import Callable
from typing import NamedTuple

from effort.backends.cpu import simd
from effort.backends.cpu.emit import current, has_feature
from effort.backends.cpu.simd import Vec


class Dots(NamedTuple):
    ways: int  # the rows that one lane of a total adds at once
    group: int  # the columns that are summed as integers: more would round more coarsely
    fields: tuple[tuple[int, int], ...]  # the shift and the mask that leave each of the four
    add: Callable[[Vec, Vec, Vec], Vec]  # total, fields, coefficients
    joins_ranks: bool = False  # whether it pays to make four-bit fields of two ranks first

    @property
    def total_type(self) -> str:
        return f"i{self.ways}"


_IN_PLACE = ((0, 3), (0, 15), (0, 63), (0, 255))  # the last needs no instruction
_SHIFTED = ((0, 3), (2, 3), (4, 3), (6, 3))  # small enough for sums of 16 bits
_ONE_SHIFT = ((0, 3), (0, 12), (4, 3), (4, 12))


def _vnni(total: Vec, fields: Vec, coefficients: Vec) -> Vec:
    return simd.intrinsic("llvm.x86.avx512.vpdpbusd.512", total, fields, coefficients)


def _sdot(total: Vec, fields: Vec, coefficients: Vec) -> Vec:
    return simd.intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", total, fields, coefficients)


def _pairs(total: Vec, fields: Vec, coefficients: Vec) -> Vec:
    if has_feature("avx2"):
        name = "avx512.pmaddubs.w.512" if fields.lanes == 64 else "avx2.pmadd.ub.sw"
        return total + simd.intrinsic(f"llvm.x86.{name}", fields, coefficients, like=total)
    a, b = fields.view("i2"), coefficients.view("i2")
    return total + (a & 0xFF) * (b << 8 >> 8) + (a >> 8) * (b >> 8)


VNNI = Dots(4, 64, _IN_PLACE, _vnni)
NEON = Dots(4, 32, _ONE_SHIFT, _sdot)
PAIRS = Dots(2, 32, _SHIFTED, _pairs, joins_ranks=True)


def best() -> Dots:
    if has_feature("avx512bw") and has_feature("avx512vnni"):
        return VNNI
    # LLVM may list no features for Apple's processors, which all have the dot product.
    apple = has_feature("neon") and current.target.cpu.startswith("apple-m")
    return NEON if apple or has_feature("dotprod") else PAIRS
