"""The generic families on the Metal back end."""

import mlx.core as mx
import numpy as np
import pytest

import effort
from effort.backends.metal import selftest
from effort.convert import convert
from effort.runtime.metal.route import MetalRoute
from effort.runtime.metal.steps import UnfusedHead
from effort.runtime.model import layers
from effort.runtime.model.meter import Meter
from effort.runtime.model.route import Feed
from tests import models, tiny
from tests.metal.sweeps import sweep
from tests.runtime.test_families import TOKENS, large_gemma, logits, planes

pytestmark = pytest.mark.metal

# Every matrix has a bucket's worth of outputs, or it would stay dense.
WIDE = {"num_key_value_heads": 4, "num_attention_heads": 8, "hidden_size": 128}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "logits_scaling": 2.0}
FUSED = {
    "ernie4_5": {},
    "gemma": {},
    "gemma3": {"layer_types": ["sliding_attention", "full_attention"]},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"]},
    "glm": {},
    "glm4": {},
    "granite": GRANITE,
    "granitemoe": GRANITE,
    "helium": {},
    "phi3": {"sliding_window": 8},
    "qwen3_moe": {"norm_topk_prob": False},
    "seed_oss": {},
    "smollm3": {"no_rope_layer_interval": 2},
}
REFUSED = {
    "cohere": "does not know",
    "gemma2": "does not know",
    "gpt_oss": "does not know",
    "olmo2": "does not know",
    "olmoe": "across the heads",
    "qwen2_moe": "shared_expert",
    "stablelm": "LayerNorm",
}


@pytest.fixture(autouse=True)
def without_the_self_test(monkeypatch):
    monkeypatch.setattr(selftest, "check_kernels", lambda fmt: None)  # test_guard.py runs it


def converted(folder, family, edit=lambda model: None, **changes):
    model = tiny.build(tiny.config_of(family, 2, **WIDE | changes))
    edit(model)
    model.save_pretrained(folder)
    models.save_tokenizer(folder)
    convert(folder, folder, planes=True, backend="reference", quiet=True)
    return folder


def assert_as_the_graph(folder):
    """A prompt past any window, and then two sequences in one step."""
    results = []
    for backend in ("metal", "reference"):
        route, meter = effort.load(folder, backend=backend)[0].route, Meter()
        caches, tokens = [route.new_cache() for _ in range(2)], mx.array(TOKENS)
        prompt = route.read(Feed(tokens[:, :34], caches[0]), 1.0, logits=True)
        feeds = [Feed(tokens[:, 34:35], caches[0], meter), Feed(tokens[:, :2], caches[1])]
        results.append((route, np.vstack([prompt, *route.reply(feeds, 1.0)]), meter))
    (route, got, meter), (_, expected, expected_meter) = results
    assert type(route) is MetalRoute, route.describe()
    np.testing.assert_allclose(got, expected, atol=1e-4 * np.abs(expected).max())
    for head in (False, True):
        assert vars(meter.totals(head)) == pytest.approx(vars(expected_meter.totals(head)))
    return route


@sweep("family", list(FUSED), ["granitemoe"])
def test_a_family_on_the_route(tmp_path, family):
    assert_as_the_graph(converted(tmp_path, family, **FUSED[family]))


@pytest.mark.slow
def test_a_head_with_exact_columns(tmp_path):
    def shift(model):
        model.get_input_embeddings().weight.data[:, 3] += 1

    folder = converted(tmp_path, "smollm3", shift, tie_word_embeddings=True)
    assert type(assert_as_the_graph(folder)._spans[-1].following) is UnfusedHead


@sweep("family", list(REFUSED), ["qwen2_moe"])
def test_a_family_with_other_steps_says_which(tmp_path, family):
    model, _ = effort.load(converted(tmp_path, family), backend="metal")
    assert REFUSED[family] in model.route.describe()


@pytest.mark.slow
def test_gemma_with_activations_past_fp16(tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "on_gpu", lambda: True)
    source = large_gemma(tmp_path)
    want, (model, _) = tiny.logits_of(source, TOKENS), effort.load(planes(source), backend="metal")
    cache = model.make_cache()
    assert models.kl(want[:, :39], logits(model, TOKENS[:, :39], cache=cache)) < 0.004
    assert models.kl(want[:, 39:], logits(model, TOKENS[:, 39:], cache=cache)) < 0.004
