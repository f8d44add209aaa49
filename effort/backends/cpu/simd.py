"""Explicit vectors. LLVM maps them onto AVX-512, AVX2, NEON or whatever the machine has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from effort.backends.cpu.emit import call, current, has_feature

_FLOATS = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}


def llvm_type(dtype: Any, lanes: int = 0) -> Any:
    dtype = np.dtype(dtype)
    element = _FLOATS[dtype.itemsize] if dtype.kind == "f" else ir.IntType(8 * dtype.itemsize)
    element = ir.IntType(1) if dtype.kind == "b" else element
    return ir.VectorType(element, lanes) if lanes else element


def _binary(integer: str, floating: str = "") -> Callable[[Vec, Any], Vec]:
    def apply(left: Vec, right: Any) -> Vec:
        emit = getattr(current.builder, floating if left.dtype.kind == "f" else integer)
        return Vec(emit(left.value, left.like(right).value), left.dtype)

    return apply


def _compare(operator: str) -> Callable[[Vec, Any], Vec]:
    def apply(left: Vec, right: Any) -> Vec:
        name = {"f": "fcmp_ordered", "i": "icmp_signed", "u": "icmp_unsigned"}[left.dtype.kind]
        emit = getattr(current.builder, name)
        return Vec(emit(operator, left.value, left.like(right).value), "?")

    return apply


class Vec:
    """A vector, or with no lanes a scalar. A right operand is broadcast to the left's type."""

    def __init__(self, value: Any, dtype: Any) -> None:
        self.value, self.dtype = value, np.dtype(dtype)
        self.lanes = value.type.count if isinstance(value.type, ir.VectorType) else 0

    __add__, __sub__ = _binary("add", "fadd"), _binary("sub", "fsub")
    __mul__, __truediv__ = _binary("mul", "fmul"), _binary("", "fdiv")
    __floordiv__, __mod__ = _binary("udiv"), _binary("urem")  # of counts, never negative
    __and__, __or__, __xor__ = _binary("and_"), _binary("or_"), _binary("xor")
    __lshift__ = _binary("shl")
    __lt__, __gt__, __le__, __ge__ = map(_compare, ("<", ">", "<=", ">="))
    equals = _compare("==")

    def __rshift__(self, count: Any) -> Vec:
        return _binary("ashr" if self.dtype.kind == "i" else "lshr")(self, count)

    def __abs__(self) -> Vec:
        return _math("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("a value is known only when the kernel runs: use `when` or `where`")

    def like(self, other: Any) -> Vec:
        if isinstance(other, Vec) and other.lanes == self.lanes:
            return other.to(self.dtype)
        return full(self.lanes, other, self.dtype)

    def to(self, dtype: Any) -> Vec:
        """Convert each lane's value, as C does. Floats come from and go to signed integers."""
        old, new = self.dtype, np.dtype(dtype)
        if (old.kind == "f") != (new.kind == "f"):
            name = "fptosi" if old.kind == "f" else "sitofp"
        elif old.kind == "b" and new.kind != "b":
            name = "zext"
        elif new.itemsize == old.itemsize:
            return Vec(self.value, new)
        elif new.itemsize < old.itemsize:
            name = "fptrunc" if old.kind == "f" else "trunc"
        else:
            name = {"f": "fpext", "i": "sext", "u": "zext"}[old.kind]
        return Vec(getattr(current.builder, name)(self.value, llvm_type(new, self.lanes)), new)

    def view(self, dtype: Any) -> Vec:
        lanes = self.lanes * self.dtype.itemsize // np.dtype(dtype).itemsize
        return Vec(current.builder.bitcast(self.value, llvm_type(dtype, lanes)), dtype)

    def shuffle(self, other: Vec, picks: Sequence[int]) -> Vec:
        """The chosen lanes of this vector followed by the other."""
        mask = ir.Constant(ir.VectorType(ir.IntType(32), len(picks)), list(picks))
        return Vec(current.builder.shuffle_vector(self.value, other.value, mask), self.dtype)

    def pick(self, picks: Sequence[int]) -> Vec:
        return self.shuffle(self, picks)

    def part(self, start: int, count: int) -> Vec:
        return self.pick(range(start, start + count))

    def lane(self, index: int) -> Vec:
        return Vec(current.builder.extract_element(self.value, ir.IntType(32)(index)), self.dtype)


def full(lanes: int, value: Any, dtype: Any) -> Vec:
    if not isinstance(value, Vec):
        return constant([value] * lanes, dtype) if lanes else Vec(llvm_type(dtype)(value), dtype)
    if not lanes:
        return value.to(dtype)
    empty, first = llvm_type(dtype, 1)(None), ir.IntType(32)(0)
    single = current.builder.insert_element(empty, value.to(dtype).value, first)
    return Vec(single, dtype).pick([0] * lanes)


def constant(values: Sequence[Any] | np.ndarray, dtype: Any) -> Vec:
    listed = values.tolist() if isinstance(values, np.ndarray) else list(values)
    return Vec(llvm_type(dtype, len(listed))(listed), dtype)


def concatenate(parts: Sequence[Vec]) -> Vec:
    """Of a power of two of equally long vectors."""
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [a.shuffle(b, range(2 * a.lanes)) for a, b in pairs]
    return parts[0]


def parts(vector: Vec, lanes: int) -> list[Vec]:
    return [vector.part(start, lanes) for start in range(0, vector.lanes, lanes)]


def from_lanes(scalars: Sequence[Vec]) -> Vec:
    return concatenate([full(1, scalar, scalar.dtype) for scalar in scalars])


def interleave(a: Vec, b: Vec) -> list[Vec]:
    """The low and the high halves of each 128 bits: one instruction each on x86 and on NEON."""
    block = 16 // a.dtype.itemsize
    low = [
        start + i + side
        for start in range(0, a.lanes, block)
        for i in range(block // 2)
        for side in (0, a.lanes)
    ]
    return [a.shuffle(b, low), a.shuffle(b, [pick + block // 2 for pick in low])]


def where(condition: Vec, yes: Vec, no: Any) -> Vec:
    return Vec(current.builder.select(condition.value, yes.value, yes.like(no).value), yes.dtype)


def minimum(a: Vec, b: Any) -> Vec:
    return where(a < b, a, b)


def maximum(a: Vec, b: Any) -> Vec:
    return where(a > b, a, b)


def saturate(vector: Vec, dtype: Any) -> Vec:
    """Narrow integers, which is one instruction when it saturates and several when it wraps."""
    limits = np.iinfo(dtype)
    return maximum(minimum(vector, limits.max), limits.min).to(dtype)


def intrinsic(name: str, *arguments: Vec, like: Vec | None = None) -> Vec:
    """The result has the type of `like`, or else of the first argument."""
    result = arguments[0] if like is None else like
    return Vec(call(name, result.value.type, *(a.value for a in arguments)), result.dtype)


def _math(name: str, first: Vec, *others: Any) -> Vec:
    suffix = f"{f'v{first.lanes}' if first.lanes else ''}f{8 * first.dtype.itemsize}"
    return intrinsic(f"llvm.{name}.{suffix}", first, *map(first.like, others))


def multiply_add(a: Vec, b: Any, c: Any) -> Vec:
    """`a * b + c`, fused where the CPU can."""
    return _math("fmuladd", a, b, c)


def sqrt(values: Vec) -> Vec:
    return _math("sqrt", values)


def floor(values: Vec) -> Vec:
    return _math("floor", values)


# Added to a smaller fp32, this leaves the nearest integer in the low bits, in two's complement.
ROUNDER = 1.5 * 2.0**23


def nearest(values: Vec, factor: Any) -> Vec:
    """`values * factor`, below 2^22, as the nearest int32."""
    return multiply_add(values, factor, ROUNDER).view("i4") - int(np.float32(ROUNDER).view("i4"))


def fold(vector: Vec, combine: Callable[[Vec, Vec], Vec]) -> Vec:
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = combine(vector.part(0, half), vector.part(half, half))
    return vector.lane(0)


def largest_lane(vector: Vec) -> Vec:
    return fold(vector, maximum)


def lane_sum(vector: Vec) -> Vec:
    return fold(vector, Vec.__add__)


def in_order(vector: Vec) -> Vec:
    """The same register, from a step that LLVM keeps in the order of the source.

    Left alone, its scheduler starts so much work at once that sums have to leave the registers.
    """
    if not has_feature("avx2"):
        return vector
    kind = ir.FunctionType(vector.value.type, [vector.value.type])
    return Vec(current.builder.asm(kind, "", "=v,0", [vector.value], True), vector.dtype)


def register_bytes() -> int:
    return 64 if has_feature("avx512bw") else 32 if has_feature("avx2") else 16


def register_count() -> int:
    return 32 if has_feature("avx512bw") or has_feature("neon") else 16
