"""Explicit vectors for numba, whose own vectorizer gives up on sorting networks and transposes.

A `@kernel` function runs once, while numba compiles its caller, and its operators emit LLVM
vector instructions. So a Python loop in it unrolls, and `loop` makes a real one. LLVM maps the
vectors onto AVX2, NEON or whatever the machine has.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.containers import StarArgTuple
from numba.extending import intrinsic

# numba compiles under a lock, so one function is being emitted at a time.
_builder: Any = None
_features = ""

_FLOATS = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}


def _type(dtype: np.dtype, lanes: int = 0) -> Any:
    element = _FLOATS[dtype.itemsize] if dtype.kind == "f" else ir.IntType(8 * dtype.itemsize)
    element = ir.IntType(1) if dtype.kind == "b" else element
    return ir.VectorType(element, lanes) if lanes else element


def _call(name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return _builder.call(
        cgutils.get_or_insert_function(_builder.module, signature, name), arguments
    )


def _binary(integer: str, floating: str = "") -> Callable[[Vec, Any], Vec]:
    def apply(left: Vec, right: Any) -> Vec:
        emit = getattr(_builder, floating if left.dtype.kind == "f" else integer)
        return Vec(emit(left.value, left.like(right).value), left.dtype)

    return apply


def _compare(operator: str) -> Callable[[Vec, Any], Vec]:
    def apply(left: Vec, right: Any) -> Vec:
        name = {"f": "fcmp_ordered", "i": "icmp_signed", "u": "icmp_unsigned"}[left.dtype.kind]
        return Vec(getattr(_builder, name)(operator, left.value, left.like(right).value), "?")

    return apply


class Vec:
    """A vector, or with no lanes a scalar. A right operand is broadcast to the left's type."""

    def __init__(self, value: Any, dtype: Any) -> None:
        self.value, self.dtype = value, np.dtype(dtype)
        self.lanes = value.type.count if isinstance(value.type, ir.VectorType) else 0

    __add__, __sub__ = _binary("add", "fadd"), _binary("sub", "fsub")
    __mul__, __truediv__ = _binary("mul", "fmul"), _binary("sdiv", "fdiv")
    __and__, __or__, __xor__ = _binary("and_"), _binary("or_"), _binary("xor")
    __lshift__ = _binary("shl")
    __lt__, __gt__, equals = _compare("<"), _compare(">"), _compare("==")

    def __rshift__(self, count: int) -> Vec:
        return _binary("ashr" if self.dtype.kind == "i" else "lshr")(self, count)

    def like(self, other: Any) -> Vec:
        if isinstance(other, Vec) and other.lanes == self.lanes:
            return other.to(self.dtype)
        return full(self.lanes, other, self.dtype)

    def to(self, dtype: Any) -> Vec:
        """Convert each lane's value, as C does."""
        old, new = self.dtype, np.dtype(dtype)
        if (old.kind == "f") != (new.kind == "f"):
            name = "fptosi" if old.kind == "f" else "sitofp"
        elif new.itemsize == old.itemsize:
            return Vec(self.value, new)
        elif new.itemsize < old.itemsize:
            name = "fptrunc" if old.kind == "f" else "trunc"
        else:
            name = {"f": "fpext", "i": "sext", "u": "zext"}[old.kind]
        return Vec(getattr(_builder, name)(self.value, _type(new, self.lanes)), new)

    def view(self, dtype: Any) -> Vec:
        lanes = self.lanes * self.dtype.itemsize // np.dtype(dtype).itemsize
        return Vec(_builder.bitcast(self.value, _type(np.dtype(dtype), lanes)), dtype)

    def shuffle(self, other: Vec, picks: Sequence[int]) -> Vec:
        """The chosen lanes of this vector followed by the other."""
        mask = ir.Constant(ir.VectorType(ir.IntType(32), len(picks)), list(picks))
        return Vec(_builder.shuffle_vector(self.value, other.value, mask), self.dtype)

    def part(self, start: int, count: int) -> Vec:
        return self.shuffle(self, range(start, start + count))

    def lane(self, index: int) -> Vec:
        return Vec(_builder.extract_element(self.value, ir.IntType(32)(index)), self.dtype)


def full(lanes: int, value: Any, dtype: Any) -> Vec:
    dtype = np.dtype(dtype)
    if not isinstance(value, Vec):
        return Vec(ir.Constant(_type(dtype, lanes), [value] * lanes if lanes else value), dtype)
    if not lanes:
        return value.to(dtype)
    empty = ir.Constant(_type(dtype, 1), None)
    single = Vec(_builder.insert_element(empty, value.to(dtype).value, ir.IntType(32)(0)), dtype)
    return single.shuffle(single, [0] * lanes)


