"""Each kernel against the reference's stage, on the GPU or through the rig."""

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest

from effort import reference
from effort.backends.metal import kernel
from effort.backends.metal.checks import kernel_checks
from effort.backends.metal.encoder import MetalEncoder
from effort.backends.metal.selftest import sample
from tests import cases

pytestmark = pytest.mark.metal


def test_every_kernel_has_a_check():
    assert sorted(kernel_checks(sample((8, 1)))) == kernel.names()


@pytest.mark.parametrize("name", kernel.names())
def test_kernel_matches_its_stage(name):
    # Through the rig, test_checks.py runs the other two shapes under the sanitizers.
    for shape in [(48, 300), (8, 1), (1104, 37)][: 3 if mx.metal.is_available() else 1]:
        kernel_checks(sample(shape))[name]()


@pytest.mark.slow
def test_sorts_and_deals_the_longest_row():
    checks = kernel_checks(cases.weights("random", (65536, 2)))
    checks["sortAbs"]()
    checks["preBucketize"]()


def test_rounds_every_bf16_and_every_tie_between_halves():
    brains = np.arange(0x4780, dtype=np.uint16).view(ml_dtypes.bfloat16)
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[1:] + halves[:-1]) / 2
    floats = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [65519.996]])
    for values in (brains, floats.astype(np.float32)):
        values = np.concatenate([values, -values])
        actual = MetalEncoder().to_half(values)
        cases.assert_same_bytes({"halves": actual}, {"halves": reference.to_half(values)})
