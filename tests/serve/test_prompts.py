"""All of a request reaches the model, whatever its template has a place for."""

import functools
import json
import re

import pytest

from effort.io.folders import Folder
from effort.runtime.engine import Engine, Settings
from effort.serve.apis.chat import ChatExchange
from effort.serve.apis.messages import MessagesExchange
from effort.serve.apis.tools import read_tool
from effort.serve.failures import ApiError
from effort.serve.service import Service
from effort.text.chat import Chat, ChatEncoder
from effort.text.tokenizer import load_tokenizer
from tests import mistral_tokenizers
from tests.serve.dialects import DIALECTS, tokenizer_of, tokenizer_with


def said(role, content, **others):
    return {"role": role, "content": content, **others}


def call(number):
    function = {"name": "clock", "arguments": json.dumps({"city": f"CITY{number}"})}
    return {"id": f"call_{number}", "type": "function", "function": function}


HI = [said("user", "Hi")]
TOOLS = [{"type": "function", "function": {"name": "clock", "description": "TOOL0"}}]
WORK = [
    said("system", "RULE1"),
    said("developer", "RULE2"),
    said("user", "ASK1"),
    said("assistant", None, tool_calls=[call(1), call(2)]),
    said("tool", "RESULT1", tool_call_id="call_1"),
    said("tool", "RESULT2", tool_call_id="call_2"),
]
ENDINGS = [
    [],
    [said("system", "RULE3")],
    [said("user", "ASK2"), said("system", "RULE3")],
    [said("assistant", "REPLY1"), said("user", "ASK2"), said("user", "ASK3")],
]


@pytest.fixture(scope="module")
def prompt(loaded):
    @functools.cache
    def service(kind, variables):
        known = kind in DIALECTS
        tokenizer = (
            tokenizer_of(kind) if known else tokenizer_with(kind, ["</s>", "<think>", "</think>"])
        )
        return Service("m", Engine(loaded[0], tokenizer), Settings(1, 8), dict(variables))

    def of(kind, messages=HI, api=ChatExchange, variables=(), **fields):
        """`kind` is a dialect, or a template."""
        served = service(kind, variables)
        exchange = api(served, json.dumps({"messages": messages} | fields).encode())
        return served.tokenizer.decode(exchange.completion.prompts[0].tokens)

    return of


@pytest.mark.parametrize("name", DIALECTS)
def test_instructions_tools_calls_and_results_all_arrive(prompt, name):
    for ending in ENDINGS:
        for tools in (TOOLS, []):
            wanted = re.findall(r"[A-Z]+\d", json.dumps([WORK, ending, tools]))
            text = prompt(name, WORK + ending, tools=tools)
            assert [word for word in wanted if text.count(word) != 1] == []
            assert text.index("ASK1") < text.index("CITY1") < text.index("RESULT1")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["v1", "v3", "v7", "tekken"])
def test_the_same_through_mistrals_own_encoding(tmp_path, kind):
    tokenizer = load_tokenizer(
        Folder(mistral_tokenizers.put(tmp_path, kind)), {"model_type": "mistral"}
    )
    encoder = ChatEncoder(tokenizer)
    for ending in ENDINGS:
        for tools in (TOOLS, []):
            chat = Chat(WORK + ending, [*map(read_tool, tools)])
            text = tokenizer.decode(encoder.encode(chat).tokens)
            wanted = re.findall(r"[A-Z]+\d", json.dumps([WORK, ending, tools]))
            assert [word for word in wanted if text.count(word) != 1] == []


@pytest.mark.parametrize("name", [name for name in DIALECTS if name != "base"])
def test_a_chat_that_the_template_takes_is_left_as_it_is(prompt, name):
    chat = [*HI, said("assistant", "Hello"), said("user", "Again")]
    own = tokenizer_of(name).apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert prompt(name, chat) == own


def test_calls_reach_a_default_template_that_leaves_them_to_the_one_for_tools():
    named = {"default": DIALECTS["smollm3"].template, "tool_use": DIALECTS["qwen3"].template}
    tokenizer = tokenizer_with(named, DIALECTS["qwen3"].markers.split())
    for tools in (TOOLS, []):
        prompt = ChatEncoder(tokenizer).encode(Chat(WORK, [*map(read_tool, tools)]))
        assert tokenizer.decode(prompt.tokens).count("CITY1") == 1


