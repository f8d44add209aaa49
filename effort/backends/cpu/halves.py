"""fp16 on vectors, as uint16 bit patterns."""

import numpy as np

from effort.backends.cpu import simd
from effort.backends.cpu.emit import has_feature
from effort.backends.cpu.flow import Pointer
from effort.backends.cpu.simd import Vec
from effort.io.arrays import F16, is_bf16

SIGN, MAGNITUDE = 0x8000, 0x7FFF


def _in_hardware() -> bool:
    """Elsewhere LLVM would call a runtime library that is not linked."""
    return has_feature("f16c") or has_feature("neon")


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


def as_source(weights: np.ndarray) -> np.ndarray:
    """Weights for a kernel: bf16 goes in as uint16, and fp16 as int16."""
    weights = np.require(weights, requirements="C")
    if is_bf16(weights):
        return weights.view(np.uint16)
    return weights.view(np.int16) if weights.dtype == F16 else weights.astype("f4", copy=False)


def load_weights(source: Pointer, lanes: int) -> Vec:
    """Source weights as halves. The array's type tells them apart: see `as_source`."""
    values = source.load(lanes)
    if source.dtype == "i2":
        return values.view("u2")
    return narrow((values.to("u4") << 16).view("f4") if source.dtype == "u2" else values)


def load_floats(source: Pointer, lanes: int) -> Vec:
    """Source weights as fp32, where what is not finite stays so."""
    values = source.load(lanes)
    if source.dtype == "u2":
        return (values.to("u4") << 16).view("f4")
    if source.dtype == "f4":
        return values
    wide = widen(values.view("u2"))
    return wide if _in_hardware() else simd.where(abs(wide) < 65536.0, wide, np.inf)
