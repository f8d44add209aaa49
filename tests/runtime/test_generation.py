"""The engine that `generate`, `chat` and `serve` share."""

import dataclasses

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.models import cache as caches

import effort
from effort.convert import convert
from effort.errors import EffortError
from effort.runtime.engine import End, Engine, Sampled, Settings, prompts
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


def reply(engine, prompt=PROMPT, level=1.0, count=24, sampling=GREEDY, patience=None):
    """The client leaves after `patience` tokens."""
    sequence = engine.add(prompt, Settings(level, count, sampling, draft_tokens=3, top_logprobs=2))
    scores = []
    while engine.busy:
        if len(scores) == patience:
            engine.cancel(sequence)
        for _, event in engine.step():
            assert not (isinstance(event, End) and event.error), event
            scores += [event.logprobs] if isinstance(event, Sampled) else []
    return scores, sequence.outcome


def tokens(*arguments, **settings):
    return [score.token for score in reply(*arguments, **settings)[0]]


def test_greedy_tokens_are_mlx_lms(loaded):
    model, tokenizer = loaded

    def allowed(_, logits):
        ids = mx.arange(logits.shape[-1])
        return mx.where((ids == END) | (ids >= tokenizer.token_count), -mx.inf, logits)

    steps = generate_step(mx.array(PROMPT), model, max_tokens=24, logits_processors=[allowed])
    assert tokens(Engine(*loaded, None)) == [token for token, _ in steps]


