"""The CPU kernels on processors other than this one."""

import itertools
import platform
import re

import numpy as np
import pytest
from llvmlite import binding

import effort
from effort import reference
from effort.backends.cpu import native
from effort.backends.cpu.decoder import decode
from effort.backends.cpu.emit import Target
from effort.backends.cpu.encoder import CpuEncoder
from effort.backends.cpu.ordered import bucketize, multiply
from effort.backends.cpu.planes import dots, prompt, reply
from effort.formats import Q8, Matrix, Planes
from tests import cases

OLDER = {
    "x86-64": "",
    "haswell": "+avx2,+fma,+f16c",
    "skylake-avx512": "+avx2,+fma,+f16c,+avx512f,+avx512bw",
}
M1 = Target("arm64-apple-macos", "apple-m1", "+dotprod")
x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs code for x86")


def pretend(monkeypatch, cpu):
    here = native.target()
    if not all(here.has(feature[1:]) for feature in OLDER[cpu].split(",") if feature):
        pytest.skip(f"this CPU cannot run code for {cpu}")
    monkeypatch.setattr(native, "target", lambda: Target(here.triple, cpu, OLDER[cpu]))


def assert_right(fmt, tolerance):
    for kind in cases.KINDS:
        weights = cases.weights(kind, (328, 150), "fp32")
        tensors = reference.encode(weights, fmt)
        cases.assert_same_bytes(CpuEncoder().encode(weights, fmt), tensors)
        matrix, x = Matrix.whole(tensors), np.random.default_rng(0).normal(size=(7, 150))
        dense = reference.decode(matrix).astype(np.float64)
        assert np.linalg.norm(decode(matrix) - dense) <= 1e-6 * np.linalg.norm(dense)
        for share, want in ((0.5, reference.bucket_mul(matrix, x[6], 0.5)), (1.0, dense @ x[6])):
            got = effort.bucket_mul(matrix, x, share, backend="cpu")[6]
            assert np.linalg.norm(got - want) <= tolerance * np.linalg.norm(want)


@x86_only
@pytest.mark.parametrize("cpu", OLDER)
def test_planes_on_an_older_x86(monkeypatch, cpu):
    pretend(monkeypatch, cpu)
    assert_right(Planes(), 8e-3)


@x86_only
@pytest.mark.parametrize("cpu", OLDER)
def test_the_largest_sums_fit_sixteen_bits(monkeypatch, cpu):
    pretend(monkeypatch, cpu)
    matrix = Matrix.whole(reference.encode(np.ones((64, 128), np.float32), Planes()))
    for byte, sign in itertools.product((0, 255), (1, -1)):
        matrix.tensors["planes"][:] = byte
        x = np.full(128, sign, np.float32)
        got, want = effort.bucket_mul(matrix, x, 1.0, backend="cpu"), reference.decode(matrix) @ x
        assert np.linalg.norm(got - want) <= 1e-4 * np.linalg.norm(want)


@x86_only
def test_q8_on_an_x86_without_f16c_or_avx2(monkeypatch):
    pretend(monkeypatch, "x86-64")
    assert_right(Q8(), 2e-3)
    for bad in (np.nan, 65520.0):
        with pytest.raises(effort.EffortError):
            CpuEncoder().to_half(np.array([bad], np.float32))


@x86_only
def test_the_lanes_that_neon_uses_with_its_dot_product_spelled_out(monkeypatch):
    def sdot(total, fields, coefficients):
        products = fields.view("i1").to("i4") * coefficients.to("i4")
        return sum((products.pick(range(k, 16, 4)) for k in range(4)), total)

    monkeypatch.setattr(dots, "best", lambda: dots.NEON._replace(add=sdot))
    narrow = Target(native.target().triple, "x86-64-v2", "+sse4.2")
    monkeypatch.setattr(native, "target", lambda: narrow)
    assert_right(Planes(), 8e-3)


def assembly_for_apple(kernel, kinds, **shape):
    """What LLVM makes of a kernel for an M1. It is compiled, not run."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return native.machine(M1).emit_assembly(kernel.module(M1, kinds.split(), shape))


def test_the_q8_encoder_is_vector_code_on_neon():
    kinds = "u2 int int int u2 int u1 u2 u2 int u2"
    assembly = assembly_for_apple(bucketize.strip, kinds, size=8)
    assert len(re.findall(r"\bumax\.4s\b", assembly)) >= 4 * 19  # the network, on 16 lanes
    assert len(re.findall(r"\bzip[12]\.8h\b", assembly)) >= 48  # the transpose
    assert re.search(r"\bfcvtn2?\b", assembly) and "hf2" not in assembly  # no scalar library call


def test_the_q8_product_is_vector_code_on_neon():
    assembly = assembly_for_apple(multiply.add_rows, "u1 u2 u2 int int u4 f4 int u4 int f4 f4")
    assert len(re.findall(r"\badd\.8h\b", assembly)) >= 64  # 4 rows, 8 subsets, 16 lanes


def test_the_planes_products_are_vector_code_on_neon():
    assembly = assembly_for_apple(reply.add_rows, "i8 u1 f4 int i4 int int f4")
    assert len(re.findall(r"\bsdot\.4s\b", assembly)) >= 16
    assembly = assembly_for_apple(prompt.multiply, "i8 u1 f4 f4 f4 int f4 f4 f4 int")
    assert len(re.findall(r"\bfmla\.4s\b", assembly)) >= 48
