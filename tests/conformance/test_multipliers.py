"""Every multiplier reads the reference's rows, and gives its product within a tolerance."""

import copy
from functools import cache

import mlx.core as mx
import numpy as np
import pytest

from effort import reference
from effort.backends import choose_multiplier
from effort.backends.cpu.fitted.inputs import DEEPEST_IN_BYTES
from effort.backends.cpu.fitted.layout import BLOCK
from effort.backends.metal.compare import TOLERANCE
from effort.backends.metal.multiplier import MetalMultiplier
from effort.errors import EffortError
from effort.formats import FP16, Q8, Fitted, Matrix, Planes
from tests import cases
from tests.metal.sweeps import sweep

FORMATS = {**cases.FORMATS, "q8-no-outliers": Q8("row", 0), "fitted": Fitted()}
# The CPU rounds each input, times its weights' scale, to a byte, in groups that share one unit.
# Planes first sorts its inputs, so those of a group are alike. A Fitted group is fixed by the file:
# beside one large input, 31 small ones may each be off by half a unit, which is 1 / 254 of it.
# `test_a_fitted_matmul_loses_only_the_rounding_of_shallow_inputs` holds it to that cause.
ON_CPU = {FP16: 2e-5, Q8: 2e-3, Planes: 8e-3, Fitted: 31**0.5 / 254}
# Well within what the self-test allows, or a kernel could pass here and be switched off on a Mac.
ON_METAL = TOLERANCE / 5
each_format = sweep("fmt", FORMATS, ["fp16", "q8-row", "planes", "fitted"])


@pytest.fixture(params=["cpu", pytest.param("metal", marks=pytest.mark.metal)])
def multiplier(request):
    return choose_multiplier("cpu", pytest.fail) if request.param == "cpu" else MetalMultiplier()


@cache
def matrix(fmt, shape=(1072, 75), kind="random", seed=0):
    if isinstance(fmt, Fitted):
        return cases.fitted(shape, kind, seed)
    return Matrix.whole(reference.encode(cases.weights(kind, shape, seed=seed), fmt))


def vectors(count, inputs=75):
    return np.random.default_rng(count).standard_t(4, (count, inputs)).astype(np.float32)


def assert_conforms(multiplier, matrices, x, efforts=(0.3, 1.0), experts=None):
    on_cpu = multiplier.name.startswith("cpu")
    tolerance = ON_CPU[type(matrices[0].format)] if on_cpu else ON_METAL
    copies = [copy.deepcopy(m) for m in matrices]
    product = multiplier.place(copies)
    chosen = [matrices[e] for e in experts or [0] * len(x)]
    column_norms = np.linalg.norm(reference.decode(matrices[0]).astype(np.float64), axis=0)
    for effort in efforts:
        y, rows_read = product(mx.array(x), experts and mx.array(experts, mx.uint32), effort)
        assert (y.dtype, y.shape) == (mx.float32, (len(x), matrices[0].outputs))
        jobs = [(each, vector, effort) for each, vector in zip(chosen, x, strict=True)]
        assert rows_read.tolist() == [reference.rows_read(*job) for job in jobs]
        expected = np.stack([reference.bucket_mul(*job) for job in jobs]).astype(np.float64)
        errors = np.linalg.norm(np.asarray(y) - expected, axis=1)
        sizes = np.linalg.norm(expected, axis=1)
        if matrices[0].format.any_family:  # rotated terms are rounded, and then they may cancel
            sizes = np.maximum(sizes, np.linalg.norm(x * column_norms, axis=1))
        np.testing.assert_array_less(errors, tolerance * sizes + 1e-300)


@each_format
def test_efforts(multiplier, fmt):
    assert_conforms(multiplier, [matrix(fmt)], vectors(1), (1e-6, 0.05, 0.25, 0.5, 0.999, 1.0))


@each_format
@sweep(("buckets", "inputs"), [(1, 1), (3, 7), (128, 33), (131, 9), (5, 1100)], [(1, 1), (131, 9)])
def test_shapes_around_the_tiles(multiplier, fmt, buckets, inputs):
    assert_conforms(multiplier, [matrix(fmt, (buckets * fmt.size, inputs))], vectors(2, inputs))


@each_format
@sweep("kind", ["tied", "zero", "subnormal", "constant", "huge", "heavy-tailed"], ["zero", "huge"])
def test_kinds_of_weights(multiplier, fmt, kind):
    assert_conforms(multiplier, [matrix(fmt, (272, 75), kind)], vectors(2))


@each_format
@sweep("experts", [[2], [1, 0], [2, 0, 1, 1, 2, 0, 0, 2, 1]], [[1, 0]], ids=len)
def test_experts(multiplier, fmt, experts):
    matrices = [matrix(fmt, (272, 75), seed=seed) for seed in range(3)]
    assert_conforms(multiplier, matrices, vectors(len(experts)), experts=experts)


