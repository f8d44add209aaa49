"""Each kernel against the reference's stage, on the GPU or through the rig."""

import ml_dtypes
import numpy as np
import pytest

from effort import reference
from effort.backends.metal import kernel
from effort.backends.metal.encoder import MetalEncoder
from effort.backends.metal.selftest import Stages, sample
from tests import cases

pytestmark = pytest.mark.metal


def test_every_kernel_has_a_check():
    assert sorted(Stages(sample((8, 1))).checks()) == kernel.names()


@pytest.mark.parametrize("name", kernel.names())
@pytest.mark.parametrize("shape", [(8, 1), (48, 300), (1104, 37)], ids=str)
def test_kernel_matches_its_stage(name, shape):
    Stages(sample(shape)).checks()[name]()


def test_sorts_and_deals_the_longest_row():
    checks = Stages(cases.weights("random", (65536, 2))).checks()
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
