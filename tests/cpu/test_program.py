"""The CPU's program, against transformers and against the same model through mlx-lm's graph."""

import copy
import functools
import itertools

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models import cache as caches
from mlx_lm.tuner.utils import linear_to_lora_layers

import effort
from effort.backends.cpu.flow import Rows
from effort.backends.cpu.layers import experts
from effort.backends.cpu.native import Kernel
from effort.backends.cpu.pool import POOL
from effort.convert import convert
from effort.families.config import FULL, SLIDING
from effort.runtime import loading
from effort.runtime.cpu.route import ProgramRoute
from effort.runtime.model import styles
from effort.runtime.model.graph_route import GraphRoute
from effort.runtime.model.meter import Meter
from effort.runtime.model.route import Feed
from tests import models, tiny

TOKENS = np.random.default_rng(0).integers(3, 320, (1, 700))
ROPE = {
    "rope_type": "yarn",
    "rope_theta": 5e4,
    "factor": 4.0,
    "original_max_position_embeddings": 8,
}
VARIANTS = {
    "mistral": ("mistral", {"sliding_window": None}),
    "window": ("mistral", {"sliding_window": 12}),
    "qwen2": ("qwen2", {"head_dim": 24, "intermediate_size": 2100, "tie_word_embeddings": True}),
    "mixtral": ("mixtral", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "ministral3": ("ministral3", {"rope_parameters": ROPE | {"llama_4_scaling_beta": 0.3}}),
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def made(name):
        family, changes = VARIANTS[name]
        folder = models.save(tmp_path_factory.mktemp(name), family, **changes)
        convert(folder, folder, planes=True, quiet=True)
        return folder

    return made


@pytest.fixture
def passes(monkeypatch):
    """The length of each pass that the program took."""
    seen, run = [], ProgramRoute._alone
    monkeypatch.setattr(ProgramRoute, "_alone", lambda *a: seen.append(len(a[1])) or run(*a))
    return seen


def in_steps(model, lengths, cache=None, start=0):
    cache, edges = cache or caches.make_prompt_cache(model), start + np.cumsum([0, *lengths])
    steps = itertools.pairwise(edges)
    return np.hstack([np.array(model(mx.array(TOKENS[:, a:b]), cache)) for a, b in steps])


@pytest.mark.parametrize("name", sorted(VARIANTS.keys() - {"mixtral"}))
def test_prompts_replies_and_drafts_give_the_logits_of_transformers(folder_of, passes, name):
    model, _ = effort.load(folder_of(name), backend="cpu")
    lengths = [5, 1, 1, 3, 1, 270, 1, 1, 4, 40, 1]
    got = in_steps(model, lengths)
    want = models.logits_of(folder_of(name), TOKENS[:, : sum(lengths)])
    assert max(models.kl(want[:, t], got[:, t]) for t in range(sum(lengths))) < 0.004
    assert passes == lengths


def test_it_reads_the_rows_that_the_reference_reads(folder_of, passes):
    results = []
    for backend in ("cpu", "reference"):
        model, _ = effort.load(folder_of("qwen3"), 0.6, backend=backend)
        model.dial.meter = Meter()
        results.append((in_steps(model, [18, 1, 1]), model.dial.meter.totals()))
    (got, ours), (want, theirs) = results
    assert len(passes) == 3 and models.kl(want, got) < 0.001
    assert ours.weights == theirs.weights
    assert ours.bytes_read == pytest.approx(theirs.bytes_read, rel=0.002)


def test_writing_in_place_never_changes_a_copy_of_the_cache(folder_of):
    model, _ = effort.load(folder_of("mistral"), backend="cpu")
    cache = caches.make_prompt_cache(model)
    in_steps(model, [6, 1], cache)
    saved, twin = copy.deepcopy(cache), copy.deepcopy(cache)
    want = in_steps(model, [1, 1], cache, start=7)

    in_steps(model, [1, 1], twin, start=50)  # the copy goes its own way
    np.testing.assert_array_equal(
        np.array(cache[0].keys)[:, :, :7], np.array(twin[0].keys)[:, :, :7]
    )
    assert (np.array(cache[0].keys)[:, :, 7] != np.array(twin[0].keys)[:, :, 7]).any()
    caches.trim_prompt_cache(cache, 5)  # and so does the original, from further back
    in_steps(model, [1, 1], cache, start=90)
    np.testing.assert_array_equal(in_steps(model, [1, 1], saved, start=7), want)


def test_a_batch_and_a_changed_weight_stay_in_the_program(folder_of, passes):
    model, _ = effort.load(folder_of("mistral"), backend="cpu")
    alone = np.array(model(mx.array(TOKENS[:, :9])))
    np.testing.assert_array_equal(
        np.array(model(mx.array(TOKENS[0, :18].reshape(2, 9))))[:1], alone
    )
    model.model.norm.weight = model.model.norm.weight * 2
    np.testing.assert_allclose(np.array(model(mx.array(TOKENS[:, :9]))), 2 * alone, atol=1e-5)
    assert passes == [9] * 4


def by_both_routes(model, lengths=(3, 1, 20, 1, 1)):
    assert isinstance(model.route, ProgramRoute), model.route.describe()
    ours = in_steps(model, lengths)
    model.choose_route(lambda model: GraphRoute(model, "the test says so"))
    return ours, in_steps(model, lengths)


def adapt(model):
    linear_to_lora_layers(model, 2, {"rank": 3, "scale": 2.0, "dropout": 0.0})
    rng = np.random.default_rng(0)
    factors = [(n, p.shape) for n, p in tree_flatten(model.parameters()) if ".lora_" in n]
    model.load_weights([(n, mx.array(rng.normal(0, 0.1, s))) for n, s in factors], strict=False)


MIXED = {"layer_types": [SLIDING, FULL]}
OPTIONS = {
    "cohere": {"use_qk_norm": True, "logit_scale": 0.5},
    "cohere2": MIXED,
    "exaone4": MIXED | {"sliding_window_pattern": 2},
    "gemma2": {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3": MIXED,
    "gemma3_text": MIXED,
    "granite": {"embedding_multiplier": 3.0, "logits_scaling": 0.5, "residual_multiplier": 0.4},
    "granitemoe": {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "attention_multiplier": 0.1},
    "olmo3": MIXED,
    "phi3": {"partial_rotary_factor": 0.5, "sliding_window": 8},
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen3_vl_moe": {"norm_topk_prob": True},
    "smollm3": {"no_rope_layer_interval": 2},
    "stablelm": {"use_parallel_residual": True},
}
BUILT_IN = {"llama", "qwen2", "qwen3"}  # the styles of the models inside wrappers


@pytest.mark.parametrize("family", sorted({*styles.STYLES, *styles.WRAPPERS} - BUILT_IN))
def test_each_style_does_what_its_graph_does(tmp_path, family):
    tiny.build(tiny.config_of(family, 2, **OPTIONS.get(family, {}))).save_pretrained(tmp_path)
    models.save_tokenizer(tmp_path)
    ours, theirs = by_both_routes(loading.load_dense(tmp_path)[0])
    np.testing.assert_allclose(ours, theirs, atol=5e-5)


@pytest.mark.parametrize("name", ["qwen2", "mixtral"])
def test_an_adapter_stays_in_the_program(folder_of, name):
    model, _ = effort.load(folder_of(name), backend="cpu")
    plain = in_steps(model, [26])
    adapt(model)
    ours, theirs = by_both_routes(model)
    assert models.kl(theirs, ours) < 1e-5 < 0.01 < models.kl(theirs, plain)


def test_a_model_that_it_does_not_know_says_why(folder_of):
    model, _ = effort.load(folder_of("mistral"), backend="cpu")
    model.layers[1].self_attn.gain = mx.ones(1)
    model.choose_route(model._choose)
    assert "no step for its gain" in model.route.describe()


def test_a_router_names_different_experts_whatever_its_logits():
    logits = np.array([[np.nan] * 4, [-np.inf] * 4, [np.inf, np.nan, 0, np.inf]], np.float32)
    chosen, shares = np.zeros((3, 3), np.int32), np.zeros((3, 3), np.float32)
    for token in range(3):
        experts.choose(Rows.of(logits), 4, 3, 1, chosen, shares).run(token)
    assert chosen.tolist() == [[0, 1, 2], [0, 1, 2], [0, 3, 2]]


def test_a_window_keeps_a_ring_of_bounded_size(folder_of):
    model, _ = effort.load(folder_of("window"), backend="cpu")
    route, want = model.route, models.logits_of(folder_of("window"), TOKENS)[0]
    cache = route.new_cache()
    got = route.prefill(Feed(mx.array(TOKENS[:, :690]), cache), 1.0, logits=True)
    assert cache.nbytes == route.cache_bytes(690) == route.cache_bytes(10**6)
    (last,) = route.decode([Feed(mx.array(TOKENS[:, 690:]), cache.copy())], 1.0)
    assert max(map(models.kl, want, np.vstack([got, last]))) < 0.004


@pytest.mark.parametrize("share", [1.0, 0.5])
@pytest.mark.parametrize("kind", [{"planes": True}, {"q8": True}], ids=str)
def test_a_sequence_gets_the_same_logits_in_any_company(folder_of, out, kind, share):
    convert(folder_of("mixtral"), out, quiet=True, **kind)
    route = effort.load(out, backend="cpu")[0].route
    feeds = []
    for start, length in enumerate([1, 1, 3, 1, 5, 1, 1, 1, 1, 4, 1]):
        cache = route.new_cache()
        route.prefill(Feed(mx.array(TOKENS[:, start : 3 * start + 1]), cache), 1.0)
        feeds.append(Feed(mx.array(TOKENS[:, 50 + start :][:, :length]), cache, Meter()))
    alone = [feed._replace(cache=feed.cache.copy(), meter=Meter()) for feed in feeds]
    for got, feed, twin in zip(route.decode(feeds, share), feeds, alone, strict=True):
        one_by_one = [
            route.decode([twin._replace(tokens=t)], share)[0] for t in twin.tokens.T[:, None]
        ]
        np.testing.assert_array_equal(got, np.vstack(one_by_one))
        assert feed.meter.share == pytest.approx(twin.meter.share)


@pytest.mark.parametrize("kind", ["planes", "q8"])
def test_after_warming_up_at_a_low_effort_a_prompt_binds_no_new_kernel(
    source, out, monkeypatch, kind
):
    convert(source, out, quiet=True, **{kind: True})
    model, _ = effort.load(out, 0.5, backend="cpu", threads=1)
    bound, bind = set(), Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda k, *a, **s: bound.add(k) or bind(k, *a, **s))
    counts, run = set(), POOL.run
    monkeypatch.setattr(
        POOL, "run", lambda program, threads: counts.add(threads) or run(program, threads)
    )
    model.warm_up(print)
    warm, cache = set(bound), caches.make_prompt_cache(model)
    model.prefill(TOKENS[0, :40].tolist(), cache)
    in_steps(model, [1, 3], cache)
    assert bound == warm and counts == {1}
