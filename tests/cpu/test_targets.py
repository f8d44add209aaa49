"""The CPU kernels on processors other than this one."""

import itertools
import platform
import re

import numpy as np
import pytest
from llvmlite import binding

import effort
from effort import reference
from effort.backends.cpu import dots, native, simd
from effort.backends.cpu.decoder import decode
from effort.backends.cpu.emit import Target
from effort.backends.cpu.encoder import CpuEncoder
from effort.backends.cpu.fitted import matmul as fitted
from effort.backends.cpu.multiplier import CpuMultiplier
from effort.backends.cpu.ordered import bucketize
from effort.backends.cpu.ordered import matvec as ordered
from effort.backends.cpu.planes import matmul, matvec
from effort.formats import Q8, Fitted, Matrix, Planes
from tests import cases
from tests.conformance import test_multipliers as conformance

OLDER = {
    "x86-64": "",
    "haswell": "+avx2,+fma,+f16c",
    "skylake-avx512": "+avx2,+fma,+f16c,+avx512f,+avx512bw",
}
ICE_LAKE = Target(
    "x86_64-unknown-linux-gnu", "icelake-server", OLDER["skylake-avx512"] + ",+avx512vnni"
)
M1 = Target("arm64-apple-macos", "apple-m1", "+dotprod")
x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs code for x86")


def runs_here(cpu):
    return all(native.target().has(feature[1:]) for feature in OLDER[cpu].split(",") if feature)


each_older = pytest.mark.parametrize("cpu", [cpu for cpu in OLDER if runs_here(cpu)])


def pretend(monkeypatch, cpu):
    here = native.target()
    monkeypatch.setattr(native, "target", lambda: Target(here.triple, cpu, OLDER[cpu]))


def assert_products_conform():
    for fmt, count in itertools.product((Planes(), Fitted()), (1, 5, 19)):
        matrix = conformance.matrix(fmt, (328, 150))
        conformance.assert_conforms(CpuMultiplier(2), [matrix], conformance.vectors(count, 150))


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
@each_older
def test_an_older_x86(monkeypatch, cpu):
    pretend(monkeypatch, cpu)
    assert_right(Planes(), 8e-3)
    assert_products_conform()


@x86_only
@each_older
def test_the_largest_sums_fit_sixteen_bits(monkeypatch, cpu):
    pretend(monkeypatch, cpu)
    matrix = Matrix.whole(reference.encode(np.ones((64, 128), np.float32), Planes()))
    for byte, sign in itertools.product((0, 255), (1, -1)):
        matrix.tensors["planes"][:] = byte
        x = np.full(128, sign, np.float32)
        for share in (0.999, 1.0):
            got = effort.bucket_mul(matrix, x, share, backend="cpu")
            want = reference.bucket_mul(matrix, x, share)
            assert np.linalg.norm(got - want) <= 1e-4 * np.linalg.norm(want)
    for depth in range(1, 9):
        matrix = cases.fitted((64, 128), "constant", depths=[depth])
        matrix.tensors["planes"][:] = 255
        conformance.assert_conforms(CpuMultiplier(1), [matrix], np.ones((5, 128), np.float32))
        conformance.assert_conforms(CpuMultiplier(1), [matrix], -np.ones((1, 128), np.float32))


@x86_only
def test_q8_on_an_x86_without_f16c_or_avx2(monkeypatch):
    pretend(monkeypatch, "x86-64")
    assert_right(Q8(), 2e-3)
    for bad in (np.nan, 65520.0):
        with pytest.raises(effort.EffortError):
            CpuEncoder().to_half(np.array([bad], np.float32))


def four_ways(total, fields, coefficients):
    products = fields.to("i4") * coefficients.to("i4")
    return sum((products.pick(range(k, products.lanes, 4)) for k in range(4)), total)


@x86_only
@pytest.mark.slow
@pytest.mark.parametrize(("how", "width"), [(dots.NEON, 16), (dots.VNNI, 64)], ids=["neon", "vnni"])
def test_the_lanes_of_another_cpu_with_its_dot_product_spelled_out(monkeypatch, how, width):
    monkeypatch.setattr(dots, "best", lambda: how._replace(add=four_ways))
    monkeypatch.setattr(simd, "register_bytes", lambda: width)
    monkeypatch.setattr(simd, "register_count", lambda: 32)
    # Compiled code is kept by its target, so each of these needs one of its own.
    plain = Target(native.target().triple, "x86-64-v2", "+sse4.2" + ",+popcnt" * (width > 16))
    monkeypatch.setattr(native, "target", lambda: plain)
    assert_products_conform()


def assembly_for(cpu, kernel, monkeypatch, job):
    """What LLVM makes of a kernel for another CPU, with the arguments that `job` gives it."""
    calls, bind = {}, native.Kernel.__call__

    def record(each, *values, **shape):
        calls[each] = native.Arguments(values).kinds, shape
        return bind(each, *values, **shape)

    with monkeypatch.context() as patch:
        patch.setattr(native.Kernel, "__call__", record)
        job()
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return native.machine(cpu).emit_assembly(kernel.module(cpu, *calls[kernel]))


def multiplying(fmt, share):
    matrix, x = conformance.matrix(fmt, (328, 150)), np.ones(150)
    return lambda: effort.bucket_mul(matrix, x, share, backend="cpu")


def test_the_q8_encoder_is_vector_code_on_neon(monkeypatch):
    weights = cases.weights("random", (128, 16), "bf16")
    assembly = assembly_for(
        M1, bucketize.strip, monkeypatch, lambda: CpuEncoder().encode(weights, Q8())
    )
    assert len(re.findall(r"\bumax\.4s\b", assembly)) >= 4 * 19  # the network, on 16 lanes
    assert len(re.findall(r"\bzip[12]\.8h\b", assembly)) >= 48  # the transpose
    assert re.search(r"\bfcvtn2?\b", assembly) and "hf2" not in assembly  # no scalar library call


def test_the_q8_matvec_is_vector_code_on_neon(monkeypatch):
    assembly = assembly_for(M1, ordered.add_rows, monkeypatch, multiplying(Q8(), 0.5))
    assert len(re.findall(r"\badd\.8h\b", assembly)) >= 64  # 4 rows, 8 subsets, 16 lanes


@pytest.mark.parametrize(
    ("cpu", "of_bytes", "of_shorts"),
    [(M1, r"\bsdot\.4s\b", r"\bsmlal2?\.4s\b"), (ICE_LAKE, r"vpdpbusd.*zmm", r"vpdpwssd.*zmm")],
    ids=["neon", "vnni"],
)
def test_the_rotated_matmuls_use_the_cpus_dot_products(monkeypatch, cpu, of_bytes, of_shorts):
    for kernel, job, wanted in (
        (matvec.add_rows, multiplying(Planes(), 0.5), [of_bytes]),
        (matmul.decode_step, multiplying(Planes(), 1.0), [of_shorts]),
        (fitted.multiply, multiplying(Fitted(), 1.0), [of_bytes, of_shorts]),
    ):
        assembly = assembly_for(cpu, kernel, monkeypatch, job)
        assert all(len(re.findall(pattern, assembly)) >= 16 for pattern in wanted)