@sweep("name", ["fp16", "q8-row", "planes", "fitted"], ["fitted"])
def test_a_long_prompt(multiplier, name):
    matrices = [matrix(FORMATS[name], (48, 150), seed=seed) for seed in range(2)]
    experts = np.random.default_rng(0).integers(0, 2, 300).tolist()
    assert_conforms(multiplier, matrices, vectors(300, 150), experts=experts)


@each_format
@sweep(("count", "shape"), [(17, (16, 1)), (70, (272, 35)), (275, (48, 17))], [(70, (272, 35))])
def test_a_batch_for_one_matrix(multiplier, fmt, count, shape):
    x = vectors(count, shape[1])
    x[3] = 0
    assert_conforms(multiplier, [matrix(fmt, shape, "heavy-tailed")], x, (0.6, 1.0))


@each_format
@sweep(("ranks", "count"), [(1, 2), (3, 2), (3, 40)], [(3, 2)])
def test_only_the_first_ranks(multiplier, fmt, ranks, count):
    first = matrix(fmt, (272, 75)).first_ranks(ranks)
    assert_conforms(multiplier, [first], vectors(count), (0.04, 0.15, 0.5, 1.0))


@each_format
def test_unusual_vectors(multiplier, fmt):
    x = vectors(6)
    x[0] = 0
    x[1, 5:] = 0
    x[2, 40] = 3e4  # a massive activation
    x[3] *= 1e-15
    x[4] *= 1e15
    x[5] = -1
    assert_conforms(multiplier, [matrix(fmt)], x)


@sweep("shape", [(1, 5), (200, 300), (4100, 20), (9000, 3)], [(200, 300)], ids=str)
def test_planes_of_any_height(multiplier, shape):
    for count in (1, 7):
        assert_conforms(multiplier, [matrix(Planes(), shape)], vectors(count, shape[1]))


@sweep("depth", range(9), [0, 1, 7])
def test_fitted_columns_of_one_depth(multiplier, depth):
    alike = cases.fitted((130, 75), depths=[depth])
    for count in (1, 3, 6, 40):
        assert_conforms(multiplier, [alike], vectors(count))


@pytest.mark.parametrize("depth", [1, 4, 5, 6, 8])
def test_a_fitted_matmul_loses_only_the_rounding_of_shallow_inputs(depth):
    """Bytes take half the instructions of int16, so they serve where the weights are coarse."""
    weights = cases.fitted((272, 128), depths=[depth])
    x = vectors(24, 128)
    x[::2, 5] = 100
    y, _ = choose_multiplier("cpu", pytest.fail).place([weights])(mx.array(x), None, 1.0)
    dense = reference.decode(weights).astype(np.float64)
    errors = np.linalg.norm(np.asarray(y) - x @ dense.T, axis=1)
    terms = np.abs(x) * np.linalg.norm(dense, axis=0)
    if depth > DEEPEST_IN_BYTES:
        assert (errors < 5e-4 * np.linalg.norm(terms, axis=1)).all()
        return
    # A group's unit is its largest term over 127, times its largest scale over the usual: about
    # 1.4. Rounding to a unit errs by 1 / sqrt(12) of it.
    units = terms.reshape(len(x), -1, BLOCK).max(axis=2) * 1.4 / 127
    assert errors == pytest.approx(np.linalg.norm(units, axis=1) * (BLOCK / 12) ** 0.5, rel=0.3)


def test_fitted_experts_of_very_different_sizes(multiplier):
    matrices = [cases.fitted((70, 75), depths=depths) for depths in ([0], [8], [0, 1], [3, 5])]
    for count in (4, 48):
        experts = [at % 4 for at in range(count)]
        assert_conforms(multiplier, matrices, vectors(count), experts=experts)


@pytest.mark.parametrize("count", [1, 40])
def test_a_zero_column_or_output_of_planes_adds_nothing(multiplier, count):
    weights, x = cases.weights("random", (130, 75)), vectors(count)
    weights[:, 7] = weights[129] = 0
    x[:, 7] = 1e9
    zeroed = Matrix.whole(reference.encode(weights, Planes()))
    assert_conforms(multiplier, [zeroed], x)
    assert not np.asarray(multiplier.place([zeroed])(mx.array(x), None, 1.0)[0])[:, 129].any()


@each_format
@pytest.mark.parametrize(("count", "effort"), [(1, 0.5), (1, 1.0), (40, 1.0)])
@sweep("value", [np.nan, np.inf], [np.inf])
def test_an_input_that_is_not_finite_shows_in_the_result(multiplier, fmt, count, effort, value):
    x = vectors(count)
    weights = matrix(fmt, (272, 75))
    x[0, np.abs(reference.decode(weights)).sum(axis=0).argmax()] = value  # a column that is stored
    with np.errstate(invalid="ignore"):
        y, _ = multiplier.place([weights])(mx.array(x), None, effort)
    assert not np.isfinite(np.asarray(y)[0]).all()


@pytest.mark.parametrize("effort", [0, -0.5, 1.01, float("nan")])
def test_an_effort_out_of_range(multiplier, effort):
    product = multiplier.place([matrix(Q8(), (48, 150))])
    with pytest.raises(EffortError, match="effort"):
        product(mx.array(vectors(1, 150)), None, effort)
