"""A Planes model's blocks as one program, against the same model through mlx-lm's graph."""

import copy
import functools
import itertools

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import cache as caches

import effort
from effort.backends.cpu.native import Kernel
from effort.backends.cpu.pool import POOL
from effort.convert import convert
from effort.runtime.cpu import fused
from effort.runtime.model.meter import Meter
from tests import models

TOKENS = np.random.default_rng(0).integers(3, 320, (1, 300))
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
    seen, run = [], fused.Runner.run
    monkeypatch.setattr(fused.Runner, "run", lambda *args: seen.append(len(args[2])) or run(*args))
    return seen


def in_steps(model, lengths, cache=None, start=0):
    cache, edges = cache or caches.make_prompt_cache(model), start + np.cumsum([0, *lengths])
    steps = itertools.pairwise(edges)
    return np.hstack([np.array(model(mx.array(TOKENS[:, a:b]), cache)) for a, b in steps])


@pytest.mark.parametrize("name", VARIANTS)
def test_prompts_replies_and_drafts_give_the_logits_of_transformers(folder_of, passes, name):
    model, _ = effort.load(folder_of(name), backend="cpu")
    lengths = [5, 1, 1, 3, 1, 270, 1, 1, 4]
    got = in_steps(model, lengths)
    want = models.logits_of(folder_of(name), TOKENS[:, : sum(lengths)])
    assert max(models.kl(want[:, t], got[:, t]) for t in range(sum(lengths))) < 0.004
    assert passes == (lengths[:5] if name == "window" else lengths)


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


def test_a_changed_weight_and_a_batch_go_through_the_graph(folder_of, passes):
    model, _ = effort.load(folder_of("mistral"), backend="cpu")
    alone = np.array(model(mx.array(TOKENS[:, :9])))
    batch = np.array(model(mx.array(TOKENS[0, :18].reshape(2, 9))))
    np.testing.assert_allclose(batch[:1], alone, atol=0.02)
    model.model.norm.weight = model.model.norm.weight * 2
    np.testing.assert_allclose(np.array(model(mx.array(TOKENS[:, :9]))), 2 * alone, atol=0.04)
    assert passes == [9]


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
