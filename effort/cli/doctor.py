"""`effort doctor`: what runs on this machine and how fast, as text for a bug report."""

from __future__ import annotations

import argparse
import os
import platform
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from typing import TYPE_CHECKING

from effort.backends import PIPELINES
from effort.errors import one_line
from effort.version import __version__

if TYPE_CHECKING:
    from effort.quality.speed import Bench

PACKAGES = ("mlx", "mlx-lm", "numpy", "llvmlite", "transformers")
SIDE = 4096  # of the square bf16 matrix that is timed
PRODUCTS = 16  # copies of it, so that together they are too large for any cache
EFFORTS = (1.0, 0.5, 0.25)
PEER_BITS = (8, 4)

Check = tuple[str, Callable[[], str | None]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if a kernel or a back end fails."


def run(args: argparse.Namespace) -> int:
    import mlx.core as mx

    from effort.backends.metal import kernel
    from effort.quality.speed import Bench

    system = f"macOS {platform.mac_ver()[0]}" if platform.mac_ver()[0] else platform.platform()
    print(f"effort {__version__}, Python {platform.python_version()}, {system}")
    print(", ".join(f"{package} {_version(package)}" for package in PACKAGES))
    print(f"processor: {platform.machine()}, {os.cpu_count()} cores")
    metal = kernel.has_device()
    device = ", ".join(f"{key} {value}" for key, value in mx.device_info().items())
    print(f"Metal device: {device if metal else 'none'}")

    passed = True
    if metal:
        passed = _report("Metal kernels, each against the reference", _kernel_checks())
    bench = Bench(SIDE, PRODUCTS)
    title = f"Back ends on {SIDE} x {SIDE} bf16: GB/s of weights converted, and of Q8 rows read"
    passed &= _report(title, _backend_checks(bench, metal))
    title = f"One vector times {SIDE} x {SIDE}, by effort: microseconds per product"
    passed &= _report(title, _product_checks(bench, metal))
    return 0 if passed else 1


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "missing"


def _report(title: str, checks: Iterator[Check]) -> bool:
    """A check's name comes out before it runs, so that a crash leaves its cause on the screen."""
    print(f"\n{title}")
    passed = True
    for name, check in checks:
        print(f"  {name:<26}", end="", flush=True)
        try:
            print(check() or "pass")
        except Exception as error:
            # Whole: a compiler's report is all that there is to mend a kernel from.
            lines = str(error.__cause__ or error).splitlines() or [type(error).__name__]
            print("FAIL: " + "\n      ".join(map(one_line, lines)))
            passed = False
    return passed


def _kernel_checks() -> Iterator[Check]:
    from effort.backends.metal import selftest
    from effort.backends.metal.checks import kernel_checks
    from effort.backends.metal.stock import StockMultiplier
    from effort.formats import FP16, Q8, Fitted, Planes

    yield from kernel_checks(selftest.sample()).items()
    for fmt in (FP16(), Q8(), Planes(), Fitted()):
        yield f"whole products, {fmt.name}", partial(selftest.check_kernels, fmt)
    for fmt in (Planes(), Fitted()):
        yield f"{fmt.name} by MLX alone", partial(selftest.check_stand_in, StockMultiplier(), fmt)


def _backend_checks(bench: Bench, metal: bool) -> Iterator[Check]:
    for pipeline in PIPELINES if metal else ():
        yield f"convert, metal ({pipeline})", partial(bench.converting, "metal", pipeline)
    for backend in ("cpu", "reference"):
        yield f"convert, {backend}", partial(bench.converting, backend)
    for backend in ("metal", "cpu") if metal else ("cpu",):
        yield f"multiply, {backend}", partial(bench.reading_q8, backend)


def _product_checks(bench: Bench, metal: bool) -> Iterator[Check]:
    for backend in ("metal", "cpu") if metal else ("cpu",):
        for effort in EFFORTS:
            yield f"Planes {effort:g}, {backend}", partial(bench.planes, backend, effort)
    for bits in PEER_BITS if metal else ():
        yield f"quantized_matmul, {bits} bits", partial(bench.quantized, bits)
