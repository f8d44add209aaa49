"""The strict compile, the sanitizers and the largest matrix, for every file in `kernels/`.

A kernel that the workloads below never launch fails here, so a new one cannot go unchecked.
"""

import itertools
import math
import re

import mlx.core as mx
import numpy as np
import pytest

from benchmarks.metal_traffic import unfilled_product
from effort.backends import PIPELINES
from effort.backends.metal import (
    encoder,
    fitting,
    kernel,
    ordered,
    packed,
    products,
    rotated,
    stages,
)
from effort.backends.metal.checks import kernel_checks
from effort.backends.metal.checks.fitting import GRIDS
from effort.backends.metal.multiplier import MetalMultiplier
from effort.backends.metal.selftest import Case, sample
from effort.backends.metal.table import KERNELS
from effort.formats import (
    FP16,
    MAX_INPUTS,
    MAX_OUTPUTS,
    MAX_WEIGHTS,
    Q8,
    Fitted,
    Planes,
    planes,
    selection,
)
from effort.io.arrays import F32
from tests.metal.rig import strict
from tests.metal.rig.launch import KernelFault
from tests.metal.sweeps import sweep

pytestmark = pytest.mark.metal
each_kernel = pytest.mark.parametrize("name", kernel.names())
# Each of these checks compiles a kernel several times, so FP16's and Q8's wait for the slow sweep.
PLANES_KERNELS = ["encodePlanes", "findGains", "planesMul", "inverseRotation", "widenPlanes"]
planes_first = sweep("name", kernel.names(), PLANES_KERNELS)

EXPERTS = 64
LARGEST = {}  # by the folder of kernels, which a planted fault changes
HOT_BYTES = 8 << 10  # of threadgroup memory, which limits how many groups run at once
# The sorting encoders, and the two kernels with a table of every bin, which have few groups.
ROOMY = {"rankBuckets", "sortAbs", "preBucketize", "findPercentile", "scoreRows"}


def launches_of(rig, name):
    found = [launch for launch in rig.launches if launch.name == name]
    assert found, f"nothing launches {name}"
    return found


def check_strictly(rig, name):
    """Every template set that the back end uses, whatever the format and the pipeline."""
    launch_largest(rig)
    for launch in {each.generated: each for each in launches_of(rig, name)}.values():
        assert strict.check(launch) < HOT_BYTES or name in ROOMY


def check_sanitized(rig, name):
    """Several passes and partial tiles in every direction, and then the smallest matrix."""
    for shape in ((1104, 37), (8, 1)):
        rig.launches.clear()
        try:
            kernel_checks(sample(shape))[name]()
        finally:  # what a sanitizer finds says more than a wrong result
            for launch in launches_of(rig, name):
                if shape == (8, 1):
                    rig.runner.run(launch, "address")
                else:
                    rig.runner.sanitize(launch)


def check_largest(rig, name):
    launch_largest(rig)
    distinct = {(each.generated, each.grid): each for each in launches_of(rig, name)}
    for launch in distinct.values():
        rig.runner.run_last_group(launch)


