"""How sensitive a fit finds a matrix, and the bits that follow from that."""

import itertools

import numpy as np
import pytest

from effort.errors import EffortError
from effort.families.layout import Slot
from effort.formats.fitted import ERROR_AT_DEPTH
from effort.quantize.allocate import Options, RunningBudget, allocate
from effort.quantize.arithmetic import PlainArithmetic
from effort.quantize.codebooks import priced
from effort.quantize.codebooks.buckets import Buckets
from effort.quantize.fisher import Gradients
from effort.quantize.hessian import Hessians, estimated_costs


def summed(gradients, first_input=lambda own: own, experts=1):
    """Of `gradients[windows, tokens, outputs]`, for random inputs. The last expert goes first."""
    windows, tokens, outputs = gradients.shape
    rng, found = (
        np.random.default_rng(0),
        Gradients([Slot("wq", "", "", (outputs, 40), 0)] * experts, windows),
    )
    for window, its in enumerate(gradients):
        x = rng.normal(size=(tokens, 40))
        x[0] = first_input(x[0])
        found.add(window, x, its, ~np.arange(tokens) % experts)
    return found.summed()


def windows_with_a_heavy_first_token(first_input):
    gradients = np.ones((4, 50, 6))
    gradients[:, 0] = 21
    return np.square(gradients).sum(axis=(0, 1)), *summed(gradients, first_input)


def cost_of_losing(error, factor):
    return factor.costs @ np.square(np.triu(factor.feedback) @ error[factor.order])


def test_a_sink_moves_from_the_fisher_information_to_the_hessian():
    sink = np.linspace(-1, 1, 40)
    total, rest, by_expert = windows_with_a_heavy_first_token(lambda _: sink)
    sinks = by_expert[0]
    np.testing.assert_allclose(rest, total / 10)
    np.testing.assert_allclose(sinks.T @ sinks, 9 * np.outer(sink, sink), rtol=1e-5)

    inputs = Hessians(PlainArithmetic(), 1, 40, hidden_size=40)
    inputs.add(np.random.default_rng(1).normal(size=(4000, 40)).astype("f4"), np.zeros(4000, int))

    plain, wary = inputs.factor(0, np.arange(40)), inputs.factor(0, np.arange(40), sinks)
    added = cost_of_losing(sink, wary) - cost_of_losing(sink, plain)
    assert added == pytest.approx(9 * (sink @ sink) ** 2, rel=0.02)
    assert np.median(wary.costs) < 1.5 * np.median(plain.costs)


@pytest.mark.parametrize("experts", [1, 5])
def test_a_massive_activation_is_a_sink_though_its_gradient_is_ordinary(experts):
    massive, its = np.where(np.arange(40) == 7, 3000.0, 1.0), experts - 1
    rest, sinks = summed(np.ones((4, 50, 6)), lambda _: massive, experts)
    np.testing.assert_allclose(rest, 4 * 49)
    assert list(sinks) == [its]

    inputs = Hessians(PlainArithmetic(), experts, 40, hidden_size=8)
    x = np.random.default_rng(1).normal(size=(4000, 40)).astype("f4")
    inputs.add(x, np.arange(4000) % experts)
    factor = inputs.factor(its, np.arange(40), sinks[its])
    cost = inputs.share(its) * cost_of_losing(np.eye(40)[7], factor)
    assert cost == pytest.approx(1.05 * 3000**2 / 49, rel=0.01)  # with the sinks' damping


def test_heavy_tokens_that_do_not_recur_stay_in_the_fisher_information():
    total, rest, sinks = windows_with_a_heavy_first_token(lambda own: own)
    assert not sinks and np.array_equal(rest, total)


def test_one_window_cannot_outweigh_the_rest():
    gradients = np.ones((8, 50, 6))
    gradients[3] = 10
    np.testing.assert_allclose(summed(gradients)[0], (7 + 2) * 50)


def test_a_projection_that_few_windows_reach_keeps_its_information():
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
    slot, budget = Slot("wq", "", "", (64, 1000), 0), RunningBudget(31_064)
    prices = np.array(list(Buckets().prices(slot).values()))
    options = Options(prices, np.outer(costs, priced(ERROR_AT_DEPTH)))
    budget.expect(slot, 1, options)
    depths, size, _ = budget.spend(slot, options)
    assert 31_050 < size <= 31_064
    assert depths[:800].max() <= 5 and depths[800:900].min() >= 1 and not depths[900:].any()


@pytest.mark.parametrize("seed", range(8))
def test_allocation_keeps_to_its_budget_and_is_near_the_best(seed):
    rng, bits = np.random.default_rng(seed), np.array([2.25, 2.5, 3, 3, 3.25, 4.5, 6.5])
    units = [
        Options(bits * size, rng.lognormal() * rng.uniform(1, 1.3, (1, 7)) / 4**bits)
        for size in rng.integers(1, 4, 5) * 400
    ]
    budget = int(sum(unit.prices[0] for unit in units) * rng.uniform(1, 2.5))

    def totals(chosen):
        return np.sum(
            [(u.prices[n], u.losses[0, n]) for u, n in zip(units, chosen, strict=True)], 0
        )

    choices = np.array(list(itertools.product(range(7), repeat=5))).T
    prices, losses = (
        sum(np.ravel(u[k])[n] for u, n in zip(units, choices, strict=True)) for k in (0, 1)
    )
    price, loss = totals(allocate(units, budget))
    assert price <= budget and loss <= 1.25 * losses[prices <= budget].min()


def test_few_tokens_estimate_the_costs_that_many_give():
    rng = np.random.default_rng(0)
    x = (
        rng.normal(size=(8192, 8)) @ rng.normal(size=(8, 256)) + rng.normal(size=(8192, 256))
    ).astype("f4")
    hessians = Hessians(PlainArithmetic(), 1, 256, 256)
    hessians.add(x, np.zeros(len(x), int))
    true, estimate = hessians.factor(0, np.arange(256)).costs, estimated_costs(x[:1024], len(x))
    assert abs(np.log2(estimate / true).mean()) < 0.3 < np.log2(x.var(axis=0) / true).mean() / 4
