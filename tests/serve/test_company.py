"""Requests that are answered together."""

import contextlib
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import effort
from effort.convert import convert
from effort.runtime.engine.prompts import PromptCache
from tests import models
from tests.serve.conftest import PARALLEL
from tests.serve.dialects import tokenizer_of
from tests.serve.reciting import reciting
from tests.serve.test_api import FOX, NO_END, ask, complete, text
from tests.serve.test_constraints import CITY
from tests.serve.test_staying_up import ENDLESS

SYSTEM = {"role": "system", "content": "Answer in few words, and be kind to all. " * 8}


def test_a_short_request_passes_a_long_one(server, client):
    with complete(client, stream=True, effort=0.71, **ENDLESS) as long:
        next(long)
        assert text(ask(client, effort=0.71))
        assert next(long).choices[0].finish_reason is None
    server.logged(r"answered at effort 0.71(.|\n)*abandoned at effort 0.71")


def test_a_short_request_passes_a_long_prompt(server, client):
    with complete(client, [5] * 40_000, stream=True, effort=0.72):
        assert text(ask(client, effort=0.72))
    server.logged(r"answered at effort 0.72(.|\n)*abandoned at effort 0.72: 40000 \+ 0 ")


@pytest.mark.parametrize(("places", "passes"), [(1.5, False), (2.5, True)])
def test_requests_are_admitted_by_the_memory_of_their_caches(speaking, monkeypatch, places, passes):
    served = speaking("smollm3").saying(None)
    fields = {"prompt": "a" * 290, "max_tokens": 10, "logit_bias": {"256": -100}}
    monkeypatch.setattr(
        served.engine, "max_cache_bytes", served.engine.route.cache_bytes(300) * places
    )
    order, step = [], served.engine.step

    def recorded():
        if not order and len(served.engine._waiting) < 2:
            return []
        events = step()
        order.extend(sequence for sequence, _ in events)
        return events

    monkeypatch.setattr(served.engine, "step", recorded)
    assert complete(served.client, n=2, **fields).usage.completion_tokens == 20
    last_of_first = max(at for at, sequence in enumerate(order) if sequence is order[0])
    assert (len(set(order[:last_of_first])) == 2) == passes


def request(rng):
    """Chats that start alike, with each API and kind of sampling, some held to a schema."""
    route = rng.choice(["chat/completions", "chat/completions", "responses", "messages"])
    said = [SYSTEM] * rng.randrange(2) + [{"role": "user", "content": rng.choice([FOX, "dog"])}]
    fields = {"effort": rng.choice([1, 0.5, 0.3]), "logit_bias": NO_END}
    fields |= rng.choice([{}, {"temperature": 1, "seed": 1}, {"repetition_penalty": 2}])
    if route == "chat/completions":
        fields |= rng.choice([{"json_schema": CITY}, {"n": 2}, {}]) | {"logprobs": True}
    return route, json.dumps(fields | {"input" if route == "responses" else "messages": said})


def answer(served, route, body):
    """All that the model decides, to the last bit of each log probability."""
    status = 503
    while status == 503:  # clients that have just left may still be counted
        status, _, whole = served.fetch("POST", f"/v1/{route}", body)
    assert status == 200, whole
    blocks = [block for item in whole.get("output", ()) for block in item["content"]]
    return whole.get("choices") or whole.get("content") or blocks


