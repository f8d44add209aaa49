"""`effort doctor`: what runs on this machine and how fast, as text for a bug report."""

from __future__ import annotations

import argparse
import os
import platform
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from typing import TYPE_CHECKING

from effort.backends import PIPELINES, choose_encoder, choose_multiplier
from effort.io.terminal import one_line, warn
from effort.version import __version__

if TYPE_CHECKING:
    import numpy as np

PACKAGES = ("mlx", "mlx-lm", "numpy", "numba", "transformers")
SIDE = 4096  # of the square bf16 matrix that is timed
PRODUCTS = 16  # evaluated together, as a model's are

Check = tuple[str, Callable[[], str | None]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if a kernel or a back end fails."


def run(args: argparse.Namespace) -> int:
    import mlx.core as mx

    from effort.backends.metal import kernel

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
    title = f"Back ends on {SIDE} x {SIDE} bf16: GB/s of weights converted, and of Q8 rows read"
    return 0 if _report(title, _backend_checks(metal)) and passed else 1


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "missing"


def _report(title: str, checks: Iterator[Check]) -> bool:
    """A check's name comes out before it runs, so that a crash leaves its cause on the screen."""
    from effort.backends.metal.guard import describe

    print(f"\n{title}")
    passed = True
    for name, check in checks:
        print(f"  {name:<26}", end="", flush=True)
        try:
            print(check() or "pass")
        except Exception as error:
            print(f"FAIL: {one_line(describe(error))}")
            passed = False
    return passed


def _kernel_checks() -> Iterator[Check]:
    from effort.backends.metal.selftest import Stages, sample

    yield from Stages(sample()).checks().items()


def _backend_checks(metal: bool) -> Iterator[Check]:
    import numpy as np

    from effort.io.arrays import cut_to_bf16

    weights = np.random.default_rng(0).standard_normal((SIDE, SIDE), np.float32) / 50
    weights = cut_to_bf16(weights)
    for pipeline in PIPELINES if metal else ():
        yield f"convert, metal ({pipeline})", partial(_convert_speed, weights, "metal", pipeline)
    yield "convert, cpu", partial(_convert_speed, weights, "cpu")
    yield "convert, reference", partial(_convert_speed, weights[:, :128].copy(), "reference")
    for backend in ("metal", "cpu") if metal else ("cpu",):
        yield f"multiply, {backend}", partial(_multiply_speed, weights, backend)


def _rate(job: Callable[[], object], size: int) -> str:
    """The best of three runs. The caller has already run the job once, to check it."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return f"{size / min(times) / 1e9:.3g} GB/s"


def _convert_speed(weights: np.ndarray, backend: str, pipeline: str = "fused") -> str:
    import numpy as np

    from effort.backends.metal.guard import check_columns
    from effort.formats import FP16, Q8

    encoder = choose_encoder(backend, pipeline, warn)
    rates = []
    for fmt in (FP16(), Q8()):
        job = partial(encoder.encode, weights, fmt)
        check_columns(weights, fmt, job(), np.array([0, weights.shape[1] - 1]))
        rates.append(f"{fmt.name} {_rate(job, weights.nbytes)}")
    return ", ".join(rates)


def _multiply_speed(weights: np.ndarray, backend: str) -> str:
    import mlx.core as mx
    import numpy as np

    from effort.errors import BackendError
    from effort.formats import Q8, Matrix
    from effort.io.arrays import to_float32

    matrix = Matrix.whole(choose_encoder(backend, "fused", warn).encode(weights, Q8()))
    product = choose_multiplier(backend, warn).place([matrix])
    x = np.random.default_rng(1).standard_normal((1, weights.shape[1]), np.float32)
    vector, dense = mx.array(x), x @ to_float32(weights).T
    error = np.linalg.norm(np.asarray(product(vector, None, 1.0)[0]) - dense) / np.linalg.norm(
        dense
    )
    if not error < 0.1:  # Q8 itself costs a few percent
        raise BackendError(f"a product is off by {error:.0%}")
    return _rate(
        lambda: mx.eval([product(vector, None, 1.0) for _ in range(PRODUCTS)]),
        PRODUCTS * weights.size,
    )