def launch_largest(rig):
    """Record the launches for the tallest and the widest matrices allowed. MLX never fills them."""
    if kernel.FOLDER not in LARGEST:
        rig.running = False
        for outputs in (MAX_OUTPUTS, MAX_WEIGHTS // MAX_INPUTS // 64 * 64):
            launch_ordered(outputs, min(MAX_WEIGHTS // outputs, MAX_INPUTS))
        for outputs in (2**20 - 63, MAX_WEIGHTS // MAX_INPUTS // 64 * 64):
            launch_planes(outputs, min(MAX_WEIGHTS // (outputs + -outputs % 64), MAX_INPUTS))
        launch_fitting()
        LARGEST[kernel.FOLDER] = rig.launches
    rig.launches = LARGEST[kernel.FOLDER]


def unfilled(outputs, inputs):
    words = mx.zeros((outputs, 2 * inputs), mx.uint16)
    return stages.Weights(words, (outputs, inputs), stages.SOURCE_TYPES.index(F32))


def launch_ordered(outputs, inputs):
    for fmt, pipeline in itertools.product((FP16(), Q8(), Q8("slice")), PIPELINES):
        KERNELS[fmt].graph(unfilled(outputs, inputs), fmt, pipeline)
    for fmt in (FP16(), Q8()):
        # With more parts, the last threadgroup has fewer rows to go through.
        product = unfilled_product(fmt, outputs, inputs, EXPERTS)._replace(groups=4096)
        for vectors, effort in ((1, 0.5), (2, 1.0)):
            product(mx.zeros((vectors, inputs)), mx.array([EXPERTS - 1] * vectors), effort)
        # One more than a launch ever gets, so that the last group has little to do.
        x = mx.zeros((products.MAX_VECTORS + 1, inputs))
        reached = ordered.SharedOrdered([product]).score_rows(x, mx.zeros(len(x), mx.uint32))
        masks, _ = product.mark_rows(x, reached, 1)
        if outputs == MAX_OUTPUTS:  # its offsets are as large here, and it takes far fewer turns
            product.batch_mul(x, masks)
        product.decode(product.buckets, outputs - 64, 64)


def launch_fitting():
    """A band has at most 2^20 outputs, and far fewer than 2^28 weights."""
    block, square = mx.zeros((256, 2**20)), mx.zeros((256, 256))
    for grid in GRIDS:
        fitting.code_groups(grid, block, block, square, np.ones(256, F32))
    fitting.code_buckets(block[:128], block[:128], None, np.arange(128, dtype=np.uint8) % 9)
    fitting.gather_bits(mx.zeros((324, 2**20), mx.uint8), np.arange(-1024, 1024).reshape(-1, 8))
    fitting.factor_rows(mx.zeros((64, MAX_INPUTS)), mx.ones(64))


def launch_planes(outputs, inputs):
    KERNELS[Planes()].graph(unfilled(outputs, inputs), Planes(), "fused")
    for fmt in (Planes(), Fitted()):
        shared = rotated.SharedRotated([unfilled_product(fmt, outputs, inputs, EXPERTS)])
        for vectors, effort in ((1, 0.5), (4, 1.0)):
            shared(mx.zeros((vectors, inputs)), mx.array([EXPERTS - 1] * vectors), effort)
        shared.widen(mx.array(shared.tables(1.0)), EXPERTS, shared.buckets - 1, 1)
    fusion = rotated.Fusion(mx.zeros(inputs), 1.0, mx.zeros(2 * outputs), True, mx.float16)
    shared = rotated.SharedRotated([unfilled_product(Planes(), outputs, inputs)] * 2, fusion)
    for vectors, together in zip((1, 4, 8), rotated.TILES, strict=True):
        tables = mx.array(shared.tables(1.0))
        x, common = (
            mx.zeros((vectors, inputs), mx.float16),
            [products.zeros(), tables, *shared.data],
        )
        sums, _ = shared.planes_mul(vectors, 64, together)([x, fusion.norm, *common])
    shared.inverse_rotation(8, 64, True)([sums, *common, fusion.bias, mx.zeros((8, outputs))])


@each_kernel
def test_compiles_as_strictly_as_metal(rig, name):
    check_strictly(rig, name)


@planes_first
def test_runs_clean_under_the_sanitizers(rig, name):
    check_sanitized(rig, name)


@planes_first
def test_no_index_wraps_at_the_largest_matrix(rig, name):
    check_largest(rig, name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fmt", "inputs"), [(FP16(), 300), (Q8(), 300), (Planes(), 2100), (Fitted(), 2100)], ids=str
)
def test_three_members_and_many_turns_in_one_group_run_clean(rig, fmt, inputs):
    siblings, metal = [Case(fmt, (n, inputs), 1) for n in (48, 16, 32)], MetalMultiplier(groups=1)
    together = metal.together([metal.place(case.matrices) for case in siblings])
    for case, result in zip(siblings, together(mx.array(siblings[0].x), None, 0.7), strict=True):
        case.check(result, 0.7, routed=False)
    assert {math.prod(launch.groups) for launch in rig.launches} == {3}
    for launch in rig.launches:
        rig.runner.sanitize(launch)


@pytest.mark.slow
def test_damaged_tensors_and_wild_inputs_stay_in_bounds(rig):
    case = Case(Q8(), (1048, 40))
    for matrix in case.matrices:
        for name in ("outliers", "bucket.stats"):
            bits = matrix.tensors[name].view(np.uint16)
            bits[:] = np.random.default_rng(0).integers(0, 1 << 16, bits.shape)
        matrix.tensors["outliers"][::3, 1] = 1050  # past the last output, inside its tile
    case.x[1, :3] = np.nan, np.inf, 3e38
    product = MetalMultiplier().place(case.matrices)
    y, _ = product(mx.array(case.x), mx.array([0, 1, 2**32 - 1], mx.uint32), 0.9)
    assert y.shape == (3, 1048)
    product(mx.tile(mx.array(case.x), (23, 1)), None, 0.9)
    product(mx.tile(mx.array(case.x), (23, 1)), None, 1.0)
    assert {"bucketMul", "batchMul", "decodeBuckets"} <= {launch.name for launch in rig.launches}
    for launch in rig.launches:
        rig.runner.run(launch, "address")


@pytest.mark.parametrize("fmt", [Planes(), Fitted()], ids=lambda fmt: fmt.name)
def test_damaged_planes_and_wild_inputs_stay_in_bounds(rig, fmt):
    """Depths that are not the index's are refused when they are read."""
    case = Case(fmt, (130, 40))
    for matrix in case.matrices:
        for tensor in (tensor for part, tensor in matrix.tensors.items() if part != "depths"):
            bits = tensor.view(f"u{tensor.itemsize}")
            bits[:] = np.random.default_rng(0).integers(0, 256**tensor.itemsize, bits.shape)
    case.x[1, :3] = np.nan, np.inf, 3e38
    case.x[2] = np.inf  # every score in the top bin, with the ranks' offsets above that
    product = MetalMultiplier().place(case.matrices)
    for effort in (0.01, 0.9):
        assert (
            product(mx.array(case.x), mx.array([0, 1, 2**32 - 1], mx.uint32), effort)[1].min() > 0
        )
    for launch in rig.launches:
        rig.runner.run(launch, "address")


@pytest.mark.slow
def test_weights_that_are_not_finite_stay_in_bounds(rig):
    """The host learns of them only after every launch has run."""
    words = np.random.default_rng(0).integers(0x7B00, 0x8100, (80, 9), np.uint16)
    for fmt in (Q8(), Q8("slice"), Planes()):
        arrays = KERNELS[fmt].graph(encoder.upload(words.view(np.float16)), fmt, "fused")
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
        "TILE": products.TILE,
        "BLOCK_VECTORS": ordered.BLOCK_VECTORS,
        "BLOCK_OUTPUTS": ordered.BLOCK_OUTPUTS,
        "THREADS": kernel.THREADS,
        "MAX_OUTPUTS": MAX_OUTPUTS,
        "Q8_SIZE": Q8.size,
        "FP16_SIZE": FP16.size,
        "BUCKET": Planes.size,
        "RANKS": Planes.all_ranks,
        "TOP_OFFSET": planes.RANK_OFFSETS[0],
    }
    fields = "LINE TABLE FIRST_LINE WANTED LOADED ROW_BITS FACTORS SCALES DEEPER STARTS DEPTHS"
    shared |= {name: getattr(packed, name) for name in fields.split()}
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


def check_make_stats(rig):
    rig.running = False
    stages.make_stats(mx.zeros((8, 8), mx.uint16), 8)
    strict.check(rig.launches[0])


@sweep(("code", "report"), REJECTED, ["double", "bare pointer", "device pointer to a tiny input"])
def test_the_strict_compile_rejects(rig, plant, code, report):
    plant("makeStats.metal", START, START + code)
    with pytest.raises(KernelFault, match=report):
        check_make_stats(rig)


@sweep(("code", "report"), REJECTED_HELPERS, ["clash with MLX"])
def test_the_strict_compile_rejects_a_helper(rig, plant, code, report):
    plant("common.h", "struct EfPrefix", f"{code}\nstruct EfPrefix")
    with pytest.raises(KernelFault, match=report):
        check_make_stats(rig)


def test_the_strict_compile_rejects_a_large_group(rig):
    rig.running = False
    dealt, rows = mx.zeros(8, mx.uint16), ((8,), mx.uint16)
    kernel.launch("bucketize", [dealt], [rows], (1,), 512, count=1, bucket_size=8)
    with pytest.raises(KernelFault, match="256 threads"):
        strict.check(rig.launches[0])


# The kernel, its edit, what the sanitizers must then say, and the file if it is a header.
CAUGHT = {
    "no barrier": ("prepareValsIdxs", BARRIER, "", "data race"),
    "no barrier before a tile is reused": ("rankBuckets", f"  {BARRIER}\n}}", "}", "data race"),
    "no barrier between ranks": ("encodePlanes", f"  }}\n  {BARRIER}\n}}", "}}", "data race"),
    "no barrier before the cutoff is read": (
        "planesMul",
        f"    }}\n    {BARRIER}\n\n    // A window",
        "    }\n    // A window",
        "data race",
        "choice.h",
    ),
    "a row read past its end": (
        "planesMul",
        "min(output, n * EF_BUCKET - own)",
        "output",
        "heap-buffer-overflow",
    ),
    "a shuffle by half the lanes": (
        "inverseRotation",
        "  high = fma",
        "  if (lane < 16u) high = fma",
        "diverge",
        "rotation.h",
    ),
    "rows past the inputs left out": (
        "widenPlanes",
        "column >= height",
        "column >= inputs",
        "unwritten",
    ),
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


@sweep("fault", CAUGHT, ["no barrier", "device overrun", "rows past the inputs left out"])
def test_the_sanitizers_catch(rig, plant, fault):
    name, old, new, report, file = (*fault, f"{fault[0]}.metal")[:5]
    plant(file, old, new)
    rig.running = False
    with pytest.raises(KernelFault, match=report):
        check_sanitized(rig, name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("bucketMul", "first_row * words", "uint(first_row) * words"),
        ("planesMul", "ulong(table[EF_FIRST_LINE])", "table[EF_FIRST_LINE]"),
        ("inverseRotation", "ulong(table[EF_FIRST_LINE])", "table[EF_FIRST_LINE]"),
        ("widenPlanes", "ulong(table[EF_FIRST_LINE])", "table[EF_FIRST_LINE]"),
    ],
)
def test_a_32_bit_offset_is_caught(rig, plant, name, old, new):
    plant(f"{name}.metal", old, new)
    with pytest.raises(KernelFault, match="wrap run"):
        check_largest(rig, name)


@pytest.mark.parametrize("check", [check_strictly, check_largest])
def test_a_kernel_that_nothing_launches_is_caught(rig, check):
    with pytest.raises(AssertionError, match="nothing launches"):
        check(rig, "addedLater")
