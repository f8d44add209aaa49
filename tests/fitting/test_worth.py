"""What a fit takes a matrix to be worth, and the bits that follow from it."""

from types import SimpleNamespace

import numpy as np
import pytest

from effort.errors import EffortError
from effort.quantize.allocate import Offers
from effort.quantize.arithmetic import PlainArithmetic
from effort.quantize.fisher import Gradients
from effort.quantize.hessian import Inputs


def summed(gradients, first_input=lambda own: own):
    """Of `gradients[windows, tokens, outputs]`, for random inputs."""
    windows, tokens, outputs = gradients.shape
    rng, found = (
        np.random.default_rng(0),
        Gradients([SimpleNamespace(shape=(outputs, 40))], windows),
    )
    for window, its in enumerate(gradients):
        x = rng.normal(size=(tokens, 40))
        x[0] = first_input(x[0])
        found.add(window, x, its)
    return found.summed()


def windows_with_a_heavy_first_token(first_input):
    gradients = np.ones((4, 50, 6))
    gradients[:, 0] = 21
    return np.square(gradients).sum(axis=(0, 1)), *summed(gradients, first_input)


def test_a_sink_moves_from_the_worth_to_the_moment():
    sink = np.linspace(-1, 1, 40)
    total, rest, sinks = windows_with_a_heavy_first_token(lambda _: sink)
    np.testing.assert_allclose(rest, total / 10)
    np.testing.assert_allclose(sinks.T @ sinks, 9 * np.outer(sink, sink), rtol=1e-5)

    inputs = Inputs(PlainArithmetic(), 1, 40, hidden_size=40)
    inputs.add(np.random.default_rng(1).normal(size=(4000, 40)).astype("f4"), np.zeros(4000, int))

    def cost_of_losing(error, factor):
        return factor.costs @ np.square(np.triu(factor.feedback) @ error[factor.order])

    plain, wary = inputs.factor(0), inputs.factor(0, sinks)
    added = cost_of_losing(sink, wary) - cost_of_losing(sink, plain)
    assert added == pytest.approx(9 * (sink @ sink) ** 2, rel=0.02)
    assert np.median(wary.costs) < 1.5 * np.median(plain.costs)


def test_heavy_tokens_that_do_not_recur_stay_in_the_worth():
    total, rest, sinks = windows_with_a_heavy_first_token(lambda own: own)
    assert sinks is None and np.array_equal(rest, total)


def test_one_window_cannot_outweigh_the_rest():
    gradients = np.ones((8, 50, 6))
    gradients[3] = 10
    np.testing.assert_allclose(summed(gradients)[0], (7 + 2) * 50)


def test_a_projection_that_few_windows_reach_keeps_its_worth():
    gradients = np.zeros((8, 50, 6))
    assert not summed(gradients)[0].any()
    gradients[3] = 1
    np.testing.assert_allclose(summed(gradients)[0], 50)


def test_gradients_that_are_not_finite_are_refused():
    with pytest.raises(EffortError, match="not finite"):
        summed(np.full((2, 5, 6), np.inf))


def test_columns_that_seem_cheap_keep_a_bit_and_silent_ones_do_not():
    """The queries of SmolLM3's first layer seem cheap, and without them its answers are poor."""
    costs = np.repeat([1, 1e-2, 1e-6], [800, 100, 100])
    depths = Offers(SimpleNamespace(shape=(64, 1000)), costs).depths(room=30_000)
    assert depths[:800].max() <= 5 and depths[800:900].min() >= 1 and not depths[900:].any()
