"""From a kernel to machine code: compiled on first use, and cached on disk."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import numpy as np
import xxhash
from llvmlite import binding, ir

from effort.backends.cpu import emit, flow
from effort.backends.cpu.emit import Target
from effort.backends.cpu.flow import Pointer
from effort.backends.cpu.simd import Vec
from effort.errors import EffortError
from effort.io import files

_WORD = ir.IntType(64)
# Every kernel is `int64 (int64 *arguments, int64 index, int64 thread)`.
SIGNATURE = ir.FunctionType(_WORD, [_WORD.as_pointer(), _WORD, _WORD])
_CALLABLE = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)  # a call releases the GIL
_DIGEST_BYTES = 16
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20

# For each argument: "int", "float", an array's type, or a tuple's class with its own kinds.
Kinds = tuple[Any, ...]

_lock = threading.Lock()
_listeners: list[Callable[[], None]] = []


class Task(NamedTuple):
    """A kernel's first parameter: the number of this task, and of the thread that runs it."""

    number: Vec
    thread: Vec


class Launch(NamedTuple):
    """A compiled kernel with its arguments."""

    address: int
    arguments: np.ndarray
    arrays: list[np.ndarray]  # only to keep them alive

    def run(self, number: int = 0, thread: int = 0) -> int:
        return _CALLABLE(self.address)(self.arguments.ctypes.data, number, thread)


@functools.cache
def target() -> Target:
    """This machine's CPU."""
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system, and then goes by the CPU's name
        features = ""
    triple = binding.get_process_triple()
    if triple.startswith("aarch64") and sys.platform == "linux" and _arm_has_dot_product():
        features = f"{features},+dotprod".lstrip(",")
    return Target(triple, binding.get_host_cpu_name(), features)


def _arm_has_dot_product() -> bool:
    """LLVM does not look for it on Linux, whose kernel tells each process."""
    ask = ctypes.CDLL(None).getauxval
    ask.restype, ask.argtypes = ctypes.c_ulong, [ctypes.c_ulong]
    return bool(ask(_AT_HWCAP) & _HWCAP_ASIMDDP)


class Arguments:
    """A tuple of a kernel's arguments, as 64-bit words. One can be made ahead, and passed often."""

    def __init__(self, values: tuple[Any, ...]) -> None:
        kinds, words, arrays = list[Any](), list[int](), list[np.ndarray]()
        for value in values:
            if isinstance(value, np.ndarray):
                kinds.append(value.dtype.str)
                words.append(value.ctypes.data)
                arrays.append(value)
            elif isinstance(value, tuple | Arguments):
                inner = Arguments(value) if isinstance(value, tuple) else value
                kinds.append((inner.make, inner.kinds))
                words += inner.words
                arrays += inner.arrays
            elif isinstance(value, float):
                kinds.append("float")
                words.append(int(np.float64(value).view(np.int64)))
            else:
                kinds.append("int")
                words.append(value)
        self.make: type = type(values)
        self.kinds: Kinds = tuple(kinds)
        self.words: list[int] = words
        self.arrays: list[np.ndarray] = arrays


class Kernel:
    """A function that emits machine code. Calling it compiles it once, and binds its arguments.

    Arrays arrive as `Pointer`s, numbers as 64-bit scalars, and a named tuple as one of those.
    Keyword arguments arrive as they are, so they can shape the code: each set is compiled apart.
    """

    def __init__(self, function: Callable[..., Vec | None]) -> None:
        self._function = function
        self._compiled: dict[Any, tuple[int, Any]] = {}

    def __call__(self, *values: Any, **shape: Any) -> Launch:
        given = Arguments(values)
        key = (target(), given.kinds, tuple(shape.items()))
        if (compiled := self._compiled.get(key)) is None:
            with _lock:
                compiled = self._compiled.setdefault(key, self._load(*key))
        return Launch(compiled[0], np.array(given.words, np.int64), given.arrays)

    def module(self, cpu: Target, kinds: Kinds, shape: Any = ()) -> Any:
        """The kernel as optimized LLVM code."""
        module = ir.Module()
        module.triple = cpu.triple
        function = ir.Function(module, SIGNATURE, "kernel")
        with emit.function_body(function, cpu):
            words = map(Pointer(function.args[0], "i8").__getitem__, itertools.count())
            task = Task(*(Vec(value, "i8") for value in function.args[1:]))
            arguments = [_unpack(words, kind) for kind in kinds]
            result = self._function(task, *arguments, **dict(shape))
            emit.current.builder.ret(flow.count(0 if result is None else result).value)
        compiler, parsed = machine(cpu), binding.parse_assembly(str(module))
        parsed.data_layout = str(compiler.target_data)
        parsed.verify()
        # Loops are unrolled by hand where that pays. More would only slow the compiler.
        options = binding.create_pipeline_tuning_options(speed_level=2)
        options.loop_unrolling = options.slp_vectorization = False
        passes = binding.create_pass_builder(compiler, options)
        passes.getModulePassManager().run(parsed, passes)
        return parsed

    def _load(self, cpu: Target, kinds: Kinds, shape: Any) -> tuple[int, Any]:
        name = f"{self._function.__module__}.{self._function.__name__}"
        path = _cache_folder() / xxhash.xxh3_128_hexdigest(repr((name, cpu, kinds, shape)).encode())
        code = _read_cached(path)
        if code is None:
            while _listeners:
                _listeners.pop()()
            code = machine(cpu).emit_object(self.module(cpu, kinds, shape))
            with contextlib.suppress(OSError, EffortError):  # a read-only home only costs time
                path.parent.mkdir(parents=True, exist_ok=True)
                files.write_atomically(path, xxhash.xxh3_128_digest(code) + code)
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine(cpu))
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return engine.get_function_address("kernel"), engine


def _unpack(words: Iterator[Vec], kind: Any) -> Any:
    if isinstance(kind, tuple):
        make, kinds = kind
        return make(*(_unpack(words, each) for each in kinds))
    if kind in ("int", "float"):
        return next(words) if kind == "int" else next(words).view("f8")
    return Pointer.at(next(words), kind)


def machine(cpu: Target) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # Code for x86 that is loaded into a running process has to be static.
    relocation = "static" if cpu.triple.startswith("x86") else "default"
    return binding.Target.from_triple(cpu.triple).create_target_machine(
        cpu.cpu, cpu.features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True
    )


@functools.cache
def _cache_folder() -> Path:
    """The folder of compiled kernels: one for each version of all that goes into them."""
    package = Path(__file__).parents[2]
    sources = [*package.glob("backends/cpu/**/*.py"), *package.glob("formats/*.py")]
    digest = xxhash.xxh3_64(llvmlite.__version__.encode())
    for path in sorted(sources):
        digest.update(path.read_bytes())
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(root, "effort", digest.hexdigest())


def _read_cached(path: Path) -> bytes | None:
    """A damaged file would crash the process, so each begins with its checksum."""
    with contextlib.suppress(OSError):
        data = path.read_bytes()
        if data[:_DIGEST_BYTES] == xxhash.xxh3_128_digest(data[_DIGEST_BYTES:]):
            return data[_DIGEST_BYTES:]
    return None


@contextlib.contextmanager
def announcing(say: Callable[[str], None]) -> Iterator[None]:
    """Say so, once, if a kernel has to be compiled meanwhile."""
    _listeners.append(lambda: say("compiling the kernels for this CPU"))
    try:
        yield
    finally:
        _listeners.clear()
