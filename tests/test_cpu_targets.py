"""The CPU kernels on processors other than this one."""

import os
import platform
import re

import numba
import numpy as np
import pytest

from effort.backends.cpu import bucketize, multiply, simd
from tests.converting.helpers import python

WITHOUT_EXTENSIONS = """
import numpy as np
import effort
from effort import reference
from effort.backends.cpu.encoder import CpuEncoder
from effort.formats import Q8
from effort.formats import Matrix
from tests import cases

for kind in cases.KINDS:
    weights = cases.weights(kind, (200, 40), "fp32")
    cases.assert_same_bytes(CpuEncoder().encode(weights, Q8()), reference.encode(weights, Q8()))
    matrix, x = Matrix.whole(reference.encode(weights, Q8())), np.linspace(-1, 2, 40)
    want = reference.bucket_mul(matrix, x, 0.5)
    assert np.linalg.norm(effort.bucket_mul(matrix, x, 0.5) - want) <= 2e-3 * np.linalg.norm(want)
for bad in (np.nan, 65520.0):
    try:
        CpuEncoder().to_half(np.array([bad], np.float32))
    except effort.EffortError:
        print("refused")
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="every ARM CPU converts halves")
def test_an_x86_without_f16c_or_avx2_gives_the_same_results(tmp_path, pytestconfig):
    generic = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    result = python("-c", WITHOUT_EXTENSIONS, env=generic, cwd=pytestconfig.rootpath)
    assert result.stdout.split() == ["refused"] * 2, result.stderr


def assembly_for_apple(kernel, *arguments):
    """What LLVM makes of a kernel for an M1. It is compiled, not run."""
    # A cached kernel has no IR to show, and reference counts would be lowered for this CPU.
    fresh = numba.njit(kernel.py_func, _nrt=False)
    fresh.compile(tuple(map(numba.typeof, arguments)))
    target = "-target", "arm64-apple-macos", "-mcpu=apple-m1", "-O2"
    clang = "-m", "ziglang", "clang", *target, "-S", "-x", "ir", "-", "-o", "-"
    return python(*clang, input=fresh.inspect_llvm(fresh.signatures[0]), check=True).stdout


def test_the_q8_encoder_is_vector_code_on_neon(monkeypatch):
    monkeypatch.setattr(simd, "has_feature", lambda name: name == "arm64")
    halves, scratch = np.empty((1, 1), np.uint16), np.empty(1, np.uint16)
    arguments = halves, 0, 0, scratch, np.empty((1, 1), np.uint8), halves, halves
    assembly = assembly_for_apple(bucketize.q8_strip, *arguments)
    assert len(re.findall(r"\bumax\.4s\b", assembly)) >= 4 * 19  # the network, on 16 lanes
    assert len(re.findall(r"\bzip[12]\.8h\b", assembly)) >= 48  # the transpose
    assert re.search(r"\bfcvtn2?\b", assembly) and "hf2" not in assembly  # no scalar library call


def test_the_q8_product_is_vector_code_on_neon(monkeypatch):
    monkeypatch.setattr(simd, "has_feature", lambda name: name == "arm64")
    add_group = multiply._add_group

    @numba.njit
    def call(buckets, n, starts, lows, steps, unit, sums):
        add_group(buckets, n, starts, lows, steps, unit, sums)

    buckets, starts, whole, sums = (np.empty(1, code) for code in ("u1", "i8", "i2", "f4"))
    assembly = assembly_for_apple(call, buckets, 0, starts, whole, whole, np.float32(1), sums)
    assert len(re.findall(r"\badd\.8h\b", assembly)) >= 64  # 4 rows, 8 subsets, 16 lanes
