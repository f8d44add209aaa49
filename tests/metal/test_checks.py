"""The strict compile, the sanitizers and the largest matrix, for every file in `kernels/`.

A kernel that the workloads below never launch fails here, so a new one cannot go unchecked.
"""

import re

import mlx.core as mx
import numpy as np
import pytest

from effort.backends import PIPELINES
from effort.backends.metal import encoder, kernel, multiplier, stages
from effort.backends.metal.selftest import Products, Stages, sample
from effort.formats import FP16, MAX_INPUTS, MAX_OUTPUTS, MAX_WEIGHTS, Q8, selection
from effort.io.arrays import F32
from tests import cases
from tests.metal.rig import strict
from tests.metal.rig.launch import KernelFault

pytestmark = pytest.mark.metal
each_kernel = pytest.mark.parametrize("name", kernel.names())

EXPERTS = 64


def launches_of(rig, name):
    found = [launch for launch in rig.launches if launch.name == name]
    assert found, f"nothing launches {name}"
    return found


def check_strictly(rig, name):
    """Every template set that the back end uses, whatever the format and the pipeline."""
    launch_largest(rig)
    for launch in {each.generated: each for each in launches_of(rig, name)}.values():
        strict.check(launch)


def check_sanitized(rig, name):
    """Several passes and partial tiles in every direction, and then the smallest matrix."""
    Stages(sample((1104, 37))).checks()[name]()
    for launch in launches_of(rig, name):
        rig.runner.sanitize(launch)
    rig.launches.clear()
    Stages(sample((8, 1))).checks()[name]()
    for launch in launches_of(rig, name):
        rig.runner.run(launch, "address")


def check_largest(rig, name):
    launch_largest(rig)
    distinct = {(each.generated, each.grid): each for each in launches_of(rig, name)}
    for launch in distinct.values():
        rig.runner.run_last_group(launch)


