"""A kernel's memory, variables, loops and branches. A Python loop in a kernel unrolls."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from effort.backends.cpu import emit
from effort.backends.cpu.emit import current
from effort.backends.cpu.simd import Vec, full, llvm_type

LINE = 64  # bytes in a cache line


class Pointer:
    """An array's first element, or a place in it. Offsets count elements."""

    def __init__(self, address: Any, dtype: Any) -> None:
        self.address, self.dtype = address, np.dtype(dtype)

    @classmethod
    def at(cls, address: Vec, dtype: Any) -> Pointer:
        return cls(current.builder.inttoptr(address.value, llvm_type("u1").as_pointer()), dtype)

    def __add__(self, offset: Any) -> Pointer:
        return Pointer(current.builder.gep(self.typed(), [count(offset).value]), self.dtype)

    def __getitem__(self, offset: Any) -> Vec:
        """One element. An integer comes as int64, ready to index with."""
        value = (self + offset).load()
        return value if self.dtype.kind == "f" else value.to("i8")

    def __setitem__(self, offset: Any, value: Any) -> None:
        (self + offset).store(full(0, value, self.dtype))

    def typed(self, lanes: int = 0) -> Any:
        return current.builder.bitcast(self.address, llvm_type(self.dtype, lanes).as_pointer())

    def view(self, dtype: Any) -> Pointer:
        return Pointer(self.address, dtype)

    def load(self, lanes: int = 0) -> Vec:
        return Vec(current.builder.load(self.typed(lanes), align=1), self.dtype)

    def store(self, vector: Vec) -> None:
        current.builder.store(vector.value, self.view(vector.dtype).typed(vector.lanes), align=1)

    def add(self, vector: Vec) -> None:
        self.store(self.load(vector.lanes) + vector)

    def clear(self, length: Any) -> None:
        size = count(length) * self.dtype.itemsize
        arguments = self.view("u1").typed(), ir.IntType(8)(0), size.value, ir.IntType(1)(0)
        emit.call("llvm.memset.p0.i64", ir.VoidType(), *arguments)

    def prefetch(self) -> None:
        """Into the second-level cache. It never faults, even past the array's end."""
        read, keep, data = (ir.IntType(32)(n) for n in (0, 2, 1))
        emit.call("llvm.prefetch.p0", ir.VoidType(), self.view("u1").typed(), read, keep, data)


class Rows(NamedTuple):
    """A kernel's argument for a 2-D array whose rows may lie apart."""

    first: Any
    stride: Any

    @classmethod
    def of(cls, array: np.ndarray) -> Rows:
        return cls(array, array.strides[0] // array.itemsize)

    def row(self, number: Vec) -> Pointer:
        return self.first + number * self.stride


def count(value: Any) -> Vec:
    return full(0, value, "i8")


def stack(length: int, dtype: Any) -> Pointer:
    return Pointer(emit.allocate(ir.ArrayType(llvm_type(dtype), length), LINE), dtype)


class Variable:
    """A value that changes from one turn of a loop to the next. It lives in a register."""

    def __init__(self, initial: Vec | int) -> None:
        initial = initial if isinstance(initial, Vec) else count(initial)
        self._slot, self._dtype = emit.allocate(initial.value.type, LINE), initial.dtype
        self.value = initial

    @property
    def value(self) -> Vec:
        return Vec(current.builder.load(self._slot), self._dtype)

    @value.setter
    def value(self, new: Vec) -> None:
        current.builder.store(new.value, self._slot)


def when(condition: Vec) -> contextlib.AbstractContextManager[Any]:
    return current.builder.if_then(condition.value)


def cases(value: Vec, choices: Iterable[int]) -> Iterator[int]:
    """`for n in cases(value, ...)` emits its body for each choice, and runs that of `value`."""
    builder = current.builder
    after = builder.append_basic_block()
    switch = builder.switch(value.value, after)
    for choice in choices:
        body = builder.append_basic_block()
        switch.add_case(value.like(choice).value, body)
        builder.position_at_end(body)
        yield choice
        builder.branch(after)
    builder.position_at_end(after)


def either(condition: Vec, yes: Pointer, no: Pointer) -> Pointer:
    return Pointer(current.builder.select(condition.value, yes.typed(), no.typed()), yes.dtype)


@contextlib.contextmanager
def as_long_as(condition: Callable[[], Vec]) -> Iterator[None]:
    builder = current.builder
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().value, body, after)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(after)


def loop(stop: Any, step: Any = 1, start: Any = 0) -> Iterator[Vec]:
    """`for i in loop(n)` emits its body once, and runs it for `i` in `range(start, n, step)`."""
    index = Variable(count(start))
    with as_long_as(lambda: index.value < stop):
        now = index.value
        yield now
        index.value = Vec(current.builder.add(now.value, count(step).value, flags=["nsw"]), "i8")
