"""The Fitted format and its reference, against Planes and against the format's own words."""

import math

import numpy as np
import pytest

from effort import EffortError, reference
from effort.backends.cpu.decoder import decode
from effort.formats import Fitted, Matrix, Planes, fitted, registry
from effort.formats.planes import SCALES
from effort.reference.fitted import at_depths
from tests import cases

SHAPE = (150, 70)


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_one_even_depth_is_planes(ranks):
    weights = cases.weights("random", SHAPE)
    plain = reference.encode(weights, Planes(ranks))
    matrix = at_depths(weights, np.full(SHAPE[1], 2 * ranks))
    assert matrix.tensors["planes"].tobytes() == plain["planes"].tobytes()
    np.testing.assert_array_equal(reference.decode(matrix), reference.decode(plain))


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_each_loaded_bit_adds_its_half_step(ranks):
    weights = cases.weights("random", SHAPE)
    whole = cases.fitted(SHAPE)
    codes, scales, _ = reference.planes.codes_of(weights)
    depths = np.minimum(whole.tensors["depths"], 2 * ranks)[:, None, None]
    rotated = sum(((codes >> (7 - p) & 1) - 0.5) / 2**p * (p < depths) for p in range(8))
    want = reference.planes.inverse_rotation(whole, rotated * SCALES[scales][..., None]).T
    cut = Matrix.whole(whole.first_ranks(ranks).tensors)
    assert (cut.ranks, cut.loaded_rows) == (ranks, depths.sum())
    np.testing.assert_allclose(reference.decode(cut), want, atol=1e-7)
    np.testing.assert_allclose(decode(cut), want, atol=1e-7)
    np.testing.assert_allclose(reference.decode(cut.band(64, 999)), want[64:], atol=1e-7)


@pytest.mark.parametrize("effort", [0.05, 0.3, 0.7, 1])
def test_the_dial_counts_bits(effort):
    matrix, x = cases.fitted(SHAPE), np.random.default_rng(1).normal(size=SHAPE[1])
    wanted = math.ceil(effort * matrix.tensors["depths"].sum())
    assert wanted <= reference.rows_read(matrix, x, effort) <= wanted + 6
    ranks, columns = np.divmod(reference.select_rows(matrix, x, effort), matrix.inputs)
    depths = np.minimum(matrix.tensors["depths"], 2 * np.bincount(columns, minlength=SHAPE[1]))
    assert depths.sum() == reference.rows_read(matrix, x, effort) and ranks.max() < 4
    want = reference.decode(at_depths(cases.weights("random", SHAPE), depths)) @ x
    np.testing.assert_allclose(reference.bucket_mul(matrix, x, effort), want, atol=1e-6)


def test_a_matrix_of_no_bits_is_zero():
    matrix = cases.fitted(SHAPE, depths=[0])
    assert not reference.decode(matrix).any() and not decode(matrix).any()
    assert not reference.bucket_mul(matrix, np.ones(SHAPE[1]), 0.5).any()


def test_packing_is_undone_and_settings_survive():
    matrix = cases.fitted(SHAPE)
    codes, scales = fitted.unpack(matrix.tensors)
    again = fitted.pack(codes, scales, matrix.tensors["depths"], matrix.tensors["gains"])
    cases.assert_same_bytes(again, matrix.tensors)
    assert registry.from_settings(matrix.format.settings()).columns == matrix.format.columns


def test_depths_that_the_tensors_do_not_have_are_refused():
    matrix = cases.fitted(SHAPE)
    for depth in (8, 9):
        wrong = matrix.tensors | {"depths": np.full(SHAPE[1], depth, np.uint8)}
        with pytest.raises(EffortError):
            Matrix.whole(wrong)
        with pytest.raises(EffortError, match="damaged"):
            matrix.format.check_tensors(wrong)
    with pytest.raises(EffortError, match="count of columns"):
        Fitted((1, 2))
