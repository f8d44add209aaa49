"""A pytest plugin for an ARM Linux: the kernels are compiled as for macOS on an M1."""

import ctypes

from llvmlite import binding

from effort.backends.cpu import native
from effort.backends.cpu.emit import Target


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
def fill_with_pattern(start, pattern, size):
    for offset in range(0, size, 16):
        ctypes.memmove(start + offset, pattern, min(size - offset, 16))


def pytest_configure():
    native.target = lambda: Target("arm64-apple-darwin23.0.0", "apple-m1", "")
    names = "bzero", "clock_gettime", "memcpy", "memmove", "memset", "sched_yield"
    functions = {name: getattr(ctypes.CDLL(None), name) for name in names}
    # Mach-O puts an underscore before each name, and LLVM knows that macOS has one function more.
    for name, function in (functions | {"memset_pattern16": fill_with_pattern}).items():
        binding.add_symbol(f"_{name}", ctypes.cast(function, ctypes.c_void_p).value)
