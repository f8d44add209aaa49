"""What a real server answers, through the `openai` client."""

import itertools
import warnings
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import openai
import pytest

import effort
from tests.running import succeeds

FOX = "The quick brown fox rests"
NO_END = {"2": -100}


def ask(client, content=FOX, model="any", stream=False, **extra):
    messages = [{"role": "user", "content": content}]
    return client.chat.completions.create(
        model=model, messages=messages, stream=stream, extra_body=extra
    )


def complete(client, prompt=FOX, stream=False, **extra):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of this route
        return client.completions.create(
            model="any", prompt=prompt, stream=stream, extra_body=extra
        )


def text(reply):
    return reply.choices[0].message.content


def test_a_reply_is_that_of_generate(client, buckets, capsys):
    flags = "generate", "--model", buckets, "--prompt", FOX, "--max-tokens", 8, "--effort", 0.5
    assert text(ask(client, effort=0.5)) + "\n" == succeeds(capsys, *flags)
    continued = succeeds(capsys, *flags, "--ignore-chat-template")
    assert complete(client, effort=0.5).choices[0].text + "\n" == continued


def test_a_model_picker_turns_the_dial(client, buckets):
    names = [model.id for model in client.models.list()]
    assert names == [f"{buckets}{suffix}" for suffix in ("", ":0.75", ":0.5", ":0.375")]
    assert client.models.retrieve(names[2]).id == names[2]
    for name, level in zip([*names, f"{buckets}:0.2"], (1, 0.75, 0.5, 0.375, 0.2), strict=True):
        reply = ask(client, model=name)
        assert (reply.model, reply.effort) == (name, level)
        assert level <= reply.share_read < level + 0.05
    assert text(reply) == text(ask(client, effort=0.2)) != text(ask(client))
    assert ask(client, model=names[2], effort=1).share_read == 1
    for other in ("mistral:7b", "mistral:0.3"):
        reply = ask(client, model=other)
        assert (reply.model, reply.effort) == (names[0], 1)
    with pytest.raises(openai.BadRequestError, match="at most 1"):
        ask(client, model=f"{buckets}:2")


def test_one_requests_effort_never_affects_another(client):
    alone = {level: text(ask(client, effort=level)) for level in (0.1, 1)}
    efforts = [0.1, None, 0.1, 0.1, 1.0, None, 0.1, 1]
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda level: text(ask(client, effort=level)), efforts)
    assert list(replies) == [alone[level or 1] for level in efforts]


def test_a_cached_prompt_gives_the_same_numbers(client):
    prompt = np.random.default_rng(0).integers(3, 300, 300).tolist()
    first, again = (complete(client, prompt, effort=0.3, logprobs=2) for _ in range(2))
    cached = [reply.usage.prompt_tokens_details.cached_tokens for reply in (first, again)]
    assert cached == [0, 299] and first.choices == again.choices


def test_a_stream_adds_up_to_the_whole_reply(client):
    fields = {"temperature": 1, "seed": 1, "n": 2, "logprobs": True, "effort": 0.5}
    whole = ask(client, **fields)
    *chunks, last = ask(client, stream=True, stream_options={"include_usage": True}, **fields)
    for choice in whole.choices:
        its = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert "".join(c.delta.content or "" for c in its) == choice.message.content
        assert [c.delta.role for c in its if c.delta.role] == ["assistant"]
        assert [c.finish_reason for c in its if c.finish_reason] == [choice.finish_reason]
        assert [e for c in its if c.logprobs for e in c.logprobs.content] == choice.logprobs.content
    assert {chunk.object for chunk in (*chunks, last)} == {"chat.completion.chunk"}
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert all(chunk.usage is None and "usage" in chunk.model_fields_set for chunk in chunks)
    assert last.share_read == whole.share_read and chunks[-1].share_read > 0.5


def test_n_gives_that_many_and_a_seed_repeats_them(client):
    fields = {"temperature": 1, "n": 3, "logit_bias": NO_END}
    one, same, other = (ask(client, seed=seed, **fields) for seed in (1, 1, 2))
    assert [choice.index for choice in one.choices] == [0, 1, 2]
    assert len({choice.message.content for choice in one.choices}) == 3
    assert one.choices == same.choices != other.choices
    usage = one.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (ask(client).usage.prompt_tokens, 24)


