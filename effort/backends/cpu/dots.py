"""The integer dot products that each CPU has."""

from collections.abc import Callable
from typing import NamedTuple

from effort.backends.cpu import simd
from effort.backends.cpu.emit import current, has_feature
from effort.backends.cpu.simd import Vec


class Dots(NamedTuple):
    """How a CPU multiplies small unsigned fields by signed bytes, and sums them."""

    ways: int  # the rows that one lane of a total adds at once
    group: int  # the columns that are summed as integers: more would round more coarsely
    fields: tuple[tuple[int, int], ...]  # the shift and the mask that leave each of a byte's four
    add: Callable[[Vec, Vec, Vec], Vec]  # total, fields, coefficients
    joins_ranks: bool = False  # whether it pays to make four-bit fields of two ranks first

    @property
    def total_type(self) -> str:
        return f"i{self.ways}"


_IN_PLACE = ((0, 3), (0, 15), (0, 63), (0, 255))  # the last needs no instruction
_SHIFTED = ((0, 3), (2, 3), (4, 3), (6, 3))  # small enough for sums of 16 bits
_ONE_SHIFT = ((0, 3), (0, 12), (4, 3), (4, 12))


def _by_register(name: str, size: int, a: Vec, b: Vec, dtype: str) -> Vec:
    """An intrinsic that takes `size` bytes, on vectors of any multiple of that."""
    pairs = zip(*(simd.parts(v, size // v.dtype.itemsize) for v in (a, b)), strict=True)
    return simd.concatenate([simd.intrinsic(name, x, y, like=x.view(dtype)) for x, y in pairs])


def _on_x86(avx2: str, avx512: str, a: Vec, b: Vec, dtype: str) -> Vec:
    if has_feature("avx512bw") and a.lanes * a.dtype.itemsize % 64 == 0:
        return _by_register(f"llvm.x86.avx512.{avx512}.512", 64, a, b, dtype)
    return _by_register(f"llvm.x86.avx2.{avx2}", 32, a, b, dtype)


def _vnni(total: Vec, fields: Vec, coefficients: Vec) -> Vec:
    return simd.intrinsic("llvm.x86.avx512.vpdpbusd.512", total, fields, coefficients)


def _sdot(total: Vec, fields: Vec, coefficients: Vec) -> Vec:
    return simd.intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", total, fields, coefficients)


def _pairs(total: Vec, fields: Vec, coefficients: Vec) -> Vec:
    if has_feature("avx2"):
        return total + _on_x86("pmadd.ub.sw", "pmaddubs.w", fields, coefficients, "i2")
    a, b = fields.view("i2"), coefficients.view("i2")
    return total + (a & 0xFF) * (b << 8 >> 8) + (a >> 8) * (b >> 8)


VNNI = Dots(4, 64, _IN_PLACE, _vnni)
NEON = Dots(4, 32, _ONE_SHIFT, _sdot)
PAIRS = Dots(2, 32, _SHIFTED, _pairs, joins_ranks=True)


def has_vnni() -> bool:
    return current.target.has_vnni


def best() -> Dots:
    if has_vnni():
        return VNNI
    # LLVM may list no features for Apple's processors, which all have the dot product.
    apple = has_feature("neon") and current.target.cpu.startswith("apple-m")
    return NEON if apple or has_feature("dotprod") else PAIRS


def multiply_high(a: Vec, b: Vec) -> Vec:
    """`a * b / 2^15` of int16s, rounded."""
    if has_feature("avx2"):
        return _on_x86("pmul.hr.sw", "pmul.hr.sw", a, b, "i2")
    if has_feature("neon"):
        return _by_register("llvm.aarch64.neon.sqrdmulh.v8i16", 16, a, b, "i2")
    return (a.to("i4") * b.to("i4") + (1 << 14) >> 15).to("i2")


def pair_products(a: Vec, b: Vec) -> Vec:
    """The products of int16s, each two neighbours added as an int32."""
    if has_feature("avx2"):
        return _on_x86("pmadd.wd", "pmaddw.d", a, b, "i4")
    return add_neighbours(a.to("i4") * b.to("i4"))


def add_neighbours(values: Vec) -> Vec:
    return values.pick(range(0, values.lanes, 2)) + values.pick(range(1, values.lanes, 2))