def launch_largest(rig):
    """Record the launches for the tallest and the widest matrices allowed. MLX never fills them."""
    rig.running = False
    tallest = (MAX_OUTPUTS, MAX_WEIGHTS // MAX_OUTPUTS)
    widest = (MAX_WEIGHTS // MAX_INPUTS // 16 * 16, MAX_INPUTS)
    for outputs, inputs in (tallest, widest):
        words = mx.zeros((outputs, 2 * inputs), mx.uint16)
        weights = stages.Weights(words, (outputs, inputs), stages.SOURCE_TYPES.index(F32))
        for fmt in cases.FORMATS.values():
            for pipeline in PIPELINES:
                encoder.graph(weights, fmt, pipeline)
        for size, pairs in ((FP16.size, 0), (Q8.size, 8)):
            rows = (EXPERTS, size * inputs)
            buckets = mx.zeros((*rows, kernel.ceil_div(outputs, 32)), mx.uint32)
            means, ranges = mx.zeros(rows, mx.uint16), mx.zeros(rows, mx.uint32)
            outliers = mx.zeros((*rows, 8), mx.uint32)
            product = multiplier.MetalProduct(
                buckets, means, ranges, outliers, size, outputs, inputs, pairs
            )
            for vectors, effort in ((1, 0.5), (2, 1.0)):
                product(mx.zeros((vectors, inputs)), mx.array([EXPERTS - 1] * vectors), effort)
            # One more than a launch ever gets, so that the last group has little to do.
            x = mx.zeros((multiplier.MAX_VECTORS + 1, inputs))
            product.batch_mul(x, product.mark_rows(x, None, 1)[0], every_row=True)


@each_kernel
def test_compiles_as_strictly_as_metal(rig, name):
    check_strictly(rig, name)


@each_kernel
def test_runs_clean_under_the_sanitizers(rig, name):
    check_sanitized(rig, name)


@each_kernel
def test_no_index_wraps_at_the_largest_matrix(rig, name):
    check_largest(rig, name)


@pytest.mark.parametrize("fmt", [FP16(), Q8()], ids=lambda fmt: fmt.name)
def test_many_batches_in_one_group_run_clean(rig, monkeypatch, fmt):
    monkeypatch.setattr(multiplier, "GROUPS", 1)
    case = Products(fmt, (48, 300), vectors=1)
    product = multiplier.MetalMultiplier().place(case.matrices)
    case.check(*product(mx.array(case.x), mx.array(case.experts), 0.7), case.experts, 0.7)
    assert [launch.groups for launch in rig.launches] == [(1, 1, 1)] * 2
    for launch in rig.launches:
        rig.runner.sanitize(launch)


def test_damaged_tensors_and_wild_inputs_stay_in_bounds(rig):
    case = Products(Q8(), (1048, 40))
    for matrix in case.matrices:
        for name in ("outliers", "bucket.stats"):
            bits = matrix.tensors[name].view(np.uint16)
            bits[:] = np.random.default_rng(0).integers(0, 1 << 16, bits.shape)
        matrix.tensors["outliers"][::3, 1] = 1050  # past the last output, inside its tile
    case.x[1, :3] = np.nan, np.inf, 3e38
    product = multiplier.MetalMultiplier().place(case.matrices)
    y, _ = product(mx.array(case.x), mx.array([0, 1, 2**32 - 1], mx.uint32), 0.9)
    assert y.shape == (3, 1048)
    product(mx.tile(mx.array(case.x), (23, 1)), None, 0.9)
    assert {"bucketMul", "batchMul"} <= {launch.name for launch in rig.launches}
    for launch in rig.launches:
        rig.runner.run(launch, "address")


def test_weights_that_are_not_finite_stay_in_bounds(rig):
    """The host learns of them only after every launch has run."""
    words = np.random.default_rng(0).integers(0x7B00, 0x8100, (80, 9), np.uint16)
    for fmt in (Q8(), Q8("slice")):
        arrays = encoder.graph(encoder.upload(words.view(np.float16)), fmt, "fused")
        assert arrays["peaks"].max() >= encoder.INFINITY
    for launch in rig.launches:
        rig.runner.run(launch, "address")


def test_constants_agree_with_the_host():
    text = "".join(path.read_text() for path in kernel.FOLDER.glob("*.h"))
    defined = {name: int(value) for name, value in re.findall(r"#define EF_(\w+) (\d+)u?\b", text)}
    shared = {
        "BINS": selection.BINS,
        "BIN_SHIFT": selection.BIN_SHIFT,
        "FIRST_BIN": selection.FIRST_BIN,
        "TILE": multiplier.TILE,
        "BATCH": multiplier.BATCH,
        "BLOCK_VECTORS": multiplier.BLOCK_VECTORS,
        "BLOCK_OUTPUTS": multiplier.BLOCK_OUTPUTS,
        "THREADS": kernel.THREADS,
        "LAST_COLUMN": MAX_OUTPUTS // Q8.size - 1,
    }
    assert {name: defined[name] for name in shared} == shared


BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
START = "const uint lane = thread_index_in_simdgroup;"

# What to add to makeStats, and what the strict compile must then say.
REJECTED = {
    "double": ("double d = 1; (void)d;", "no double"),
    "double literal": ("(void)(1.5);", "type double"),
    "long long": ("long long v = 1; (void)v;", "no long long"),
    "goto": ("goto next; next:;", "no goto"),
    "lambda": ("auto f = [&](uint v) { return v; }; (void)f;", "no lambdas"),
    "bare pointer": ("uint v = 0u; uint* p = &v; (void)p;", "no address space"),
    "bare reference": ("uint v = 0u; uint& r = v; (void)r;", "no address space"),
    "wrong address space": ("threadgroup uint16_t* p = stats; (void)p;", "cannot initialize"),
    "device pointer to a tiny input": ("const device uint16_t* p = rows; (void)p;", "__constant"),
    "64-bit SIMD sum": ("(void)simd_sum(ulong(1));", "no 64-bit type"),
    "mixed min": ("(void)min(n, 1);", "ambiguous"),
    "as_type between sizes": ("(void)as_type<ushort>(n);", "between sizes"),
    "too much memory": ("\nthreadgroup uint big[8193];\nbig[0] = 0u;", "threadgroup memory"),
    "float": ("stats[0] = ushort(float(n) / 3.0f);", "floating point"),
    "not ASCII": ("const uint \u00e9 = 0u; (void)\u00e9;", "ASCII"),
}
REJECTED_HELPERS = {
    "clash with MLX": ("inline uint ceildiv(uint a) { return a; }", "MLX's headers"),
    "no prefix": ("inline uint saturate(uint a) { return a; }", "prefix"),
    "recursion": ("inline uint ef_f(uint a) { return a ? ef_f(a - 1u) : a; }", "recursion"),
    "bare parameter": ("inline uint ef_f(uint* a) { return *a; }", "no address space"),
}


@pytest.mark.parametrize(("code", "report"), REJECTED.values(), ids=REJECTED)
def test_the_strict_compile_rejects(rig, plant, code, report):
    plant("makeStats.metal", START, START + code)
    with pytest.raises(KernelFault, match=report):
        check_strictly(rig, "makeStats")


@pytest.mark.parametrize(("code", "report"), REJECTED_HELPERS.values(), ids=REJECTED_HELPERS)
def test_the_strict_compile_rejects_a_helper(rig, plant, code, report):
    plant("common.h", "struct EfPrefix", f"{code}\nstruct EfPrefix")
    with pytest.raises(KernelFault, match=report):
        check_strictly(rig, "makeStats")


def test_the_strict_compile_rejects_a_large_group(rig):
    rig.running = False
    kernel.launch("bucketize", [mx.zeros(8, mx.uint16)], (1, 8), [((8,), mx.uint16)], (1,), 512)
    with pytest.raises(KernelFault, match="256 threads"):
        strict.check(rig.launches[0])


# The kernel, its edit, and what the sanitizers must then say. Each runs on the kernel's own
# workload; the comparison with the reference is off, since it would catch most of them first.
CAUGHT = {
    "no barrier": ("prepareValsIdxs", BARRIER, "", "data race"),
    "no barrier before a tile is reused": ("rankBuckets", f"  {BARRIER}\n}}", "}", "data race"),
    "divergent barrier": ("prepareValsIdxs", BARRIER, f"if (lane != 3u) {BARRIER}", "diverge"),
    "device overrun": ("bucketize", "bucket >= count", "bucket > count", "heap-buffer-overflow"),
    "threadgroup overrun": ("sumParts", "sums[EF_THREADS]", "sums[255]", "out of bounds"),
    "misaligned store": (
        "makeStats",
        START,
        START + "*(device uint*)(stats + 1) = 0u;",
        "misaligned",
    ),
    "oversized shift": ("makeStats", "uint(sum >> 24)", "uint(sum) >> (n + 32u)", "shift exponent"),
    "unwritten output": ("getProbes", "j >= count", "j + 1u >= count", "unwritten"),
    "uncleared threadgroup memory": (
        "sumParts",
        "sums[simd_id * EF_LANES + lane] =",
        "",
        "unwritten",
    ),
}


@pytest.mark.parametrize(("name", "old", "new", "report"), CAUGHT.values(), ids=CAUGHT)
def test_the_sanitizers_catch(rig, plant, monkeypatch, name, old, new, report):
    monkeypatch.setattr("effort.backends.metal.selftest._expect", lambda *args, **kwargs: None)
    plant(f"{name}.metal", old, new)
    rig.running = False
    with pytest.raises(KernelFault, match=report):
        check_sanitized(rig, name)


def test_a_32_bit_offset_is_caught(rig, plant):
    plant("bucketMul.metal", "first_row * words", "uint(first_row) * words")
    with pytest.raises(KernelFault, match="wrap run"):
        check_largest(rig, "bucketMul")


@pytest.mark.parametrize("check", [check_strictly, check_largest])
def test_a_kernel_that_nothing_launches_is_caught(rig, check):
    with pytest.raises(AssertionError, match="nothing launches"):
        check(rig, "addedLater")
