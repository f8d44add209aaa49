"""Builds a launch's source as C++, plain or under a sanitizer, and runs it in host.cpp."""

import hashlib
import importlib.util
import math
import os
import re
import subprocess
from functools import cache
from pathlib import Path

import mlx.core as mx
import numpy as np

from tests.metal.rig.launch import KernelFault

HERE = Path(__file__).parent
GCC = ["g++", "-std=c++17", "-fPIC", "-fno-exceptions", f"-I{HERE}"]
SANITIZERS = {
    "plain": [],
    "address": ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"],
    "thread": ["-fsanitize=thread"],
}
# Only clang can trap unsigned arithmetic that wraps, and a conversion that loses bits.
WRAP_CHECKS = "signed-integer-overflow,unsigned-integer-overflow,implicit-conversion"
OPTIONS = {
    "ASAN_OPTIONS": "detect_leaks=0:symbolize=0:detect_stack_use_after_return=0",
    "TSAN_OPTIONS": "halt_on_error=1:symbolize=0:history_size=0:atexit_sleep_ms=0",
}
LARGE = 1 << 16  # bytes

ATTRIBUTES = {
    "thread_index_in_threadgroup": "at->index",
    "thread_index_in_simdgroup": "at->index % 32",
    "simdgroup_index_in_threadgroup": "at->index / 32",
    "threadgroup_position_in_grid": "{at->group[0], at->group[1], at->group[2]}",
    "thread_position_in_grid": (
        "{at->group[0] * at->group_size + at->index, at->group[1], at->group[2]}"
    ),
}


@cache
def clang():
    return [str(Path(importlib.util.find_spec("ziglang").origin).with_name("zig")), "clang"]


def execute(command, what, stdin=b""):
    done = subprocess.run(command, input=stdin, capture_output=True, env=os.environ | OPTIONS)
    if done.returncode:
        report = done.stderr.decode(errors="replace")[:3000]
        raise KernelFault(f"{what} (status {done.returncode})\n{report}")
    return done.stdout


def as_cpp(launch):
    """Threadgroup arrays become statics. ASan guards those only in an anonymous namespace."""
    header, constants, parameters, body = launch.parts()
    body = re.sub(
        r"^threadgroup (\w+) (\w+)(\[.*\]);",
        r"static \1 \2\3; rig_share(\2, sizeof \2);",
        body,
        flags=re.MULTILINE,
    )
    if re.search(r"\bthreadgroup\b[^*&;]*;", body):
        raise KernelFault(f"{launch.name}: declare threadgroup memory as one array a line")
    # Dropping the address space lets tiny inputs share the build of large ones.
    declarations = [re.sub(r"\b(device|constant) ", "", text) for text, _ in parameters]
    values = [
        ATTRIBUTES.get(attribute) or f"({text.rsplit(' ', 1)[0]})buffers[{index}]"
        for index, (text, (_, attribute)) in enumerate(zip(declarations, parameters, strict=True))
    ]
    return (
        f'#include "metal.h"\nnamespace {{\n{header}\nvoid body({", ".join(declarations)}) {{\n'
        f'{constants}\n#line 1 "{launch.name}.metal"\n{body}\n}}\n}}\n'
        f"void rig_kernel(void** buffers, const RigThread* at) {{ body({', '.join(values)}); }}\n"
    )


class Runner:
    def __init__(self, folder):
        self.folder = folder

    def _built(self, recipe, build):
        """Several processes share the folder, so a file appears under its name only when whole."""
        path = self.folder / hashlib.sha256(repr(recipe).encode()).hexdigest()[:24]
        if not path.exists():
            draft = path.with_suffix(f".{os.getpid()}")
            build(draft)
            draft.replace(path)
        return path

    def _host(self, mode):
        # Hardened builds of libc and of the compiler object to jumps between stacks.
        flags = ["-O2", "-U_FORTIFY_SOURCE", "-fcf-protection=none", "-fno-stack-protector"]
        command = [*GCC, *flags, "-c", HERE / "host.cpp", "-o"]
        code = self._built("host", lambda path: execute([*command, path], "no host"))
        link = ["g++", *SANITIZERS[mode], "-rdynamic", code, "-ldl", "-o"]
        return self._built(mode, lambda path: execute([*link, path], "no host"))

    def _library(self, launch, mode):
        source, what = as_cpp(launch).encode(), f"{launch.name} does not compile"

        def build(path):
            if mode == "wrap":
                target = f"--target={os.uname().machine}-linux-gnu"
                checks = [f"-fsanitize={WRAP_CHECKS}", f"-fsanitize-trap={WRAP_CHECKS}"]
                command = [*clang(), target, *GCC[1:], "-O1", "-Wno-pass-failed", *checks]
                execute([*command, "-xc++", "-c", "-", "-o", f"{path}.o"], what, source)
                execute(["g++", "-shared", f"{path}.o", "-o", path], what)
            else:
                flags = SANITIZERS[mode] or ["-O2", "-march=native", "-ffp-contract=fast"]
                execute([*GCC, *flags, "-shared", "-xc++", "-", "-o", path], what, source)

        return self._built((source, mode), build)

    def _start(self, launch, mode, settings, buffers, inputs):
        host = self._host("plain" if mode == "wrap" else mode)
        numbers = [*launch.groups, launch.threadgroup[0], *settings]
        command = [host, self._library(launch, mode), *map(str, numbers), *buffers]
        stdin = b"".join(np.asarray(array).tobytes() for array in inputs)
        return execute(command, f"{launch.name} fails its {mode} run", stdin)

    def run(self, launch, mode="plain", order=2, poison=0xA5):
        """The outputs, as MLX arrays."""
        sizes = [math.prod(shape) * dtype.size for shape, dtype in launch.outputs]
        buffers = [*(f"i{a.nbytes}" for a in launch.inputs), *(f"o{size}" for size in sizes)]
        written = self._start(launch, mode, (order, poison, 0), buffers, launch.inputs)
        pieces = np.split(np.frombuffer(written, np.uint8), np.cumsum(sizes)[:-1])
        return [
            mx.array(piece).view(dtype).reshape(shape)
            for piece, (shape, dtype) in zip(pieces, launch.outputs, strict=True)
        ]

    def sanitize(self, launch):
        """Run under each sanitizer, in each order and with each poison, for the same bytes."""
        runs = [("address", 0, 0x00), ("thread", 1, 0xFF), ("plain", 3, 0x5A)]
        results = [[np.asarray(a).tobytes() for a in self.run(launch, *run)] for run in runs]
        if any(result != results[0] for result in results):
            raise KernelFault(
                f"{launch.name}: an output is left unwritten, or depends on memory that was never "
                "written or on the order of threads"
            )

    def run_last_group(self, launch):
        """Trap any integer that wraps. Large buffers are zeros, and end at a guard page."""
        small = [array for array in launch.inputs if array.nbytes < LARGE]
        buffers = [f"{'i' if a.nbytes < LARGE else 'z'}{a.nbytes}" for a in launch.inputs]
        buffers += [f"z{math.prod(shape) * dtype.size}" for shape, dtype in launch.outputs]
        self._start(launch, "wrap", (0, 0, 1), buffers, small)
