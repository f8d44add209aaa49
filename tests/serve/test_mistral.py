"""A real server with Mistral's real tokenizer, and a model that follows a script."""

import json
import signal

import jsonschema
import openai
import pytest

from tests import mistral_tokenizers
from tests.scripts import scripted
from tests.serve.servers import serving
from tests.serve.test_api import complete
from tests.serve.test_constraints import closed, formatted

QUESTION = [{"role": "user", "content": "How is the weather?"}]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "", "parameters": PARAMETERS}}
    for name in ("weather", "time")
]
CALL = '[TOOL_CALLS] [{"name":"weather","arguments": {"city": "Oslo"}}]'
SCRIPTS = {" is": " Paris, of course.", "[/INST]": CALL, "[/TOOL_RESULTS]": " Sunny today"}
CAPITAL = "The capital of France is"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = scripted(tmp_path_factory.mktemp("scripted"), SCRIPTS)
    flags = "--max-context", 50_000, "--draft-effort", 0.3, "--threads", 1
    with serving(folder, folder / "log", *flags) as served:
        yield served


def chat(client, messages=QUESTION, **fields):
    return client.chat.completions.create(model="any", messages=messages, tools=TOOLS, **fields)


@pytest.mark.parametrize(
    ("stop", "wanted"),
    [
        (None, " Paris, of course."),
        (["ari"], " P"),
        ("s, o", " Pari"),
        (["course", " Paris"], ""),
        (["", ". But"], " Paris, of course."),
    ],
)
def test_a_completion_keeps_its_space_and_stops_inside_a_token(client, stop, wanted):
    (choice,) = complete(client, CAPITAL, stop=stop).choices
    assert (choice.text, choice.finish_reason) == (wanted, "stop")
    chunks = complete(client, CAPITAL, stop=stop, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == wanted


def test_echoed_tokens_point_into_the_text(client):
    (choice,) = complete(client, CAPITAL, echo=True, logprobs=1, max_tokens=1).choices
    assert choice.text == CAPITAL + " Paris" and choice.finish_reason == "length"
    assert choice.logprobs.tokens[:3] == ["<s>", " The", " capital"]
    assert choice.logprobs.text_offset == [0, 0, 3, 11, 14, 21, 24]


def test_the_server_drafts(client):
    drafts = [complete(client, CAPITAL, num_draft_tokens=n).usage for n in (2, 0)]
    assert drafts[0].completion_tokens_details.accepted_prediction_tokens >= 2
    assert drafts[1].completion_tokens_details is None


def test_a_tool_calls_round_trip(client):
    reply = chat(client)
    (choice,), (call,) = reply.choices, reply.choices[0].message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "weather",
        {"city": "Oslo"},
    )
    assert len(call.id) == 9 and call.id.isalnum()
    assert reply.usage.prompt_tokens == len(mistral_tokenizers.chat_ids("v3", QUESTION, TOOLS))

    result = {"role": "tool", "tool_call_id": call.id, "content": "sun"}
    reply = chat(client, [*QUESTION, choice.message, result])
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        "Sunny today",
        "stop",
    )
    messages = [*QUESTION, choice.message.model_dump(exclude_none=True), result]
    assert reply.usage.prompt_tokens == len(mistral_tokenizers.chat_ids("v3", messages, TOOLS))


def test_a_streamed_tool_call(client):
    with client.chat.completions.stream(model="any", messages=QUESTION, tools=TOOLS) as stream:
        (choice,) = stream.get_final_completion().choices
    assert (choice.finish_reason, choice.message.role) == ("tool_calls", "assistant")
    assert [call.function.arguments for call in choice.message.tool_calls] == ['{"city": "Oslo"}']


def test_a_call_that_is_cut_short_comes_as_content(client):
    (choice,) = chat(client, max_tokens=4).choices
    assert choice.finish_reason == "length" and not choice.message.tool_calls
    assert len(choice.message.content) > len("[TOOL_CALLS]") and CALL.startswith(
        choice.message.content
    )


def test_tool_choice(client):
    def length(tools):
        return len(mistral_tokenizers.chat_ids("v3", QUESTION, tools))

    assert chat(client, tool_choice="none").usage.prompt_tokens == length(None)
    forced = chat(client, tool_choice={"type": "function", "function": {"name": "weather"}})
    assert forced.usage.prompt_tokens == length(TOOLS[:1])
    assert forced.choices[0].message.tool_calls[0].function.name == "weather"
    with pytest.raises(openai.BadRequestError, match="not among tools"):
        chat(client, tool_choice={"type": "function", "function": {"name": "other"}})


def test_a_schema_holds_with_sentencepiece(client):
    """The model would rather call a tool, and some letters have no token but their bytes."""
    schema = closed(città={"enum": ["Kraków ☂", " 𓀀 "]}, n={"type": "string", "maxLength": 5})
    for choice in chat(
        client, temperature=1, seed=0, n=3, tool_choice="none", **formatted(schema)
    ).choices:
        jsonschema.validate(json.loads(choice.message.content), schema)


def test_ctrl_c_during_a_reply_ends_the_server_cleanly(server, client):
    """A thread that ends while it holds MLX's state aborts the process, with another status.

    It ends this module's server, so it comes last.
    """
    endless = {"max_tokens": 40_000, "logit_bias": {"2": -100, "1500": 50}, "stream": True}
    running, waiting = complete(client, **endless), complete(client, **endless)
    next(running)
    half_sent = server.send("POST", "/v1/completions", **{"Content-Length": "100"})
    before = server.log.read_text()
    server.process.send_signal(signal.SIGINT)
    for stream in (running, waiting):
        with pytest.raises(openai.APIError, match="the server is stopping"):
            list(stream)
    assert server.process.wait(20) == 130
    assert server.log.read_text().removeprefix(before) == "interrupted\n"
    half_sent.close()
