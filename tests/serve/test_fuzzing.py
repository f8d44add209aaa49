"""Seeded damage to requests and replies. Only a refusal may come of it."""

import contextlib
import functools
import json
import random

import pytest

from effort.runtime.engine import Engine, Settings
from effort.serve.apis.chat import ChatExchange
from effort.serve.apis.completions import TextExchange
from effort.serve.apis.messages import MessagesExchange
from effort.serve.apis.responses import ResponsesExchange
from effort.serve.apis.responses_input import ResponseStore
from effort.serve.failures import ApiError
from effort.serve.service import Service
from tests.serve.dialects import DIALECTS, tokenizer_of
from tests.serve.test_clients import APIS, QUESTION
from tests.serve.test_constraints import CITY, formatted, named, tools
from tests.serve.test_prompts import WORK
from tests.serve.test_replies import read

ODD = (
    None,
    True,
    False,
    0,
    -1,
    10**30,
    1e400,
    "",
    "\ud83d/\\",
    "auto",
    [],
    [[]],
    ["a"],
    {},
    {"type": []},
)
_FORMAT = {"type": "json_schema", "schema": CITY}
_USE = {"type": "tool_use", "id": "a", "name": "clock", "input": {"city": "Oslo"}}
_CALL = {
    "type": "function_call",
    "call_id": "a",
    "name": "clock",
    "namespace": "n",
    "arguments": "{}",
}
REQUESTS = {
    ChatExchange: formatted(CITY)
    | {
        "messages": [*WORK, {"role": "assistant", "content": "a", "reasoning": "b"}, *QUESTION],
        "tools": tools(strict=True),
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"tools": [named("bell")]}},
        "chat_template_kwargs": {"enable_thinking": True, "documents": [{"text": "a"}]},
        "role_mapping": {"user": "Q"},
    },
    TextExchange: {"prompt": ["a", [5]], "grammar": 'root ::= "a"', "logit_bias": {"5": 1}},
    functools.partial(ResponsesExchange, ResponseStore()): {
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
            _CALL,
            APIS[1].result("a", "12"),
        ],
        "tools": [*APIS[1].tools, {"type": "namespace", "name": "n", "tools": APIS[1].tools}],
        "tool_choice": {"type": "function", "name": "clock"},
        "text": {"format": _FORMAT},
        "metadata": {"a": "b"},
        "stream": True,
    },
    MessagesExchange: {
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            *QUESTION,
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, _USE]},
            APIS[2].result("a", [{"type": "text", "text": "12"}]),
        ],
        "tools": APIS[2].tools,
        "tool_choice": {"type": "tool", "name": "clock"},
        "output_config": {"format": _FORMAT, "effort": "low"},
    },
}  # fmt: skip


def places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from places(holder[key])


@pytest.mark.parametrize("count", [25, pytest.param(500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["gpt-oss", "gemma2", "mistral"])
def test_a_damaged_request_is_taken_or_refused(loaded, name, count):
    service = Service("m", Engine(loaded[0], tokenizer_of(name)), Settings(1, 8), {})
    rng, taken = random.Random(name), 0
    for adapter, good in REQUESTS.items():
        adapter(service, json.dumps(good).encode())
        for _ in range(count):
            body = json.loads(json.dumps(good))
            holder, key = rng.choice(list(places(body)))
            holder[key] = rng.choice(ODD)
            with contextlib.suppress(ApiError):
                written = adapter(service, json.dumps(body).encode()).written()
                assert "Infinity" not in written
                taken += 1
    assert 0 < taken < count * len(REQUESTS)


@pytest.mark.parametrize("count", [5, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", DIALECTS)
def test_a_scrambled_reply_reads_the_same_in_any_pieces(name, count):
    rng, dialect = random.Random(name), DIALECTS[name]
    pieces = [
        *dialect.markers.split()[1:],
        dialect.call,
        dialect.call[:30],
        "\n",
        " ",
        "a",
        '"',
        "{",
    ]
    pieces += [dialect.thinking.format(""), dialect.answer.format("é")]
    for _ in range(count):
        reply = "".join(rng.choices(pieces, k=rng.randrange(6)))
        for call in read(name, reply, stops=["a\n"])[2]:
            assert isinstance(json.loads(call.arguments), dict)
