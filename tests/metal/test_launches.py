"""What the back end asks of the GPU: how many launches, how much memory, and no waiting.

These trace MLX's graph. A trace lists MLX's own operations too, and raises if the host reads a
result on the way.
"""

import mlx.core as mx
import numpy as np
import pytest

from benchmarks import metal_traffic
from benchmarks.metal_trace import VIEWS, trace
from benchmarks.metal_traffic import traffic, unfilled_product
from effort import reference
from effort.backends.metal import encoder, kernel, products, rotated, stages
from effort.backends.metal.multiplier import MetalMultiplier
from effort.backends.metal.selftest import Case, sample
from effort.backends.metal.table import KERNELS
from effort.formats import FP16, Q8, Fitted, Planes
from tests import cases

each_format = pytest.mark.parametrize("fmt", [Q8(), Planes(), Fitted()], ids=lambda fmt: fmt.name)


def encoder_launches(shape, fmt, pipeline):
    def launches(words):
        return list(KERNELS[fmt].graph(stages.Weights(words, shape, 0), fmt, pipeline).values())

    return [operation.name for operation in trace(launches, mx.zeros(shape, mx.uint16))]


def product_operations(fmt, vectors, effort, outputs=14336, inputs=4096, routed=True):
    """One of Mixtral's projections."""
    members = [unfilled_product(fmt, outputs, inputs, 8)]
    operations = metal_traffic.product_operations(members, inputs, vectors, effort, routed)
    return [each for each in operations if each.name not in VIEWS]


def names_of(*args, **kwargs):
    return [each.name for each in product_operations(*args, **kwargs)]


def test_a_trace_refuses_a_read_by_the_host():
    def reads(words):
        halves, peaks = stages.to_half(stages.Weights(words, words.shape, 0))
        return halves if peaks.max().item() else peaks

    with pytest.raises(ValueError, match="eval"):
        trace(reads, mx.zeros(8, mx.uint16))


@pytest.mark.parametrize("shape", [(16, 1), (14336, 4096), (65536, 32767)], ids=str)
def test_launches_a_matrix(shape):
    assert sorted(encoder_launches(shape, FP16(), "fused")) == ["getProbes", "rankBuckets"]
    assert len(encoder_launches(shape, Q8(), "fused")) == 3
    assert encoder_launches(shape, Planes(), "fused") == ["findGains", "encodePlanes"]
    assert encoder_launches(shape, Q8(), "staged").count("sortAbs") == 3


def test_fused_moves_little_more_than_it_must():
    weights = 14336 * 4096
    assert 4 * weights < traffic(14336, 4096, FP16(), "fused").bytes_moved < 4.02 * weights
    assert 7 * weights < traffic(14336, 4096, Q8(), "fused").bytes_moved < 7.05 * weights
    assert 5 * weights < traffic(14336, 4096, Planes(), "fused").bytes_moved < 5.02 * weights


@pytest.mark.parametrize(
    ("fmt", "effort", "names"),
    [
        (Q8(), 0.25, ["scoreRows", "bucketMul", "sumParts"]),
        (Q8(), 1.0, ["bucketMul", "sumParts"]),
        (Planes(), 0.25, ["planesMul", "inverseRotation"]),
        (Fitted(), 1.0, ["planesMul", "inverseRotation"]),
    ],
)
def test_launches_a_product(fmt, effort, names):
    assert names_of(fmt, 1, effort) == names


@pytest.mark.parametrize(
    ("fmt", "counts"), [(Planes(), [8, 8]), (Fitted(), [8, 8]), (Q8(), [12, 8]), (FP16(), [12, 8])]
)
def test_launches_per_layer(fmt, counts):
    assert [metal_traffic.layer_launches(fmt, effort) for effort in (0.5, 1.0)] == counts


@pytest.mark.parametrize("depth", [2, 3, 4, 8])
def test_the_inner_loop_is_not_bound_by_arithmetic(depth):
    """Apple's GPUs are reported to do about 19 operations in the time that they read a byte."""
    assert 16 / depth < metal_traffic.operations_per_byte(depth) < 19


@each_format
@pytest.mark.parametrize("shape", [(1024, 4096), (4096, 4096), (14336, 4096), (4096, 14336)])
def test_one_vector_has_threadgroups_for_a_large_gpu(fmt, shape):
    arguments = product_operations(fmt, 1, 0.5, *shape)[-2].arguments
    # A matrix of 1024 outputs is a k or a v, and Planes launches it with the q.
    least = 32 if fmt != Q8() and shape[0] == 1024 else 64
    assert least <= np.prod(arguments[3:6]) // kernel.THREADS <= 2 * products.GROUPS


@each_format
def test_a_change_of_effort_compiles_nothing(fmt):
    runs = [product_operations(fmt, 1, effort) for effort in (0.1, 0.11, 0.9, 1.0)]
    assert len({each.arguments[1] for operations in runs for each in operations}) == len(runs[0])


