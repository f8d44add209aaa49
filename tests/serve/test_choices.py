"""Chats with models that the test servers do not have: one that thinks, one without a template."""

import json

import pytest
from mlx_lm.tokenizer_utils import TokenizerWrapper
from mlx_lm.tool_parsers import json_tools
from transformers import AutoTokenizer

import effort
from effort.runtime.engine.generation import Generator, Settings, Step
from effort.serve.choices import ChatChoice
from effort.serve.failures import ApiError
from effort.serve.schema import ChatRequest
from effort.serve.tasks import Prompt, Service

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


def request(**fields):
    return ChatRequest.parse(json.dumps({"messages": MESSAGES} | fields).encode())


@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize("opened", [True, False])
def test_reasoning_content_and_calls_are_parted(buckets, opened, parallel):
    inner = AutoTokenizer.from_pretrained(buckets)
    inner.add_tokens(["<think>", "</think>"])
    inner.new_tool_call_id = lambda: "abcdefghi"
    tokenizer = TokenizerWrapper(
        inner,
        tool_call_start="<tool_call>",
        tool_call_end="</tool_call>",
        tool_parser=json_tools.parse_tool_call,
    )
    prompt = Prompt(inner.encode("Hi<think>" if opened else "Hi"))
    choice = ChatChoice(0, tokenizer, request(parallel_tool_calls=parallel), prompt)
    calls = "".join(f'<tool_call>{{"name": "{name}"}}</tool_call>' for name in "fg")
    for letter in "<think>" * (not opened) + f"Hmm</think>So{calls} 1 <":
        choice.add(Step(letter, None))
    choice.finish("stop")
    taken = choice.take()
    message = taken["message"]
    assert (message["reasoning"], message["content"]) == ("Hmm", "So 1 <")
    assert [call["function"]["name"] for call in message["tool_calls"]] == ["f", "g"][
        : 1 + parallel
    ]
    assert taken["finish_reason"] == "tool_calls"


def test_a_chat_without_a_template_is_spelled_with_roles(buckets):
    model, tokenizer = effort.load(buckets)
    tokenizer.has_chat_template = False
    service = Service("m", Generator(model, tokenizer, None), Settings(1, 8), {})

    def spelled(**fields):
        return tokenizer.decode(service.task(request(**fields)).prompts[0].tokens)

    assert spelled() == "ASSISTANT's RULE: Be brief.\nUSER: Hi\nASSISTANT:"
    assert spelled(role_mapping={"user": "Q ", "assistant": "A", "stop": "|"}) == "Be brief.|Q Hi|A"
    with pytest.raises(ApiError, match="tools need a chat template"):
        spelled(tools=[{"type": "function"}])


def test_a_requests_template_variables_override_the_servers(buckets):
    model, tokenizer = effort.load(buckets)
    tokenizer.chat_template = "{{ a }}{{ b }}"
    service = Service("m", Generator(model, tokenizer, None), Settings(1, 8), {"a": 1, "b": 2})
    (prompt,) = service.task(request(chat_template_kwargs={"b": 3})).prompts
    assert tokenizer.decode(prompt.tokens) == "13"
