"""The generator that `generate`, `chat` and `serve` share."""

import dataclasses
import math

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.models import cache as caches

import effort
from effort.convert import convert
from effort.errors import EffortError
from effort.runtime.engine import prompts
from effort.runtime.engine.generation import Generator, Listener, Settings
from effort.runtime.engine.prompts import PromptCache
from effort.runtime.engine.sampling import Sampling
from effort.runtime.model.graph_route import KVQuantization
from tests import models

END = 2
PROMPT = list(range(40, 60))
GREEDY = Sampling(logit_bias={END: -100})


@pytest.fixture(scope="module")
def loaded(buckets):
    return effort.load(buckets, threads=1)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """Its cache can be rewound only until it holds 30 tokens."""
    folder = models.save(tmp_path_factory.mktemp("windowed"), sliding_window=30)
    convert(folder, folder, q8=True, quiet=True)
    return effort.load(folder, threads=1)


@pytest.fixture(scope="module")
def wide_heads(tmp_path_factory):
    """Wide enough for a quantized cache."""
    folder = models.save(tmp_path_factory.mktemp("wide"), "llama", head_dim=32)
    convert(folder, folder, q8=True, quiet=True)
    return effort.load(folder, threads=1)


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    """One of its layers keeps a state, which cannot be rewound."""
    layers = {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
    folder = models.save(tmp_path_factory.mktemp("recurrent"), "lfm2", **layers)
    convert(folder, folder, planes=True, quiet=True)
    return effort.load(folder, threads=1)


class Recorder(Listener):
    def __init__(self, patience=math.inf):
        self.scores, self.patience = [], patience

    def step(self, step):
        self.scores.append(step.score)
        self.halted = len(self.scores) >= self.patience


def reply(generator, prompt=PROMPT, level=1.0, count=24, sampling=GREEDY, listener=None):
    listener = listener or Recorder()
    settings = Settings(level, count, sampling, draft_tokens=3, top_logprobs=2)
    outcome = generator.reply(prompt, settings, listener)
    return listener.scores, outcome


def tokens(*arguments, **settings):
    return [score.token for score in reply(*arguments, **settings)[0]]


def test_greedy_tokens_are_mlx_lms(loaded):
    model, tokenizer = loaded

    def allowed(_, logits):
        ids = mx.arange(logits.shape[-1])
        return mx.where((ids == END) | (ids >= tokenizer.token_count), -mx.inf, logits)

    steps = generate_step(mx.array(PROMPT), model, max_tokens=24, logits_processors=[allowed])
    assert tokens(Generator(*loaded, None)) == [token for token, _ in steps]


@pytest.mark.parametrize("prompt_effort", [1.0, 0.3])
def test_the_prompt_has_an_effort_of_its_own(loaded, prompt_effort):
    model, cache = loaded[0], caches.make_prompt_cache(loaded[0])
    with model.dial.turned(prompt_effort):
        model(mx.array([PROMPT[:-1]]), cache=cache)
    with model.dial.turned(0.5):
        logits = model(mx.array([PROMPT[-1:]]), cache=cache)[0, 0]
    generator = Generator(*loaded, None, prompt_effort)
    (first,), outcome = reply(generator, level=0.5, count=1, sampling=Sampling())
    assert first.logprob == pytest.approx(
        (logits - mx.logsumexp(logits))[first.token].item(), abs=0.02
    )
    assert 0.5 <= outcome.share_read < 0.55


@pytest.mark.parametrize(
    ("model", "kv"),
    [
        ("loaded", None),
        ("windowed", None),
        ("recurrent", None),
        ("wide_heads", KVQuantization(8, 32, 20)),
    ],
)
def test_a_cached_prompt_never_changes_a_bit(request, monkeypatch, model, kv):
    """Chats that branch, repeat and are abandoned, in pieces made small."""
    monkeypatch.setattr(prompts, "SHORTEST_PIECE", 4)
    monkeypatch.setattr(prompts, "LONGEST_PIECE", 18)
    alone = Generator(*request.getfixturevalue(model), None, prompt_effort=1.0, kv=kv)
    shared = dataclasses.replace(alone, prompt_cache=PromptCache(1e7, 4))
    random, asked, reused = np.random.default_rng(0), [PROMPT], 0
    for _ in range(16):
        earlier = asked[-random.integers(1, min(len(asked), 3) + 1)]
        more = [END, *random.integers(3, 250, random.integers(24)).tolist()]
        prompt = [earlier, earlier + more, earlier[: len(earlier) // 2] + more][random.integers(3)]
        asked.append(prompt)
        level, patience = random.choice([0.3, 1.0]), random.integers(1, 5)
        scores, outcome = reply(shared, prompt, level, 3, listener=Recorder(patience))
        assert scores == reply(alone, prompt, level, 3)[0][:patience]
        reused += outcome.cached_tokens
    assert reused > sum(map(len, asked)) / 4


@pytest.mark.parametrize("model", ["loaded", "windowed"])
@pytest.mark.parametrize(
    "sampling",
    [GREEDY, dataclasses.replace(GREEDY, temperature=0.5, repetition_penalty=1.3, seed=1)],
)
def test_drafting_and_working_ahead_change_no_token(request, monkeypatch, model, sampling):
    plain = Generator(*request.getfixturevalue(model), None)
    drafting = dataclasses.replace(plain, draft_effort=0.4)
    wanted = tokens(plain, sampling=sampling)
    scores, outcome = reply(drafting, sampling=sampling)
    assert [score.token for score in scores] == wanted
    assert 0 < outcome.accepted < outcome.drafted and outcome.share_read == 1

    monkeypatch.setattr(plain.route, "lazy", True)  # as on a GPU
    assert tokens(plain, sampling=sampling) == tokens(drafting, sampling=sampling) == wanted


def test_drafting_is_refused_for_a_recurrent_cache(recurrent):
    with pytest.raises(EffortError, match="--draft-effort"):
        Generator(*recurrent, None, draft_effort=0.3)


def test_a_quantized_cache_is_used_or_refused(windowed, wide_heads):
    kv = KVQuantization(2, 32, 0)
    assert reply(Generator(*wide_heads, None, kv=kv))[0] != reply(Generator(*wide_heads, None))[0]
    with pytest.raises(EffortError, match="--kv-group-size 64"):
        Generator(*wide_heads, None, kv=KVQuantization(8, 64, 100)).warm_up(print)
    with pytest.raises(EffortError, match="each of its layers has a window"):
        Generator(*windowed, None, kv=kv).warm_up(print)


def test_a_halt_takes_one_token_or_one_piece(loaded):
    generator = Generator(*loaded, None, prompt_cache=PromptCache(1e8, 1))
    scores, outcome = reply(generator, listener=Recorder(patience=3))
    assert (len(scores), outcome.finish) == (3, "halted")

    class Leaving(Recorder):
        looks = 0

        @property
        def halted(self):
            self.looks += 1
            return self.looks > 1

    long = PROMPT[::-1] * 30
    assert reply(generator, long, listener=Leaving())[0] == []
    assert reply(generator, long, count=1)[1].cached_tokens == prompts.LONGEST_PIECE


def test_the_context_bounds_prompt_and_reply(loaded):
    outcome = reply(Generator(*loaded, 25, draft_effort=0.5))[1]
    assert (outcome.tokens, outcome.finish) == (5, "length")
    with pytest.raises(EffortError, match="has 20 tokens and the context holds 20"):
        reply(Generator(*loaded, 20))
    Generator(*loaded, 20).check(PROMPT, replying=False)
