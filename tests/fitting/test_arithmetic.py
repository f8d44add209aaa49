"""The heavy steps of a fit: each kernel and MLX operation beside its NumPy twin."""

import functools

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import activations, llama
from scipy.linalg import hadamard

from effort.backends.cpu import dots, native
from effort.backends.cpu.fitting import gram, products, rope
from effort.errors import NonFiniteError
from effort.formats import planes
from effort.formats.fitted import ERROR_AT_DEPTH
from effort.quantize import attention, ldlq, substitutes
from effort.quantize.arithmetic import CpuArithmetic, PlainArithmetic
from effort.quantize.hessian import Hessians
from tests import cases
from tests.cpu.test_targets import four_ways, pretend, runs_here

PLAIN = PlainArithmetic()


def correlated(tokens, inputs, seed=0):
    rng = np.random.default_rng(seed)
    mixed = rng.normal(size=(tokens, 8)) @ rng.normal(size=(8, inputs))
    return ((mixed + rng.normal(size=mixed.shape)) * rng.lognormal(size=inputs)).astype("f4")


WITHOUT_VNNI = [cpu for cpu in ("haswell", "skylake-avx512") if runs_here(cpu)]


@pytest.fixture(params=[*["vnni"] * runs_here("haswell"), *WITHOUT_VNNI, "planes"])
def kernel(request, monkeypatch):
    if request.param == "planes":
        monkeypatch.setattr(products, "runs_here", lambda: False)
    elif request.param in WITHOUT_VNNI:
        pretend(monkeypatch, request.param)
    elif not native.target().has_vnni:  # its one instruction is spelled out
        spelled = products.VNNI._replace(dots=dots.VNNI._replace(add=four_ways))
        monkeypatch.setattr(products, "_tiling", lambda: spelled)
        own = native.target()._replace(cpu="x86-64-v3")  # compiled code is kept by its target
        monkeypatch.setattr(native, "target", lambda: own)
    return request.param


def assert_near(got, want, kernel):
    """Without VNNI the weights have 7 bits, where the others' have 8."""
    tolerance = 0.02 if kernel in WITHOUT_VNNI else 0.01
    assert np.linalg.norm(got - want) < tolerance * np.linalg.norm(want)


@pytest.fixture(params=["here", *WITHOUT_VNNI])
def step(request, monkeypatch):
    """Of a narrowed input, as a share of its largest value."""
    if request.param != "here":
        pretend(monkeypatch, request.param)
    return 1 / gram.largest()


@pytest.mark.parametrize(("tokens", "inputs"), [(130, 7), (130, 300), (9000, 40)])
def test_hessians_are_those_of_the_inputs(step, tokens, inputs):
    arithmetic, x, rng = CpuArithmetic(), correlated(tokens, inputs), np.random.default_rng(0)
    x[:, 3], x[:, 4], x[:, 5] = 0, 1, -1  # the last two give the largest sums
    order, shares = rng.permutation(inputs), np.where(np.arange(tokens) == 9, 0.5, 1)
    pieces = np.split(np.arange(tokens), [1, *range(67, tokens, 512)])
    blocks = [arithmetic.narrow(x[piece], shares[piece]) for piece in pieces]
    got, x = arithmetic.gram(blocks, order), x * shares[:, None]
    true = x[:, order].T @ x[:, order]
    scale = np.sqrt(np.outer(true.diagonal(), true.diagonal())) + 1e-9
    assert np.abs(np.triu((got - PLAIN.gram(blocks, order)) / scale)).max() < 1e-5
    assert np.abs(np.triu((got - true) / scale)).max() < 0.6 * step
    np.testing.assert_allclose(sum(b.squares for b in blocks)[order], true.diagonal(), rtol=1e-4)


def test_feedback_in_bytes_is_that_in_fp32_though_some_columns_are_loud(step):
    rng, columns = np.random.default_rng(0), 2 * ldlq.RUN_COLUMNS + 75
    costs = rng.lognormal(0, 0.5, columns)
    costs[[300, -1]] = 1e6
    feedback = (rng.normal(0, 0.02, (columns, columns)) * np.sqrt(costs)).astype("f4")
    errors = rng.uniform(-1, 1, (columns, 128)).astype("f4")
    carry, quiet = CpuArithmetic().carrier(costs), errors * (costs < 1e6)[:, None]
    for run in (slice(*ends) for ends in ldlq.runs(columns)):
        missed = carry(feedback, errors, run) - ldlq.carried(feedback, errors, run)
        most = 2 * step * np.linalg.norm(ldlq.carried(feedback, quiet, run))
        assert np.linalg.norm(missed) <= most


