"""Every encoder gives the reference's bytes."""

import hashlib
import mmap
from functools import cache

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors import safe_open

from effort import reference
from effort.backends import choose_encoder
from effort.backends.metal.encoder import MetalEncoder
from effort.errors import NonFiniteError
from effort.formats import FP16, MAX_INPUTS, Q8, Planes, planes
from effort.io.arrays import BF16
from tests import cases
from tests.metal.sweeps import sweep

each_format = pytest.mark.parametrize("fmt", cases.FORMATS.values(), ids=cases.FORMATS)
each_dtype = sweep("dtype", list(cases.DTYPES), ["bf16"])
ON_METAL = [
    pytest.param("fused", marks=[pytest.mark.metal]),
    pytest.param("staged", marks=[pytest.mark.metal, pytest.mark.slow]),
]


@pytest.fixture(params=["cpu", *ON_METAL])
def encoder(request):
    """Metal without its guard, which would hide a failure behind its own report."""
    if request.param == "cpu":
        return choose_encoder("cpu", "fused", pytest.fail)
    return MetalEncoder(request.param)


def assert_conforms(encoder, weights, fmt):
    before = weights.tobytes()
    actual = encoder.encode(weights, fmt)
    assert list(actual) == list(fmt.specs(*weights.shape))
    cases.assert_same_bytes(actual, reference.encode(weights, fmt))
    assert weights.tobytes() == before
    assert not any(np.shares_memory(tensor, weights) for tensor in actual.values())


@each_format
@each_dtype
@sweep("kind", list(cases.KINDS), ["negative-zero", "every-exponent"])
def test_kinds_of_weights(encoder, fmt, dtype, kind):
    assert_conforms(encoder, cases.weights(kind, (560, 35), dtype), fmt)


@each_format
@sweep(
    ("buckets", "inputs"),
    [(1, 1), (1, 70), (2, 7), (31, 33), (32, 64), (33, 17), (129, 130), (1024, 3)],
    [(1, 1), (33, 17)],
)
def test_shapes_around_the_tiles(encoder, fmt, buckets, inputs):
    for kind, dtype in (("tied", "bf16"), ("every-exponent", "fp32")):
        assert_conforms(encoder, cases.weights(kind, (buckets * fmt.size, inputs), dtype), fmt)


@pytest.mark.slow
@each_format
def test_the_most_outputs_and_the_largest_sums(encoder, fmt):
    weights = cases.weights("huge", (65536, 2))
    weights[:, 0] = -65504
    assert_conforms(encoder, weights, fmt)


@sweep("shape", [(1, 1), (200, 300), (49153, 2), (65601, 1), (3, 4100)], [(200, 300)], ids=str)
def test_planes_of_any_height(encoder, shape):
    assert_conforms(encoder, cases.weights("heavy-tailed", shape, "bf16"), Planes())


@sweep("ranks", [1, 2, 3], [3])
def test_fewer_ranks_of_planes(encoder, ranks):
    assert_conforms(encoder, cases.weights("random", (130, 21)), Planes(ranks))


def test_planes_with_zero_columns_and_lone_extremes(encoder):
    weights = cases.weights("random", (200, 40))
    weights[:, 3] = weights[64:128, 9] = weights[7] = weights[130:140] = 0
    weights[130, 5], weights[131, 5], weights[132] = 65504, 2.0**-24, -65504
    assert_conforms(encoder, weights, Planes())


def test_the_widest_planes_cannot_overflow_a_scale():
    encoder = choose_encoder("cpu", "fused", pytest.fail)
    weights = np.zeros((64, MAX_INPUTS), np.float16)
    weights[:, 0] = 65504 * planes.SIGNS
    tensors = encoder.encode(weights, Planes(1))
    assert planes.SCALES[tensors["scales"][0, 0]] == 32768