def malformed(rng, body):
    wrong = [
        {"effort": 2},
        {"temperature": "hot"},
        {"messages": [7], "input": [7]},
        {"tools": [{}]},
    ]
    return rng.choice([body[: len(body) // 2], json.dumps(json.loads(body) | rng.choice(wrong))])


@pytest.mark.parametrize("rounds", [3, pytest.param(40, marks=pytest.mark.slow)])
def test_a_soak_ends_with_no_wrong_answer_and_level_memory(server, loaded, rounds):
    """A right answer is that of a server with no prompt cache and no other client."""
    rng = random.Random(0)
    requests = [request(rng) for _ in range(20)]
    with reciting(*loaded, max_tokens=8) as lone:
        alone = {each: answer(lone, *each) for each in requests}
    assert len({json.dumps(each) for each in alone.values()}) > 12

    def send(seed):
        rng = random.Random(seed)
        route, body = rng.choice(requests)
        kind = rng.choice(["good", "good", "good", "malformed", "abandoned"])
        if kind == "good":
            assert answer(server, route, body) == alone[route, body]
        elif kind == "malformed":
            assert server.fetch("POST", f"/v1/{route}", malformed(rng, body))[0] in (400, 503)
        else:
            endless = {"max_tokens": 9000, "max_output_tokens": 9000, "stream": rng.random() < 0.7}
            connection = server.send("POST", f"/v1/{route}", json.loads(body) | endless)
            with contextlib.closing(connection):
                if endless["stream"]:
                    connection.getresponse().read(rng.choice([0, 1]))

    sizes = []
    with ThreadPoolExecutor(PARALLEL) as pool:
        for start in range(0, 40 * rounds, 40):
            list(pool.map(send, range(start, start + 40)))
            sizes.append(server.megabytes())
    assert max(sizes[1:]) - sizes[0] < 10


_CACHES = {
    "mistral": {"sliding_window": 30},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
}


@pytest.mark.parametrize("family", _CACHES)
def test_a_cache_that_cannot_rewind_still_serves_the_system_prompt(tmp_path, family):
    convert(models.save(tmp_path, family, **_CACHES[family]), tmp_path, planes=True, quiet=True)
    model, _ = effort.load(tmp_path, threads=1)

    def asked(question):
        said = [SYSTEM, {"role": "user", "content": question}]
        return served.client.chat.completions.create(model="tiny:0.5", messages=said, logprobs=True)

    with reciting(model, tokenizer_of("smollm3"), max_tokens=4) as served:
        uncached = asked("Second?")
        served.engine.prompt_cache = PromptCache(10**8, 16)
        asked("First?")
        cached = asked("Second?")
    assert cached.usage.prompt_tokens_details.cached_tokens > len(SYSTEM["content"])
    assert cached.choices == uncached.choices


def test_a_window_reuses_a_system_prompt_that_is_part_of_the_first_question(tmp_path):
    """Gemma's template ends no turn after it, and the question runs on for several chunks."""
    convert(models.save(tmp_path, **_CACHES["mistral"]), tmp_path, planes=True, quiet=True)
    model, _ = effort.load(tmp_path, threads=1)

    def asked(question):
        said = [{"role": "system", "content": "s" * 545}, {"role": "user", "content": question}]
        reply = served.client.chat.completions.create(model="tiny", messages=said, logprobs=True)
        return reply.usage.prompt_tokens_details.cached_tokens, reply.choices

    def continued(token):
        reply = complete(served.client, [7] * 300 + [token] * 600)
        return reply.usage.prompt_tokens_details.cached_tokens

    with reciting(model, tokenizer_of("gemma2"), max_tokens=2) as served:
        _, uncached = asked("b" * 600)
        served.engine.prompt_cache = PromptCache(10**8, 16)
        asked("a" * 600)
        assert asked("b" * 600) == (512, uncached)
        assert [continued(token) for token in (8, 9, 10)] == [0, 0, 256]


def test_longrope_gives_one_answer_cached_or_not(tmp_path):
    """The reply passes the length at which the model changes its angles."""
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    rope = {"rope_type": "longrope", "rope_theta": 1e4} | factors
    settings = {"rope_parameters": rope, "original_max_position_embeddings": 32, "pad_token_id": 0}
    convert(models.save(tmp_path, "phi3", **settings), tmp_path, planes=True, quiet=True)
    with reciting(*effort.load(tmp_path, threads=1), prompt_cache=PromptCache(10**8, 16)) as served:
        fields = {"effort": 0.5, "max_tokens": 12, "logprobs": 1, "logit_bias": NO_END}
        first, again = (complete(served.client, [*range(40, 66)], **fields) for _ in range(2))
    assert served.engine.model.rope_switch == 32 < first.usage.total_tokens
    assert again.usage.prompt_tokens_details.cached_tokens and again.choices == first.choices
