"""Requests as other servers' clients send them."""

import pytest

from tests.serve.test_api import FOX

MESSAGES = [{"role": "user", "content": FOX}]
ROUTES = {"chat/completions": {"messages": MESSAGES}, "completions": {"prompt": FOX}}
TOOL = {"type": "function", "function": {"name": "clock", "parameters": {"type": "object"}}}
HOT = {"temperature": 1, "seed": 1}


def answered(server, route, fields):
    status, _, answer = server.fetch("POST", f"/v1/{route}", ROUTES[route] | fields)
    assert status == 200, answer
    return answer


def same(server, route, fields, meaning):
    one, other = (answered(server, route, each) for each in (fields, meaning))
    assert one["choices"] == other["choices"]
    assert one["usage"]["prompt_tokens"] == other["usage"]["prompt_tokens"]


_AS_IF_ABSENT = {
    "stop": ["", []],
    "logprobs": [False],
    "top_logprobs": [-1, 0],
    "logit_bias": [{}, {"5": 0}],
    "max_tokens": [-1],
    "top_k": [-1, 0],
    "seed": [-1],
    "best_of": [1],
    "suffix": [""],
    "functions": [[]],
    "modalities": [["text"]],
    "tools": [[]],
    "tool_choice": ["auto", "none"],
    "response_format": [{}, {"type": "text"}],
    "repetition_penalty": [0, 1],
    "draft_model": ["default_model"],
    "num_draft_tokens": [0, 3],
    "model": ["default_model", ""],
    "user": ["ada", 7],
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_value_that_asks_for_nothing(server, route):
    for round_ in range(2):
        fields = {name: values[round_ % len(values)] for name, values in _AS_IF_ABSENT.items()}
        same(server, route, fields, {})


@pytest.mark.parametrize(
    ("route", "fields", "meaning"),
    [
        ("completions", {"prompt": "a \ud83d"}, {"prompt": "a \ufffd"}),
        ("completions", {"stop": "\ud83d", "user": "\udc00"}, {"stop": "\ufffd"}),
        ("completions", {"logprobs": True, "top_logprobs": 2}, {"logprobs": 2}),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": "😀\\ud83d \ud83d"}]},
            {"messages": [{"role": "user", "content": "😀\\ud83d \ufffd"}]},
        ),
        ("chat/completions", {"max_completion_tokens": 3}, {"max_tokens": 3}),
        ("chat/completions", {"tools": [TOOL], "tool_choice": "none"}, {}),
        (
            "chat/completions",
            {"tools": [TOOL], "tool_choice": "any"},
            {"tools": [TOOL], "tool_choice": "required"},
        ),
        (
            "chat/completions",
            HOT | {"logit_bias": dict.fromkeys(map(str, range(300)), -1e300)},
            HOT | {"logit_bias": dict.fromkeys(map(str, range(300)), -1000)},
        ),
    ],
    ids=range(8),
)
def test_another_spelling(server, route, fields, meaning):
    same(server, route, fields, meaning)


def test_tools_for_a_template_without_them_and_json_object(server):
    plain, offered = (answered(server, "chat/completions", f) for f in ({}, {"tools": [TOOL]}))
    assert offered["usage"]["prompt_tokens"] > plain["usage"]["prompt_tokens"] + 50
    answer = answered(server, "chat/completions", {"response_format": {"type": "json_object"}})
    assert answer["choices"][0]["message"]["content"].startswith("{")


@pytest.mark.parametrize("route", ROUTES)
def test_a_response_has_every_field_that_a_release_gave(server, route):
    answer = answered(server, route, {"logprobs": True, "effort": 0.5})
    heading = "id object created model system_fingerprint choices usage effort share_read"
    assert answer.keys() >= set(heading.split())
    counts = "prompt_tokens completion_tokens total_tokens prompt_tokens_details"
    assert answer["usage"].keys() >= set(counts.split())
    (choice,) = answer["choices"]
    assert choice.keys() >= {
        "index",
        "finish_reason",
        "text" if route == "completions" else "message",
    }
    assert choice["logprobs"]["content"][0].keys() >= {"id", "token", "logprob", "bytes"}