@pytest.mark.parametrize("dtype", cases.DTYPES)
def test_passes_over_weights_are_numpys(dtype):
    band, levels = cases.weights("random", (70, 272), dtype), np.linspace(1, 2, 70, dtype="f4")

    def steps(a):
        sizes = *a.row_sizes(band), a.column_energies(band, levels)
        return *sizes, a.rotated(band, levels), a.transposed(band)

    for got, want in zip(steps(CpuArithmetic()), steps(PLAIN), strict=True):
        assert np.linalg.norm(got - want) < 1e-5 * np.linalg.norm(want)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_pass_finds_weights_that_are_not_finite(bad):
    band = np.ones((3, 32), np.float16)
    band[1, 4] = bad
    assert not CpuArithmetic().row_sizes(band)[1] < 65520


@pytest.mark.parametrize("most", [0, 8])
def test_packing_is_numpys(most):
    rng = np.random.default_rng(0)
    codes, scales = (rng.integers(0, 256, (50, width), "u1") for width in (192, 3))
    given = codes, scales, rng.integers(0, most + 1, 50, "u1"), np.ones(192, "u1")
    cases.assert_same_bytes(CpuArithmetic().pack_buckets(*given), PLAIN.pack_buckets(*given))


@pytest.mark.parametrize("dtype", cases.DTYPES)
def test_products(kernel, dtype):
    weights, x = cases.weights("random", (70, 50), dtype), correlated(20, 50)
    want = PLAIN.hold(weights)(x)
    assert_near(CpuArithmetic().hold(weights)(x), want, kernel)


def test_no_sum_overflows_where_an_input_is_parallel_to_the_weights(kernel):
    """Rotated, the first rows are flat, or all in one lane of a 16-bit total."""
    lane = np.arange(64) % 4 < 2
    weights = np.vstack([np.ones(64), lane, -1.0 * ~lane, np.eye(64)[:1]]) * 64
    weights = (weights * planes.SIGNS @ hadamard(64)).astype("f4")
    weights = np.vstack([weights, np.abs(weights).sum(axis=0).max() - np.abs(weights).sum(axis=0)])
    got, want = CpuArithmetic().hold(weights)(weights), weights @ weights.T
    assert_near(got[:4, :4], want[:4, :4], kernel)


def test_a_loud_input_with_small_weights_drowns_no_other(kernel):
    weights, x = cases.weights("random", (130, 300), "fp32").copy(), correlated(101, 300)
    weights[:, 7] /= 1000
    x[:, 7] *= 1000
    weights[:, 9] = weights[5] = x[3] = 0
    got = CpuArithmetic().hold(weights)(x)
    assert_near(got, x @ weights.T, kernel)
    assert not got[3].any()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_products_hide_nothing_that_is_not_finite(kernel, bad):
    weights, x = cases.weights("random", (64, 200), "fp32").copy(), correlated(20, 200)
    x[4, 70] = bad
    finite = np.isfinite(CpuArithmetic().hold(weights)(x))
    assert not finite[4].any() and np.delete(finite, 4, axis=0).all()
    weights[3, 199] = bad
    with pytest.raises(NonFiniteError):
        CpuArithmetic().hold(weights)


def coded(arithmetic, weights, *given):
    return arithmetic.code_buckets(weights.copy(), weights / 16, *given)


@pytest.mark.parametrize("is_across", [False, True])
def test_the_coding_kernel_is_its_twin(is_across):
    rng = np.random.default_rng(0)
    weights = rng.normal(0, 0.03, (27, 640)).astype("f4")
    weights[-1, :64] = 0
    feedback = rng.normal(0, 0.1, (40, 40)).astype("f4")[:27, :27]
    depths = np.arange(27, dtype="u1") % 9
    across = (rng.normal(0, 0.05, (10, 64, 64)) + np.diag(0.3 + rng.random(64))).astype("f4")
    given = feedback, depths, across if is_across else None
    got, want = (coded(a, weights, *given) for a in (CpuArithmetic(), PLAIN))
    for ours, twin in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, twin, rtol=1e-3, atol=1e-6)