def test_a_tool_needs_no_description(prompt):
    assert "clock" in prompt("gpt-oss", tools=[{"type": "function", "function": {"name": "clock"}}])


def test_reasoning_effort_reaches_the_template(prompt):
    high = prompt("gpt-oss", reasoning_effort="high")
    assert "Reasoning: high" in high
    assert high == prompt("gpt-oss", chat_template_kwargs={"reasoning_effort": "high"})


_PICKY = """{% if reasoning_effort | default("high") not in ("low", "high") -%}
{{ raise_exception("no such effort") }}{% endif %}At {{ reasoning_effort }}"""


@pytest.mark.parametrize(
    ("kind", "ending"),
    [
        ("qwen3", "assistant<think></think>"),
        ("qwen3.5", "assistant<think></think>"),
        ("smollm3", "assistant<think></think>"),
        ("gemma4", "model<|channel>thought<channel|>"),
        ("gpt-oss", "<|start|>assistant<|channel|>final<|message|>"),
        ("magistral", "[/INST][THINK]\n\n[/THINK]\n\n"),
        ("llama3", "assistant<|end_header_id|>"),
        ("Always <think>", "<think>\n</think>\n\n"),
        ("{% if thinking %}Use <think></think>{% endif %}Go", "Go"),
        (_PICKY, "At low"),
    ],
)
def test_none_turns_thinking_off(prompt, kind, ending):
    text = prompt(kind, reasoning_effort="none")
    assert text.endswith(ending)
    assert text == prompt(kind, api=MessagesExchange, thinking={"type": "disabled"})


def test_an_effort_turns_thinking_on(prompt):
    off = (("enable_thinking", False),)
    assert prompt("qwen3", variables=off, reasoning_effort="low") == prompt("qwen3")
    assert prompt("{% if thinking %}Think. {% endif %}Go", reasoning_effort="low") == "Think. Go"
    with pytest.raises(ApiError, match="no such effort"):
        prompt(_PICKY, reasoning_effort="medium")


@pytest.mark.parametrize("name", ["qwen3", "llama3", "mistral", "gpt-oss", "base"])
def test_a_last_message_is_continued_where_the_api_says_so(prompt, name):
    begun = [*HI, said("assistant", "It is")]
    continued = prompt(name, begun, api=MessagesExchange, thinking={"type": "adaptive"})
    assert continued.endswith("It is") and not prompt(name, begun).endswith("It is")
    assert prompt(name, begun, continue_final_message=True) == continued
    assert prompt(name, [*HI, begun[1] | {"prefix": True}]) == continued


def test_a_chat_without_a_template_is_spelled_with_roles(prompt):
    chat = [said("system", "Be brief."), *HI]
    assert prompt("base", chat) == "ASSISTANT's RULE: Be brief.\nUSER: Hi\nASSISTANT:"
    roles = {"user": "Q ", "assistant": "A", "stop": "|"}
    assert prompt("base", chat, role_mapping=roles) == "Be brief.|Q Hi|A"


def test_a_requests_variables_override_the_servers(prompt):
    variables = ("a", 1), ("b", 2)
    assert prompt("{{ a }}{{ b }}", variables=variables, chat_template_kwargs={"b": 3}) == "13"


def test_a_refusal_that_comes_back_is_the_assistants_words(prompt):
    wanted = prompt("qwen3", [*HI, said("assistant", "No."), *HI])
    part = said("assistant", [{"type": "refusal", "refusal": "No."}])
    for message in (part, said("assistant", None, refusal="No.")):
        assert prompt("qwen3", [*HI, message, *HI]) == wanted


def test_a_line_that_changes_with_each_request_is_left_out(prompt):
    lines = "x-anthropic-billing-header: cc_version=2.1; cch=1a2b3;", "Be brief."
    system = [{"type": "text", "text": line} for line in lines]
    plain = prompt("qwen3", api=MessagesExchange, system=lines[1])
    assert prompt("qwen3", api=MessagesExchange, system=system) == plain