@pytest.mark.parametrize("ranges", ["row", "slice"])
@sweep("pairs", range(9), [3])
def test_every_outlier_count(encoder, ranges, pairs):
    for kind, buckets in (("random", 1), ("tied", max(pairs, 2)), ("heavy-tailed", 300)):
        assert_conforms(encoder, cases.weights(kind, (8 * buckets, 5)), Q8(ranges, pairs))


def test_outliers_that_crowd_one_lane(encoder):
    weights = cases.weights("random", (8 * 400, 3))
    weights[:: 8 * 32] *= 1000
    assert_conforms(encoder, weights, Q8("row", 8))


@sweep("shape", [(16, 4096), (48, 4100), (64, 4097)], [(48, 4100)], ids=str)
def test_probes_of_wide_matrices(encoder, shape):
    assert_conforms(encoder, cases.weights("random", shape, "bf16"), FP16())


def test_bf16_as_a_checkpoint_is_read(encoder):
    weights = cases.weights("random", (48, 9), "bf16")
    expected = reference.encode(weights, Q8())
    cases.assert_same_bytes(encoder.encode(weights.view(BF16), Q8()), expected)


@pytest.mark.parametrize(
    "encoder",
    ["cpu", *(pytest.param(*on.values, marks=[*on.marks, pytest.mark.slow]) for on in ON_METAL)],
    indirect=True,
)
def test_golden_values(encoder):
    tensors = encoder.encode(cases.golden_weights(), FP16())
    sums = {name: hashlib.sha256(tensor.tobytes()).hexdigest() for name, tensor in tensors.items()}
    assert sums == cases.GOLDEN_SHA256


@each_dtype
@sweep("shape", [(0,), (1,), (7,), (3, 5, 11), (67, 131)], [(0,), (3, 5, 11)], ids=str)
def test_dense_tensors(encoder, dtype, shape):
    for kind in ("subnormal", "negative-zero", "huge"):
        weights = cases.weights(kind, shape, dtype)
        actual = encoder.to_half(weights)
        cases.assert_same_bytes({"dense": actual}, {"dense": reference.to_half(weights)})
        assert not np.shares_memory(actual, weights)


@each_dtype
@sweep("value", [np.nan, np.inf, -np.inf, 65520, -1e30], [-1e30])
def test_a_weight_that_is_not_finite(encoder, dtype, value):
    for fmt, at in zip(
        cases.FORMATS.values(), [(0, 0), (559, 34), (301, 17), (400, 33)], strict=True
    ):
        weights = cases.weights("random", (560, 35), dtype)
        with np.errstate(over="ignore"):
            weights[at] = value
        with pytest.raises(NonFiniteError):
            encoder.encode(weights, fmt)
        with pytest.raises(NonFiniteError):
            encoder.to_half(weights)


def test_results_outlive_the_buffer_that_held_the_weights(encoder):
    buffer = np.frombuffer(mmap.mmap(-1, 1 << 15), np.float16).reshape(256, 64)
    sources = [cases.weights("random", buffer.shape, seed=seed) for seed in range(3)]
    results = []
    for weights in sources:
        buffer[:] = weights
        results.append(encoder.encode(buffer, Q8()))
    for actual, weights in zip(results, sources, strict=True):
        cases.assert_same_bytes(actual, reference.encode(weights, Q8()))


@cache
def real_layer(fmt):
    try:
        path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    except LocalEntryNotFoundError:
        pytest.skip("SmolLM2-135M-Instruct is not in the cache, and the Hub cannot be reached")
    with safe_open(path, "numpy") as file:
        names = [n for n in file.keys() if ".layers.11." in n and "_proj" in n]  # noqa: SIM118
        return [(w, reference.encode(w, fmt)) for w in map(file.get_tensor, names)]


@pytest.mark.slow
@each_format
def test_a_real_layer(encoder, fmt):
    layer = real_layer(fmt)
    assert len(layer) == 7
    for weights, expected in layer:
        cases.assert_same_bytes(encoder.encode(weights, fmt), expected)
