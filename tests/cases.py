"""Matrices that every encoder must turn into the same bytes, and the assertion that they did."""

import ml_dtypes
import numpy as np

from effort.formats import FP16, Q8, Planes
from effort.reference.fitted import at_depths

DTYPES = {"bf16": ml_dtypes.bfloat16, "fp16": np.float16, "fp32": np.float32}
FORMATS = {"fp16": FP16(), "q8-row": Q8(), "q8-slice": Q8("slice"), "planes": Planes()}


def _any_finite_half(rng, shape):
    bits = rng.integers(0, 0x7BF0, shape) | rng.integers(0, 2, shape) << 15
    return bits.astype(np.uint16).view(np.float16)


KINDS = {
    "random": lambda rng, shape: rng.normal(0, 0.02, shape),
    "tied": lambda rng, shape: rng.integers(-2, 3, shape) / 8,
    "zero": lambda rng, shape: np.zeros(shape),
    "negative-zero": lambda rng, shape: rng.choice([0.0, -0.0, -0.0, 1e-9, -1e-40, 0.5], shape),
    "subnormal": lambda rng, shape: rng.integers(-600, 600, shape) * 2.0**-26,
    "constant": lambda rng, shape: np.full(shape, -0.37),
    "narrow": lambda rng, shape: 1 + rng.integers(-12, 12, shape) / 1024,
    "huge": lambda rng, shape: rng.uniform(-65280, 65280, shape),
    "heavy-tailed": lambda rng, shape: (rng.standard_cauchy(shape) / 100).clip(-6e4, 6e4),
    "every-exponent": _any_finite_half,
}


def weights(kind, shape, dtype="fp16", seed=0):
    values = KINDS[kind](np.random.default_rng(seed), shape)
    return values.astype(np.float32).astype(DTYPES[dtype])


def fitted(shape, kind="random", seed=0, depths=range(9)):
    """A Fitted matrix whose columns' depths are drawn from `depths`."""
    drawn = np.random.default_rng(seed).choice(list(depths), shape[1])
    return at_depths(weights(kind, shape, seed=seed), drawn)


def golden_weights():
    """The 1024 x 4096 matrix whose bytes the original engine's kernels fix."""
    r, c = np.indices((1024, 4096), np.uint32)
    h = r * 2654435761 + c * 40503
    h = (h ^ h >> 15) * 2246822519
    bits = 0x1800 + (h >> 20) % 384 * 16 + (5 * r + c) % 16 | (h >> 7 & 1) << 15
    return bits.astype(np.uint16).view(np.float16)


GOLDEN_SHA256 = {
    "buckets": "7429c85573ed93bfa92bf7dc16f61cc3cb44ef677aef6a5b1d099f638f71fb99",
    "bucket.stats": "fd42a1a0c0131dea31f76f2302ebec6ef60b21b9e22c83595591e10667140325",
    "probes": "13c01de2063dc7d1092ebcd49771c406aa9ab120cb06f758ed931a8ed5fa50a6",
}


def assert_same_bytes(actual, expected):
    """Compare two dicts of arrays bit for bit, and name the first coordinate that differs."""
    assert sorted(actual) == sorted(expected)
    for name, want in expected.items():
        got = actual[name]
        assert (got.dtype, got.shape) == (want.dtype, want.shape), name
        got, want = (a.view(f"u{a.itemsize}") for a in (got, want))
        wrong = np.argwhere(got != want)
        if len(wrong):
            at = tuple(wrong[0].tolist())
            raise AssertionError(
                f"{name}{list(at)} is {got[at]:#x}, not {want[at]:#x}; {len(wrong)} differ"
            )
