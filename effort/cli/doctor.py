"""`effort doctor`: what runs on this machine and how fast, as text for a bug report."""

from __future__ import annotations

import argparse
import gc
import os
import platform
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from typing import TYPE_CHECKING, Any

from effort.backends import PIPELINES
from effort.cli import options
from effort.errors import one_line
from effort.version import __version__

if TYPE_CHECKING:
    from effort.quality.speed import Bench
    from effort.store import Store

PACKAGES = ("mlx", "mlx-lm", "numpy", "llvmlite", "transformers")
SIDE = 4096  # of the square bf16 matrix that is timed
COPIES = 16  # copies of it, so that together they are too large for any cache
EFFORTS = (1.0, 0.5, 0.25)
PEER_BITS = (8, 4)
MODEL_EFFORTS = (1.0, 0.5)

Check = tuple[str, Callable[[], str | None]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if a kernel, a back end or the model's route fails."
    parser.add_argument("--model", help="also say which route this bucket model takes, and time it")
    options.add_loading(parser)


def run(args: argparse.Namespace) -> int:
    import mlx.core as mx

    from effort import store
    from effort.backends.metal import kernel
    from effort.quality.speed import Bench

    opened = None if args.model is None else store.open_store(args.model, args.revision)
    system = f"macOS {platform.mac_ver()[0]}" if platform.mac_ver()[0] else platform.platform()
    print(f"effort {__version__}, Python {platform.python_version()}, {system}")
    print(", ".join(f"{package} {metadata.version(package)}" for package in PACKAGES))
    print(f"processor: {platform.machine()}, {os.cpu_count()} cores")
    metal = kernel.has_device()
    device = ", ".join(f"{key} {value}" for key, value in mx.device_info().items())
    print(f"Metal device: {device if metal else 'none'}")

    passed = True
    if metal:
        passed = _report("Metal kernels, each against the reference", _kernel_checks())
    bench = Bench(SIDE, COPIES)
    title = f"Back ends on {SIDE} x {SIDE} bf16: GB/s of weights converted, and of Q8 rows read"
    passed &= _report(title, _backend_checks(bench, metal))
    title = f"One vector times {SIDE} x {SIDE}, by effort: microseconds per matvec"
    passed &= _report(title, _matvec_checks(bench, metal))
    if opened:
        del bench
        title = f"{one_line(args.model)}: tokens a second"
        passed &= _report(title, _model_checks(opened, args, metal))
    return 0 if passed else 1


def _report(title: str, checks: Iterator[Check]) -> bool:
    """Run checks. Each one's name is printed first, so that a crash shows its cause."""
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
        yield f"whole matmuls, {fmt.name}", partial(selftest.check_kernels, fmt)
    for fmt in (Planes(), Fitted()):
        yield f"{fmt.name} by MLX alone", partial(selftest.check_stand_in, StockMultiplier(), fmt)


def _backend_checks(bench: Bench, metal: bool) -> Iterator[Check]:
    for pipeline in PIPELINES if metal else ():
        yield f"convert, metal ({pipeline})", partial(bench.converting, "metal", pipeline)
    for backend in ("cpu", "reference"):
        yield f"convert, {backend}", partial(bench.converting, backend)
    for backend in ("metal", "cpu") if metal else ("cpu",):
        yield f"multiply, {backend}", partial(bench.reading_q8, backend)


def _matvec_checks(bench: Bench, metal: bool) -> Iterator[Check]:
    for backend in ("metal", "cpu") if metal else ("cpu",):
        for effort in EFFORTS:
            yield f"Planes {effort:g}, {backend}", partial(bench.planes, backend, effort)
    for bits in PEER_BITS if metal else ():
        yield f"quantized_matmul, {bits} bits", partial(bench.quantized, bits)


def _model_checks(opened: Store, args: argparse.Namespace, metal: bool) -> Iterator[Check]:
    import mlx.core as mx

    from effort.quality import model_speed
    from effort.runtime.engine import Engine
    from effort.runtime.loading import load_buckets

    loaded: list[Any] = []
    ours: dict[float, model_speed.Rates] = {}

    def load() -> str:
        loaded.append(load_buckets(opened, args.ranks, args.backend))
        return one_line(loaded[0].description)

    def timed(effort: float) -> str:
        rates = ours[effort] = model_speed.of_ours(loaded[0], effort)
        return f"prompt {rates.prompt:.0f}, reply {rates.reply:.1f}"

    def peer() -> str:
        if not metal:
            return "not timed: its matmuls are made for Metal"
        loaded.clear()  # the two may not fit together
        gc.collect()
        mx.clear_cache()
        theirs = model_speed.of_peer(opened.config)
        ratios = (
            f"; at effort {effort:g} ours are {prompt / theirs.prompt:.2f}x and "
            f"{reply / theirs.reply:.2f}x"
            for effort, (prompt, reply) in ours.items()
        )
        return f"prompt {theirs.prompt:.0f}, reply {theirs.reply:.1f}{''.join(ratios)}"

    yield "loading", load
    if loaded:
        yield "route", lambda: Engine(loaded[0]).route.describe()
        yield "KL from mlx-lm's graph", lambda: f"{model_speed.check_route(loaded[0]):.2g}"
        for effort in MODEL_EFFORTS:
            yield f"reply effort {effort:g}", partial(timed, effort)
        yield f"mlx-lm, {model_speed.PEER_BITS} bits", peer