def test_several_prompts(client):
    both = [choice.text for choice in complete(client, [FOX, "dog"], n=2).choices]
    assert both == [complete(client, p).choices[0].text for p in (FOX, FOX, "dog", "dog")]


def test_null_is_the_default(client):
    names = """max_tokens max_completion_tokens temperature top_p top_k min_p n stop seed stream
        stream_options logprobs top_logprobs logit_bias presence_penalty frequency_penalty
        repetition_penalty xtc_probability xtc_threshold tools tool_choice response_format user
        effort chat_template_kwargs echo suffix best_of"""
    nulls = dict.fromkeys(names.split())
    assert ask(client, **nulls).choices == ask(client).choices
    assert complete(client, **nulls).choices == complete(client).choices


@pytest.mark.parametrize("level", [1, 0.3])
def test_echo_scores_a_text_at_the_requests_effort(client, buckets, level):
    prompt = "Ünder " + "the quick brown fox rests; " * 24
    model, tokenizer = effort.load(buckets, level)
    tokens = tokenizer.encode(prompt)[:100]
    logits = model(mx.array([tokens[:-1]]))[0]
    wanted = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))

    (choice,) = complete(client, tokens, echo=True, logprobs=2, max_tokens=0, effort=level).choices
    scores = choice.logprobs
    assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
    assert scores.token_logprobs[1:] == pytest.approx(
        wanted[range(len(wanted)), tokens[1:]], abs=1e-4
    )
    best = [max(top.values()) for top in scores.top_logprobs[1:]]
    assert best == pytest.approx(wanted[:, : tokenizer.token_count].max(axis=1), abs=1e-4)

    reply = complete(client, prompt, echo=True, logprobs=0, max_tokens=1, effort=level)
    (choice,), count = reply.choices, reply.usage.total_tokens
    scores = choice.logprobs
    assert choice.text.startswith(prompt) and len(scores.token_logprobs) == count > 128
    assert scores.tokens[:2] == ["bytes:\\xc3", "bytes:\\x9c"]
    spans = itertools.pairwise(scores.text_offset[2:])
    assert [choice.text[start:end] for start, end in spans] == scores.tokens[2:-1]


def test_echo_alone_repeats_the_prompt(client):
    echoed = "".join(chunk.choices[0].text for chunk in complete(client, stream=True, echo=True))
    assert echoed == FOX + complete(client).choices[0].text


def test_a_chats_logprobs(client):
    reply = ask(client, logprobs=True, top_logprobs=20, logit_bias=NO_END)
    entries = reply.choices[0].logprobs.content
    assert b"".join(bytes(e.bytes) for e in entries).decode(errors="replace").endswith(text(reply))
    for entry in entries:
        top = [other.logprob for other in entry.top_logprobs]
        assert len(top) == 20 and top == sorted(top, reverse=True) and top[0] == entry.logprob < 0


def test_mlx_lms_fields_and_routes(server, client):
    greedy = text(ask(client))
    for narrow in ({"top_k": 1}, {"top_p": 1e-9}, {"top_p": 0}, {"min_p": 1}):
        assert text(ask(client, temperature=2, **narrow)) == greedy
    assert text(ask(client, temperature=1e-3, xtc_probability=1, xtc_threshold=0.004)) != greedy
    bias = {"logit_bias": {"70": 30}}
    assert len(set(repeated := text(ask(client, **bias)))) == 1
    for kind in ("repetition", "presence", "frequency"):
        penalised = bias | {f"{kind}_penalty": 100}
        assert text(ask(client, **penalised)).count(repeated[0]) == 1
        forgetful = penalised | {f"{kind}_context_size": 1}
        assert text(ask(client, **forgetful)).count(repeated[0]) >= 4
    assert ask(client, max_tokens=5, max_completion_tokens=3).usage.completion_tokens == 3
    parts = [{"type": "text", "text": FOX[:5]}, {"type": "text", "text": FOX[5:]}]
    assert text(ask(client, parts, top_logprobs=-1, num_draft_tokens=2, draft_model="x")) == greedy

    body = {"messages": [{"role": "user", "content": FOX}]}
    answer = server.fetch("POST", "/chat/completions", body)[2]
    assert answer["choices"][0]["message"] == {"role": "assistant", "content": greedy}
    answer = server.fetch("POST", "/v1/completions", {"prompt": FOX, "logprobs": True})[2]
    entries = answer["choices"][0]["logprobs"]["content"]
    assert len(entries) == 8 and {"id", "logprob"} <= entries[0].keys()
