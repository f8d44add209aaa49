"""On ARM, real or emulated. See `scripts/test_on_arm.sh`."""

import platform

import numpy as np
import pytest

from effort.backends.cpu import dots, flow
from effort.backends.cpu.native import Kernel


@Kernel
def _uses_the_dot_product(_, unused):
    return flow.count(int(dots.best() is dots.NEON))


@pytest.mark.skipif(platform.machine() not in ("aarch64", "arm64"), reason="it runs code for ARM")
def test_the_dot_product_is_found():
    assert _uses_the_dot_product(np.zeros(1)).run() == 1
