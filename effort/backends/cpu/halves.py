"""fp16 on vectors, as uint16 bit patterns: numba has no half type."""

from numba import types

from effort.backends.cpu import simd
from effort.backends.cpu.simd import Pointer, Vec

SIGN, MAGNITUDE = 0x8000, 0x7FFF


def _in_hardware() -> bool:
    """Elsewhere LLVM would call a runtime library that numba does not link."""
    return any(map(simd.has_feature, ("f16c", "aarch64", "arm64")))


def widen(bits: Vec) -> Vec:
    """Finite halves as fp32."""
    if _in_hardware():
        return bits.view("f2").to("f4")
    wide = bits.to("u4")
    # Shifted into place, a half is its value times 2^-112, subnormals included.
    return ((wide & SIGN) << 16 | (wide & MAGNITUDE) << 13).view("f4") * 2.0**112


def narrow(values: Vec) -> Vec:
    """fp32 rounded to halves, ties to even. A NaN or an overflow comes out not finite."""
    if _in_hardware():
        return values.to("f2").view("u2")
    bits = values.view("u4")
    size = simd.minimum(bits & 0x7FFFFFFF, 0x47800000).view("f4")
    scaled = (_to_half_precision(size.to("f8")).to("f4") * 2.0**-112).view("u4")
    return (scaled >> 13 | bits >> 16 & SIGN).to("u2")


def _to_half_precision(values: Vec) -> Vec:
    """Adding 1.5 * 2^42 times the leading power of two leaves room for a half's 11 bits only."""
    power = simd.maximum((values.view("u8") & 0x7FF << 52).view("f8"), 2.0**-14)
    pusher = power * (1.5 * 2.0**42)
    return values + pusher - pusher


def round_once(values: Vec) -> Vec:
    """fp64 to halves with a single rounding, which going through fp32 would not be."""
    return narrow(_to_half_precision(values).to("f4"))


def load_weights(source: Pointer, lanes: int) -> Vec:
    """Source weights as halves. The array's type tells them apart: see `as_source`."""
    values = source.load(lanes)
    if source.dtype == "i2":
        return values.view("u2")
    return narrow((values.to("u4") << 16).view("f4") if source.dtype == "u2" else values)


@simd.kernel(types.float32)
def half_value(bits: Vec) -> Vec:
    return widen(bits)
