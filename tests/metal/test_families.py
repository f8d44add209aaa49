"""The generic families on the Metal back end."""

import mlx.core as mx
import numpy as np
import pytest

import effort
from benchmarks.metal_trace import trace
from effort import store
from effort.backends.metal import selftest
from effort.convert import convert
from effort.families.config import FAMILIES
from effort.runtime import memory
from effort.runtime.metal.route import MetalRoute
from effort.runtime.metal.steps import UnfusedHead
from effort.runtime.model import layers
from effort.runtime.model.meter import Meter
from effort.runtime.model.route import Feed
from effort.runtime.model.styles import STYLES, WRAPPERS
from tests import models, tiny
from tests.metal.rig import REAL_METAL_KERNEL
from tests.metal.sweeps import sweep
from tests.runtime.test_families import TOKENS, large_gemma, logits, planes

pytestmark = pytest.mark.metal

# Every matrix has a bucket's worth of outputs, or it would stay dense.
WIDE = {"num_key_value_heads": 4, "num_attention_heads": 8, "hidden_size": 128}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "logits_scaling": 2.0}
MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
CHANGES = {
    "exaone4": MIXED | {"sliding_window_pattern": 2},
    "gemma3": MIXED,
    "gemma3_text": MIXED,
    "granite": GRANITE,
    "granitemoe": GRANITE,
    "olmo3": MIXED,
    "phi3": {"partial_rotary_factor": 0.5, "sliding_window": 8},
    "qwen3_moe": {"norm_topk_prob": False},
    "qwen3_vl_moe": {"norm_topk_prob": True},
    "smollm3": {"no_rope_layer_interval": 2},
}
REFUSED = {
    "cohere": "LayerNorm",
    "cohere2": "LayerNorm",
    "exaone4": "no norm before",
    "gemma2": "soft cap",
    "gpt2": "learned positions",
    "gpt_oss": "sinks",
    "olmo2": "across the heads",
    "olmo3": "across the heads",
    "olmoe": "across the heads",
    "qwen2_moe": "shared_expert",
    "stablelm": "LayerNorm",
    "starcoder2": "LayerNorm",
}
FUSED = {
    "cohere": "does not know",
    "cohere2": "does not know",
    "exaone4": "does not know",
    "gemma2": "does not know",
    "gpt2": "wte",
    "gpt_oss": "does not know",
    "olmo2": "does not know",
    "olmo3": "does not know",
    "olmoe": "across the heads",
    "qwen2_moe": "shared_expert",
    "stablelm": "LayerNorm",
    "starcoder2": "LayerNorm",
}
FUSED = sorted({*STYLES, *WRAPPERS} - {*FAMILIES, *REFUSED})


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
        prompt = route.prefill(Feed(tokens[:, :34], caches[0]), 1.0, logits=True)
        feeds = [Feed(tokens[:, 34:35], caches[0], meter), Feed(tokens[:, :2], caches[1])]
        results.append((route, np.vstack([prompt, *route.decode(feeds, 1.0)]), meter))
    (route, got, meter), (_, expected, expected_meter) = results
    assert type(route) is MetalRoute, route.describe()
    np.testing.assert_allclose(got, expected, atol=1e-4 * np.abs(expected).max())
    for head in (False, True):
        assert vars(meter.totals(head)) == pytest.approx(vars(expected_meter.totals(head)))
    return route


@sweep("family", FUSED, ["granitemoe"])
def test_a_family_on_the_route(tmp_path, family):
    assert_as_the_graph(converted(tmp_path, family, **CHANGES.get(family, {})))


@pytest.mark.slow
def test_a_head_with_exact_columns(tmp_path):
    def shift(model):
        model.get_input_embeddings().weight.data[:, 3] += 1

    folder = converted(tmp_path, "smollm3", shift, tie_word_embeddings=True)
    assert type(assert_as_the_graph(folder)._spans[-1].following) is UnfusedHead


@sweep("family", ["granitemoe", "gemma3_text"], ["granitemoe"])
def test_a_family_s_steps_compile(tmp_path, monkeypatch, family):
    """The rig cannot run a compiled graph, and a trace runs nothing."""
    monkeypatch.setattr(mx.fast, "metal_kernel", REAL_METAL_KERNEL)
    mx.enable_compile()
    folder = converted(tmp_path, family, **CHANGES[family])
    route, token = effort.load(folder, backend="metal")[0].route, mx.array([[5]])

    def step(traced):
        results = route.decode([Feed(token, route.new_cache()) for _ in range(2)], 0.5)
        assert [each.shape for each in results] == [(1, 320)] * 2
        return traced

    for _ in range(2):
        trace(step, mx.array([[0]]))
    assert route._compiled.cache_info().hits == 1


@sweep("family", list(REFUSED), ["qwen2_moe"])
def test_a_family_with_other_steps_says_which(tmp_path, family):
    folder = converted(tmp_path, family, **CHANGES.get(family, {}))
    model, _ = effort.load(folder, backend="metal")
    assert REFUSED[family] in model.route.describe()


@pytest.mark.slow
def test_a_table_for_each_layer_stays_on_the_disk(tmp_path):
    changes = {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0, 0.0], **MIXED}
    folder = converted(tmp_path, "gemma3n_text", **changes)
    model, opened = effort.load(folder, backend="reference")[0], store.open_store(folder)
    (table,) = (m.weight for m in model.modules() if type(getattr(m, "weight", 0)) is np.memmap)
    stored = sum(tensor.spec.nbytes for tensor in opened.tensors.values())
    assert memory.needed(opened, None) == stored - table.nbytes
    assert models.kl(tiny.logits_of(folder, TOKENS[:, :4]), logits(model, TOKENS[:, :4])) < 0.004


@pytest.mark.slow
def test_gemma_with_activations_past_fp16(tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "on_gpu", lambda: True)
    source = large_gemma(tmp_path)
    want, (model, _) = tiny.logits_of(source, TOKENS), effort.load(planes(source), backend="metal")
    cache = model.make_cache()
    assert models.kl(want[:, :39], logits(model, TOKENS[:, :39], cache=cache)) < 0.004
    assert models.kl(want[:, 39:], logits(model, TOKENS[:, 39:], cache=cache)) < 0.004
