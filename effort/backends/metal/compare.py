"""Comparisons with the reference. A difference is a BackendError."""

from collections.abc import Mapping, Sequence

import mlx.core as mx
import numpy as np

from effort.errors import BackendError

TOLERANCE = 1e-4  # of a result's norm, for our own kernels
# MLX's matmuls may run in TF32, which cuts each factor to ten bits of mantissa.
MATMUL_TOLERANCE = 4 * 2.0**-10


def spread(rng: np.random.Generator, size: int, count: int) -> np.ndarray:
    """The first index, the last, and some between."""
    return np.unique([0, size - 1, *rng.integers(0, size, count - 2)])


def expect_same(actual: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]) -> None:
    for name, want in expected.items():
        got = actual[name]
        if (got.shape, got.itemsize) != (want.shape, want.itemsize):
            raise BackendError(f"{name} is {got.dtype}{list(got.shape)}, not {list(want.shape)}")
        got, want = (array.view(f"u{array.itemsize}") for array in (got, want))
        if not np.array_equal(got, want):
            at = tuple(np.argwhere(got != want)[0].tolist())
            raise BackendError(f"{name}{list(at)} is {got[at]:#x}, and should be {want[at]:#x}")


def expect(actual: Sequence[mx.array], **expected: np.ndarray) -> None:
    """Compare a launch's outputs, in order, bit for bit."""
    mx.eval(actual)
    expect_same(dict(zip(expected, map(np.asarray, actual), strict=True)), expected)


def expect_close(actual: mx.array, expected: np.ndarray, tolerance: float = TOLERANCE) -> None:
    mx.eval(actual)
    errors = np.linalg.norm(np.asarray(actual) - expected, axis=-1)
    if not (errors <= tolerance * np.linalg.norm(expected, axis=-1)).all():
        raise BackendError(f"a product is off by {errors.max():.3g}")