@pytest.mark.parametrize("prompt_effort", [1.0, 0.3])
def test_the_prompt_has_an_effort_of_its_own(loaded, prompt_effort):
    model, cache = loaded[0], caches.make_prompt_cache(loaded[0])
    with model.dial.turned(prompt_effort):
        model(mx.array([PROMPT[:-1]]), cache=cache)
    with model.dial.turned(0.5):
        logits = model(mx.array([PROMPT[-1:]]), cache=cache)[0, 0]
    engine = Engine(*loaded, None, prompt_effort)
    (first,), outcome = reply(engine, level=0.5, count=1, sampling=Sampling())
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
    monkeypatch.setattr(prompts, "SHORTEST_CHUNK", 4)
    monkeypatch.setattr(prompts, "LONGEST_CHUNK", 18)
    alone = Engine(*request.getfixturevalue(model), None, prompt_effort=1.0, kv=kv)
    shared = dataclasses.replace(alone, prompt_cache=PromptCache(1e7, 4))
    random, asked, reused = np.random.default_rng(0), [PROMPT], 0
    for _ in range(16):
        earlier = asked[-random.integers(1, min(len(asked), 3) + 1)]
        more = [END, *random.integers(3, 250, random.integers(24)).tolist()]
        prompt = [earlier, earlier + more, earlier[: len(earlier) // 2] + more][random.integers(3)]
        asked.append(prompt)
        level, patience = random.choice([0.3, 1.0]), random.integers(1, 5)
        scores, outcome = reply(shared, prompt, level, 3, patience=patience)
        assert scores == reply(alone, prompt, level, 3)[0][:patience]
        reused += outcome.cached_tokens
    assert reused > sum(map(len, asked)) / 4


@pytest.mark.parametrize("model", ["loaded", "windowed"])
@pytest.mark.parametrize(
    "sampling",
    [GREEDY, dataclasses.replace(GREEDY, temperature=0.5, repetition_penalty=1.3, seed=1)],
)
def test_drafting_and_working_ahead_change_no_token(request, monkeypatch, model, sampling):
    plain = Engine(*request.getfixturevalue(model), None)
    drafting = dataclasses.replace(plain, draft_effort=0.4)
    wanted = tokens(plain, sampling=sampling)
    scores, outcome = reply(drafting, sampling=sampling)
    assert [score.token for score in scores] == wanted
    assert 0 < outcome.accepted < outcome.drafted and outcome.share_read == 1

    monkeypatch.setattr(plain.route, "lazy", True)  # as on a GPU
    assert tokens(plain, sampling=sampling) == tokens(drafting, sampling=sampling) == wanted


def test_drafting_is_refused_for_a_recurrent_cache(recurrent):
    with pytest.raises(EffortError, match="--draft-effort"):
        Engine(*recurrent, None, draft_effort=0.3)


def test_a_quantized_cache_is_used_or_refused(windowed, wide_heads):
    kv = KVQuantization(2, 32, 0)
    assert reply(Engine(*wide_heads, None, kv=kv))[0] != reply(Engine(*wide_heads, None))[0]
    with pytest.raises(EffortError, match="--kv-group-size 64"):
        Engine(*wide_heads, None, kv=KVQuantization(8, 64, 100)).warm_up(print)
    with pytest.raises(EffortError, match="each of its layers has a window"):
        Engine(*windowed, None, kv=kv).warm_up(print)


def test_a_halt_takes_one_token_or_one_piece(loaded):
    engine = Engine(*loaded, None, prompt_cache=PromptCache(1e8, 1))
    scores, outcome = reply(engine, patience=3)
    assert (len(scores), outcome.finish) == (3, "halted")

    long = PROMPT[::-1] * 30
    sequence = engine.add(long, Settings(1.0, 5))
    engine.step()
    engine.cancel(sequence)
    assert [type(event) for _, event in engine.step()] == [End]
    assert reply(engine, long, count=1)[1].cached_tokens == prompts.LONGEST_CHUNK


def finishing_order(engine, requests):
    """Each request's scores, by its number, in the order that they end. One joins at each step."""
    numbers, scores, ended, pending = {}, {}, {}, list(enumerate(requests))
    while pending or engine.busy:
        if pending:
            number, request = pending.pop(0)
            numbers[engine.add(*request)] = number
        for sequence, event in engine.step():
            if isinstance(event, Sampled):
                scores.setdefault(sequence, []).append(event.logprobs)
            elif isinstance(event, End):
                ended[numbers[sequence]] = event.error or scores[sequence]
    return ended


@pytest.mark.parametrize("model", ["loaded", "windowed", "recurrent"])
def test_a_request_gets_the_same_answer_in_company(request, model):
    engine, random = Engine(*request.getfixturevalue(model)), np.random.default_rng(0)
    requests = [
        (
            random.integers(3, 250, length).tolist(),
            Settings(
                level, count, dataclasses.replace(GREEDY, temperature=1, seed=count), top_logprobs=1
            ),
        )
        for length, level, count in [
            (5, 1.0, 20),
            (300, 1.0, 6),
            (1, 0.5, 3),
            (40, 1.0, 2),
            (9, 0.5, 9),
        ]
    ]
    together = finishing_order(engine, requests)
    assert list(together)[-1] == 0
    assert together == {n: finishing_order(engine, [each])[0] for n, each in enumerate(requests)}


def test_a_request_waits_for_a_place_or_for_memory(loaded):
    requests = [(PROMPT, Settings(1.0, count, GREEDY)) for count in (12, 1)]
    one_cache = Engine(*loaded).route.cache_bytes(len(PROMPT) + 12)
    assert list(finishing_order(Engine(*loaded, max_cache_bytes=2 * one_cache), requests)) == [1, 0]
    for limit in ({"max_sequences": 1}, {"max_cache_bytes": one_cache}, {"max_cache_bytes": 1}):
        assert list(finishing_order(Engine(*loaded, **limit), requests)) == [0, 1]


def test_a_failure_ends_only_its_own_request(loaded):
    class Broken:
        def allowed(self):
            raise EffortError("broken")

    requests = [(PROMPT, Settings(1.0, 5, GREEDY, constraint=each)) for each in (None, Broken())]
    ended = finishing_order(Engine(*loaded), requests)
    assert len(ended[0]) == 5 and str(ended[1]) == "broken"


def test_the_context_bounds_prompt_and_reply(loaded):
    outcome = reply(Engine(*loaded, 25, draft_effort=0.5))[1]
    assert (outcome.tokens, outcome.finish) == (5, "length")
    with pytest.raises(EffortError, match="has 20 tokens and the context holds 20"):
        reply(Engine(*loaded, 20))
    Engine(*loaded, 20).check(PROMPT, replying=False)