@pytest.mark.parametrize(
    ("vectors", "effort", "names"),
    [
        (8, 1.0, ["bucketMul", "sumParts"]),
        (128, 0.5, ["scoreRows", "markRows", "batchMul"]),
        (128, 0.1, ["scoreRows", "bucketMul"]),
    ],
)
def test_a_batch_takes_the_cheaper_route(vectors, effort, names):
    assert names_of(Q8(), vectors, effort, routed=False) == names


@pytest.mark.parametrize("fmt", [FP16(), Q8()], ids=str)
@pytest.mark.parametrize(("routed", "matmul"), [(False, "Matmul"), (True, "GatherMM")])
def test_a_prompt_goes_through_mlx_a_piece_of_the_matrix_at_a_time(fmt, routed, matmul):
    operations = product_operations(fmt, 512, 1.0, routed=routed)
    decodes = [each for each in operations if each.name.startswith("decode")]
    assert max(each.output_bytes[0] for each in decodes) <= products.DECODED_BYTES
    assert sum(each.output_bytes[0] for each in decodes) == 14336 * 4096 * 4 * (8 if routed else 1)
    steps = [each.name for each in operations if each.name in (matmul, decodes[0].name)]
    assert steps == [decodes[0].name, matmul] * len(decodes)
    assert {each.name for each in operations} & set(kernel.names()) == {steps[0]}


@pytest.mark.parametrize(("routed", "matmul"), [(False, "QuantizedMatmul"), (True, "GatherQMM")])
def test_a_fitted_prompt_is_widened_to_bytes_a_piece_at_a_time(routed, matmul):
    operations = product_operations(Fitted(), 512, 1.0, routed=routed)
    codes = [each.output_bytes[0] for each in operations if each.name == "widenPlanes"]
    assert max(codes) <= rotated.WIDENED_BYTES
    assert sum(codes) == 14336 * 4096 * (8 if routed else 1)
    steps = [each.name for each in operations if each.name in (matmul, *kernel.names())]
    assert steps == ["widenPlanes", matmul] * len(codes) + ["inverseRotation"]


@each_format
@pytest.mark.parametrize("routed", [True, False])
def test_a_long_text_at_a_low_effort_needs_little_scratch_memory(fmt, routed):
    operations = product_operations(fmt, 8192, 0.5, routed=routed)
    launches = [each for each in operations if each.name != "Concatenate"]
    assert len(launches) == len(operations) - 2
    assert max(sum(launch.output_bytes) for launch in launches) < 16 << 20


@pytest.mark.metal
@pytest.mark.parametrize("fmt", [FP16(), Q8()], ids=lambda fmt: fmt.name)
def test_rows_below_the_cutoff_take_no_part(fmt):
    """They hold NaNs here, which would spread through any product that masked them with zeros."""
    case = Case(fmt, vectors=1)
    matrix = case.matrices[0]
    expected = reference.bucket_mul(matrix, case.x[0], 0.25)
    skipped = np.ones(len(matrix.tensors["buckets"]), bool)
    skipped[reference.select_rows(matrix, case.x[0], 0.25)] = False
    if fmt == FP16():
        matrix.tensors["buckets"][skipped] = np.nan
    else:
        matrix.tensors["bucket.stats"][skipped, :2] = np.nan
        matrix.tensors["outliers"][skipped, ::2] = 0x7E00
    y, _ = MetalMultiplier().place([matrix])(mx.array(case.x), None, 0.25)
    np.testing.assert_allclose(np.asarray(y)[0], expected, atol=1e-4)


@pytest.mark.metal
@each_format
def test_a_product_is_the_same_every_time(fmt):
    case = Case(fmt, vectors=1)
    product = MetalMultiplier().place(case.matrices)
    results = {np.asarray(product(mx.array(case.x), None, 0.5)[0]).tobytes() for _ in range(5)}
    assert len(results) == 1


@pytest.mark.metal
@each_format
def test_a_product_checks_its_shapes(fmt):
    product = MetalMultiplier().place(Case(fmt, (16, 9)).matrices)
    for x, experts in ((mx.zeros((2, 8)), None), (mx.zeros((2, 9)), mx.zeros(1, mx.uint32))):
        with pytest.raises(ValueError, match=r"x\[T, 9\]"):
            product(x, experts, 0.5)
    assert [array.shape for array in product(mx.zeros((0, 9)), None, 0.5)] == [(0, 16), (0,)]


@pytest.mark.metal
def test_a_dense_tensor_too_large_for_one_launch(monkeypatch):
    monkeypatch.setattr(encoder, "MAX_WEIGHTS", 1000)
    weights = sample((48, 37))
    actual = encoder.MetalEncoder().to_half(weights)
    cases.assert_same_bytes({"dense": actual}, {"dense": reference.to_half(weights)})


@pytest.mark.metal
def test_the_buffer_cache_is_emptied_when_it_grows(monkeypatch):
    monkeypatch.setattr(encoder, "CACHE_BYTES", 1 << 20)
    mx.eval(mx.zeros(16 << 20, mx.uint8) + 1)
    mx.synchronize()
    assert mx.get_cache_memory() >= 16 << 20
    encoder.MetalEncoder().encode(sample((16, 9)), FP16())
    assert mx.get_cache_memory() < 1 << 20