def test_each_column_hears_of_every_later_error_across_blocks_and_runs():
    rng, columns = np.random.default_rng(0), ldlq.RUN_COLUMNS + 128 + 9
    weights = rng.normal(size=(columns, 64)).astype("f4")
    feedback = rng.normal(0, 0.1, (columns, columns)).astype("f4")

    def code(block):
        errors, *_, losses = PLAIN.code_buckets(*block[1:4], np.zeros(len(block.inputs), "u1"))
        return ldlq.Coded(errors, losses, 0)

    factor = ldlq.Factor(np.arange(columns), feedback, np.ones(columns))
    losses = np.concatenate(ldlq.ldlq(weights, slice(0, 64), factor, 128, code)[0])
    targets = weights + np.triu(feedback, 1) @ weights  # at no bits, an error is the weight itself
    np.testing.assert_allclose(losses[:, 0], np.square(targets).sum(axis=1), rtol=1e-4)


def test_the_table_of_errors_is_what_coding_gives():
    weights = np.random.default_rng(0).normal(size=(9, 64 * 400)).astype("f4")
    *_, losses = coded(CpuArithmetic(), weights, np.zeros((9, 9), "f4"), np.arange(9, dtype="u1"))
    np.testing.assert_allclose(losses.mean(axis=1) / 64 / (17 / 16) ** 2, ERROR_AT_DEPTH, rtol=0.05)


def test_an_expert_that_no_token_reached_gets_its_layers_inputs():
    inputs, x = Hessians(PLAIN, 3, 24, hidden_size=24), correlated(400, 24)
    inputs.add(x, np.arange(400) % 2)
    reached, unreached = (inputs.factor(n, np.arange(24)) for n in (0, 2))
    costs = [factor.costs[np.argsort(factor.order)] for factor in (reached, unreached)]
    assert np.abs(np.log2(costs[1] / costs[0])).mean() < 0.5
    assert inputs.share(2) > inputs.share(0) / 3


def test_swiglu_and_its_gradient_are_mlx_lms():
    keys, own = mx.random.split(mx.random.key(0), 3), activations.swiglu
    gate, x, weighing = (mx.random.normal((3, 12001), key=key) for key in keys)
    with substitutes.installed(mx.cpu):
        assert llama.swiglu is not own
        ours = mx.vjp(llama.swiglu, [gate * 30, x], [weighing])
    assert llama.swiglu is own
    theirs = mx.vjp(own, [gate * 30, x], [weighing])
    for got, want in zip(ours[0] + ours[1], theirs[0] + theirs[1], strict=True):
        np.testing.assert_allclose(np.array(got), np.array(want), rtol=1e-5, atol=5e-5)


@pytest.mark.parametrize("mask", ["causal", None, "window", "added"])
def test_attention_and_its_gradient_are_mlxs(mask):
    keys = mx.random.split(mx.random.key(0), 6)
    shapes = (2, 4, 130, 4), (2, 2, 130, 4), (2, 2, 130, 4), (130, 130), (2, 4, 130, 4), (4,)
    *given, weighing, sinks = (
        mx.random.normal(s, key=k) for s, k in zip(shapes, keys, strict=True)
    )
    window = mx.array(np.tri(130, dtype=bool) & ~np.tri(130, k=-9, dtype=bool))

    def through(attend):
        def weighed(q, k, v, added):
            chosen = {"window": window, "added": added}.get(mask, mask)
            return attend(q, k, v, scale=0.7, mask=chosen, sinks=None if mask else sinks)

        outputs, gradients = mx.vjp(weighed, given, [weighing])
        return outputs + gradients

    ours, theirs = through(attention.attend), through(mx.fast.scaled_dot_product_attention)
    for got, want in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(np.array(got), np.array(want), atol=2e-5)


@pytest.mark.parametrize(
    ("dims", "changes"),
    [
        (64, {}),
        (64, {"base": None, "freqs": mx.arange(1.0, 33), "offset": 5, "scale": 0.5}),
        (64, {"traditional": True}),
        (32, {}),
    ],
)
def test_rope_and_its_gradient_are_mlxs(dims, changes):
    options = {"traditional": False, "base": 1e4, "scale": 1.0, "offset": 0} | changes
    keys = mx.random.split(mx.random.key(0))
    x, weighing = (mx.random.normal((2, 9, 3, 64), key=key).swapaxes(1, 2) for key in keys)
    ours, theirs = (
        mx.vjp(functools.partial(turn, dims=dims, **options), [x], [weighing])
        for turn in (rope.rope, mx.fast.rope)
    )
    np.testing.assert_allclose(np.array(ours), np.array(theirs), atol=1e-5)
