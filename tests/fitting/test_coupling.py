"""Feedback among the outputs of a bucket."""

import numpy as np
import pytest

from effort.backends.cpu.decoder import decode
from effort.formats import Matrix
from effort.pipeline.fit_timing import Trial
from effort.quantize.arithmetic import CpuArithmetic
from effort.quantize.codebooks.buckets import Buckets
from effort.quantize.coupling import Coupling
from effort.quantize.ldlq import Factor

OUTPUTS, INPUTS = 128, 96


def gradients(tokens, shared, seed):
    """With `shared` of their length in eight fixed directions, as a query's are in its keys'."""
    rng, directions = (
        np.random.default_rng(seed),
        np.random.default_rng(0).normal(size=(8, OUTPUTS)),
    )
    along = rng.normal(size=(tokens, 8)) @ directions / 8**0.5
    return (shared * along + (1 - shared) * rng.normal(size=along.shape)).astype("f4")


def blocks(shared, windows=8):
    found = Coupling(OUTPUTS)
    for window in range(windows):
        found.add(window, gradients(100, shared, window + 1))
    return found.blocks()


def test_chance_is_not_taken_for_coupling():
    assert blocks(0) is None
    assert blocks(0.8, windows=1) is None


def coded(weights, coupling):
    """The errors at 4 bits, and the loss that was foreseen."""
    matrix, factor = (
        Trial(weights, CpuArithmetic()),
        Factor(np.arange(INPUTS), None, np.ones(INPUTS)),
    )
    matrix.coupling = coupling
    tensors, _ = Buckets().quantize(matrix, np.full(INPUTS, 4), factor)
    return decode(Matrix.whole(tensors)) - weights, Buckets().losses(matrix, factor.costs)[
        :, 4
    ].sum()


@pytest.mark.parametrize("zeros", [0, 3, 70])
def test_errors_move_to_where_other_gradients_miss_them_and_the_price_knows(zeros):
    rng = np.random.default_rng(1)
    weights = (rng.normal(size=(OUTPUTS, INPUTS)) * rng.lognormal(0, 0.3, (OUTPUTS, 1))).astype(
        "f4"
    )
    weights[:zeros], unseen = 0, gradients(2000, 0.8, seed=99)
    (plain, before), (coupled, after) = coded(weights, None), coded(weights, blocks(0.8))
    assert np.square(unseen @ coupled).sum() < 0.5 * np.square(unseen @ plain).sum()
    assert after < 0.6 * before
    assert not coupled[:zeros].any()
