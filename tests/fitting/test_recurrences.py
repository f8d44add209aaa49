"""The fit's linear attention and Mamba layers, against mlx-lm's."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import bailing_moe_linear, gated_delta, jamba, llama, mamba

from effort.quantize import recurrences, substitutes

TOKENS = 19  # past the first stored state


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [mx.array(rng.standard_normal(shape, np.float32) / 2) for shape in shapes]


def with_gradients(function, given):
    outputs, gradients = mx.vjp(function, given, normal(function(*given).shape))
    return [np.array(each) for each in outputs + gradients]


def assert_same(ours, theirs):
    for got, want in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max())


def delta_rule(q, k, v, a, b):
    ones = mx.ones(a.shape[2:])
    return gated_delta.gated_delta_update(q, k, v, a, b, -ones, ones, use_kernel=False)[0]


def linear_attention(q, k, v):
    return bailing_moe_linear.recurrent_gla(q=q, k=k, v=v, g=-mx.arange(3) / 4, scale=0.3)[0]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (delta_rule, [(2, TOKENS, *s) for s in ((2, 6), (2, 6), (4, 5), (4,), (4,))]),
        (delta_rule, [(2, TOKENS, *s) for s in ((2, 6), (2, 6), (2, 5), (2, 6), (2,))]),
        (linear_attention, [(2, 3, TOKENS, 4)] * 3),
    ],
    ids=["a gate for each head", "a gate for each key", "no delta rule"],
)
def test_linear_attention_and_its_gradient_are_mlx_lms(function, shapes):
    with substitutes.installed(mx.cpu):
        ours = with_gradients(function, normal(*shapes))
    assert_same(ours, with_gradients(function, normal(*shapes)))


class Settings:
    hidden_size, intermediate_size, mamba_expand = 8, 16, 2
    state_size = mamba_d_state = conv_kernel = mamba_d_conv = time_step_rank = mamba_dt_rank = 4
    use_conv_bias = mamba_conv_bias = use_bias = mamba_proj_bias = use_bcdt_rms = True
    mixer_rms_eps = rms_norm_eps = 1e-6


@pytest.mark.parametrize("kind", [mamba.MambaBlock, jamba.JambaMambaMixer])
def test_a_mamba_layer_and_its_gradient_are_mlx_lms(kind):
    mx.random.seed(0)
    mixer, x = kind(Settings), normal((2, TOKENS, 8))
    theirs = with_gradients(lambda x: mixer(x, None), x)
    recurrences.replace_mixers(mixer)
    assert "_process_sequence" in vars(mixer)
    assert_same(with_gradients(lambda x: mixer(x, None), x), theirs)


def test_the_backward_pass_holds_fewer_states_than_half_the_tokens():
    given = normal(*[(1, 192, 1, 256)] * 3, (1, 192, 1), (1, 192, 1))
    given[1], state_bytes = given[1] / 16, 4 * 256 * 256
    mx.eval(given)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    tracemalloc.start()
    with substitutes.installed(mx.cpu):
        with_gradients(delta_rule, given)
    in_numpy = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert in_numpy + mx.get_peak_memory() - before < 96 * state_bytes


def test_another_thread_keeps_mlxs_own_functions():
    def result_type():
        with mx.stream(mx.new_stream(mx.cpu)):
            return llama.swiglu(*[mx.array([1.0], mx.float16)] * 2).dtype

    with substitutes.installed(mx.cpu), ThreadPoolExecutor(1) as other:
        assert (result_type(), other.submit(result_type).result()) == (mx.float32, mx.float16)
