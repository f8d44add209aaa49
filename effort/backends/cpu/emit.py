"""The function being emitted: its builder, and the CPU that it is for.

A kernel is a Python function that runs once, and whose operators emit LLVM instructions.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from llvmlite import ir


class Target(NamedTuple):
    """A CPU, as LLVM names it."""

    triple: str
    cpu: str
    features: str  # such as "+avx2,-avx512f"

    def has(self, feature: str) -> bool:
        is_arm = self.triple.startswith(("aarch64", "arm64"))
        return is_arm if feature == "neon" else f"+{feature}" in self.features.split(",")

    @property
    def has_vnni(self) -> bool:
        """AVX-512's dot product of bytes."""
        return self.has("avx512bw") and self.has("avx512vnni")


class _Emitting:
    """Kernels are compiled under a lock, so there is one at a time."""

    builder: Any
    target: Target


current = _Emitting()


@contextlib.contextmanager
def function_body(function: Any, target: Target) -> Iterator[None]:
    current.builder, current.target = ir.IRBuilder(function.append_basic_block()), target
    try:
        yield
    finally:
        del current.builder


def has_feature(name: str) -> bool:
    return current.target.has(name)


def call(name: str, result: Any, *arguments: Any) -> Any:
    """An LLVM intrinsic, or a function of the C library."""
    module = current.builder.module
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = module.globals.get(name) or ir.Function(module, signature, name)
    return current.builder.call(function, arguments)


def allocate(kind: Any, align: int) -> Any:
    """In the entry block, where LLVM turns a slot into a register if it can."""
    with current.builder.goto_entry_block():
        current.builder.position_at_start(current.builder.block)
        slot = current.builder.alloca(kind)
    slot.align = align
    return slot