def where(condition: Vec, yes: Vec, no: Any) -> Vec:
    return Vec(_builder.select(condition.value, yes.value, yes.like(no).value), yes.dtype)


def minimum(a: Vec, b: Any) -> Vec:
    return where(a < b, a, b)


def maximum(a: Vec, b: Any) -> Vec:
    return where(a > b, a, b)


def saturate(vector: Vec, dtype: Any) -> Vec:
    """Narrow integers, which is one instruction when it saturates and several when it wraps."""
    limits = np.iinfo(dtype)
    return maximum(minimum(vector, limits.max), limits.min).to(dtype)


def multiply_add(a: Vec, b: Any, c: Any) -> Vec:
    """fp32 `a * b + c`, fused where the CPU can."""
    return target_intrinsic(f"llvm.fmuladd.v{a.lanes}f32", a, a.like(b), a.like(c))


def largest_lane(vector: Vec) -> Vec:
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = maximum(vector.part(0, half), vector.part(half, half))
    return vector.lane(0)


def has_feature(name: str) -> bool:
    """Whether the CPU being compiled for has this LLVM feature."""
    return f"+{name}" in _features.split(",")


def target_intrinsic(name: str, *arguments: Vec) -> Vec:
    first = arguments[0]
    return Vec(_call(name, first.value.type, *(a.value for a in arguments)), first.dtype)


class Pointer:
    """An array's first element, or a place in it. Offsets count elements."""

    def __init__(self, address: Any, dtype: Any) -> None:
        self.address, self.dtype = address, np.dtype(dtype)

    def __add__(self, offset: Any) -> Pointer:
        address = _builder.gep(self._as(0), [full(0, offset, "i8").value])
        return Pointer(address, self.dtype)

    def _as(self, lanes: int) -> Any:
        return _builder.bitcast(self.address, _type(self.dtype, lanes).as_pointer())

    def view(self, dtype: Any) -> Pointer:
        return Pointer(self.address, dtype)

    def load(self, lanes: int = 0) -> Vec:
        return Vec(_builder.load(self._as(lanes), align=1), self.dtype)

    def store(self, vector: Vec) -> None:
        _builder.store(vector.value, self.view(vector.dtype)._as(vector.lanes), align=1)

    def prefetch(self) -> None:
        """Never faults, even past the array's end."""
        read, keep, data = (ir.IntType(32)(n) for n in (0, 2, 1))
        _call("llvm.prefetch.p0", ir.VoidType(), self.view("u1")._as(0), read, keep, data)


def stack(count: int, dtype: Any) -> Pointer:
    return Pointer(cgutils.alloca_once(_builder, _type(np.dtype(dtype), count)), dtype)


class Variable:
    """A value that changes from one turn of a `loop` to the next. It lives in a register."""

    def __init__(self, initial: Vec) -> None:
        self._slot = cgutils.alloca_once(_builder, initial.value.type)
        self._dtype = initial.dtype
        self.value = initial

    @property
    def value(self) -> Vec:
        return Vec(_builder.load(self._slot), self._dtype)

    @value.setter
    def value(self, new: Vec) -> None:
        _builder.store(new.value, self._slot)


def loop(stop: Any, step: int = 1) -> Iterator[Vec]:
    """`for i in loop(n)` emits its body once, and runs it for `i` in `range(0, n, step)`."""
    start, end, stride = (full(0, bound, "i8").value for bound in (0, stop, step))
    with cgutils.for_range_slice(_builder, start, end, stride) as (index, _):
        yield Vec(index, "i8")


@contextlib.contextmanager
def _emitting(context: Any, builder: Any) -> Iterator[None]:
    global _builder, _features
    triple, _, features = context.codegen().magic_tuple()
    _builder, _features = builder, f"{features},+{triple.split('-')[0]}"
    try:
        yield
    finally:
        _builder = None


def kernel(returns: Any = types.void) -> Callable[[Callable[..., Any]], Any]:
    """Make a function callable from numba: arrays arrive as `Pointer`s, numbers as scalars.

    A literal int arrives as a Python int, so it can shape the code.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        def typed(typing_context: Any, *kinds: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
                def wrap(kind: Any, value: Any) -> Any:
                    if isinstance(kind, types.Array):
                        data = context.make_array(kind)(context, builder, value).data
                        return Pointer(data, kind.dtype.name)
                    if isinstance(kind, types.IntegerLiteral):
                        return kind.literal_value
                    return Vec(value, kind.name)

                with _emitting(context, builder):
                    result = function(*map(wrap, kinds, cgutils.unpack_tuple(builder, packed[0])))
                return context.get_dummy_value() if result is None else result.value

            return returns(StarArgTuple(kinds)), generate

        typed.__name__ = function.__name__
        return intrinsic(prefer_literal=True)(typed)

    return decorate
