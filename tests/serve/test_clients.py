"""The makers' own clients, on each of the three APIs."""

import json
from typing import Literal, NamedTuple

import anthropic
import openai
import pydantic
import pytest

from effort.runtime.engine import Logprobs, sequence
from tests.serve.dialects import DIALECTS, OSLO, TAGGED, THINKERS

QUESTION = [{"role": "user", "content": "What is the time in Oslo?"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "clock", "description": "Tells the time", "parameters": SCHEMA}


class Heard(NamedTuple):
    thoughts: str
    text: str
    calls: list  # each an id, a name and arguments
    reason: str
    turn: list  # as the next request takes it


class ChatCompletions:
    tools = ({"type": "function", "function": FUNCTION},)
    reasons = "stop", "tool_calls", "length"
    limit = "max_completion_tokens"

    def ask(self, served, said, stream=False, **fields):
        api, fields = served.client.chat.completions, {"model": "any", "messages": said} | fields
        if stream:
            with api.stream(**fields) as events:
                deltas = [event.delta for event in events if event.type == "content.delta"]
                (choice,) = events.current_completion_snapshot.choices
            assert "".join(deltas) == (choice.message.content or "")
        else:
            (choice,) = api.create(**fields).choices
        message = choice.message
        calls = [(c.id, c.function.name, c.function.arguments) for c in message.tool_calls or ()]
        thoughts = getattr(message, "reasoning", "")
        return Heard(thoughts, message.content or "", calls, choice.finish_reason, [message])

    def result(self, call, text):
        return {"role": "tool", "tool_call_id": call, "content": text}

    def parse(self, served, kind, **fields):
        api = served.client.chat.completions
        reply = api.parse(model="any", messages=QUESTION, response_format=kind, extra_body=fields)
        return reply.choices[0].message.parsed


class Responses:
    tools = ({"type": "function"} | FUNCTION,)
    reasons = "completed", "completed", "incomplete"
    limit = "max_output_tokens"

    def ask(self, served, said, stream=False, **fields):
        api, fields = served.client.responses, {"model": "any", "input": said} | fields
        if stream:
            with api.stream(**fields) as streamed:
                events = list(streamed)
            reply = events[-1].response
            assert [event.sequence_number for event in events] == list(range(len(events)))
            deltas = [e.delta for e in events if e.type == "response.output_text.delta"]
            assert "".join(deltas) == reply.output_text
        else:
            raw = api.with_raw_response.create(**fields)
            reply = openai.types.responses.Response.model_validate_json(raw.text)
        items = reply.output
        calls = [(i.call_id, i.name, i.arguments) for i in items if i.type == "function_call"]
        thoughts = "".join(i.content[0].text for i in items if i.type == "reasoning")
        return Heard(thoughts, reply.output_text, calls, reply.status, items)

    def result(self, call, text):
        return {"type": "function_call_output", "call_id": call, "output": text}

    def parse(self, served, kind, **fields):
        api = served.client.responses
        return api.parse(
            model="any", input=QUESTION, text_format=kind, extra_body=fields
        ).output_parsed


class Messages:
    tools = ({"name": "clock", "description": "Tells the time", "input_schema": SCHEMA},)
    reasons = "end_turn", "tool_use", "max_tokens"
    limit = "max_tokens"
    _usual = (("model", "any"), ("max_tokens", 2000), ("thinking", {"type": "adaptive"}))

    def ask(self, served, said, stream=False, **fields):
        api, fields = served.anthropic.messages, dict(self._usual, messages=said) | fields
        if stream:
            with api.stream(**fields) as events:
                streamed, reply = "".join(events.text_stream), events.get_final_message()
        else:
            raw = api.with_raw_response.create(**fields).http_response
            reply = anthropic.types.Message.model_validate_json(raw.text)
        blocks = reply.content
        text = "".join(b.text for b in blocks if b.type == "text")
        assert not stream or streamed == text
        calls = [(b.id, b.name, json.dumps(b.input)) for b in blocks if b.type == "tool_use"]
        thoughts = "".join(b.thinking for b in blocks if b.type == "thinking")
        turn = [{"role": "assistant", "content": blocks}]
        return Heard(thoughts, text, calls, reply.stop_reason, turn)

    def result(self, call, text):
        block = {"type": "tool_result", "tool_use_id": call, "content": text}
        return {"role": "user", "content": [block]}

    def parse(self, served, kind, **fields):
        usual = dict(self._usual, messages=QUESTION)
        return served.anthropic.messages.parse(
            **usual, output_format=kind, extra_body=fields
        ).parsed_output


APIS = ChatCompletions(), Responses(), Messages()
each_api = pytest.mark.parametrize("api", APIS, ids=lambda api: type(api).__name__)
whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Sky(pydantic.BaseModel):
    kind: Literal["sun", "rain"]
    windy: bool


class Forecast(pydantic.BaseModel):
    city: Literal["Oslo", "Kraków"]
    today: Sky
    tomorrow: Sky | None


@each_api
def test_parse_gives_a_pydantic_model_from_random_weights(server, api):
    fields = {"temperature": 1, "max_tokens": 500, "max_output_tokens": 500}
    forecasts = [api.parse(server, Forecast, seed=seed, **fields) for seed in range(3)]
    assert all(isinstance(each, Forecast) for each in forecasts)
    assert len(set(map(repr, forecasts))) > 1


@whole_and_streamed
@each_api
@pytest.mark.parametrize(
    "name",
    ["smollm3", *(pytest.param(n, marks=pytest.mark.slow) for n in DIALECTS if n != "smollm3")],
)
def test_a_call_is_followed_by_its_result(speaking, name, api, stream):
    dialect, thoughts = DIALECTS[name], "Easy." * (name in THINKERS)
    served = speaking(name).saying(dialect.thinking.format(dialect.call))
    heard = api.ask(served, QUESTION, stream, tools=list(api.tools))
    ((call, *made),) = heard.calls
    assert (heard.thoughts, heard.text, made) == (thoughts, "", ["clock", OSLO])
    assert heard.reason == api.reasons[1] and "Tells the time" in served.engine.prompt

    served.saying(dialect.thinking.format(dialect.answer.format("It is 12:07 ☀")))
    said = [*QUESTION, *heard.turn, api.result(call, "7 past 12")]
    heard = api.ask(served, said, stream, tools=list(api.tools))
    assert heard[:4] == (thoughts, "It is 12:07 ☀", [], api.reasons[0])
    after_the_question = served.engine.prompt.partition("in Oslo?")[2]
    assert 0 < after_the_question.index("Oslo") < after_the_question.index("7 past 12")


@whole_and_streamed
@each_api
def test_words_then_two_calls(speaking, api, stream):
    served = speaking("smollm3").saying(f"Wait.\n{TAGGED}\n{TAGGED.replace('Oslo', 'Rome')}")
    heard = api.ask(served, QUESTION, stream, tools=list(api.tools))
    assert heard.text == "Wait." and len({call[0] for call in heard.calls}) == 2
    assert [json.loads(call[2])["city"] for call in heard.calls] == ["Oslo", "Rome"]


@whole_and_streamed
@each_api
def test_a_reply_that_is_cut_says_so(speaking, api, stream):
    heard = api.ask(speaking("smollm3").saying("It is noon."), QUESTION, stream, **{api.limit: 5})
    assert (heard.text, heard.reason) == ("It is", api.reasons[2])


def test_without_a_limit_a_reply_runs_to_its_end_or_the_contexts(speaking, monkeypatch):
    served, long = speaking("smollm3"), "word " * 104
    assert APIS[0].ask(served.saying(long), QUESTION)[1:4] == (long, [], "stop")
    monkeypatch.setattr(served.engine, "context", 60)
    reply = served.client.chat.completions.create(model="any", messages=QUESTION)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (60, "length")
    assert APIS[2].ask(served, QUESTION).reason == "model_context_window_exceeded"


@whole_and_streamed
@each_api
def test_a_failure_has_the_apis_own_shape(speaking, monkeypatch, api, stream):
    def fail(*_, **__):
        raise MemoryError

    served = speaking("smollm3").saying("Fine.")
    with monkeypatch.context() as patch:
        patch.setattr(served.engine, "add", fail)
        with pytest.raises((openai.APIError, anthropic.APIError), match="out of memory"):
            api.ask(served, QUESTION, stream)
    assert api.ask(served, QUESTION, stream).text == "Fine."


def test_anthropics_errors(server):
    ask = APIS[2].ask
    image = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
    for said, words in (
        (image, "image"),
        ([{"role": "user", "content": "é" * 40_000}], "too long"),
    ):
        with pytest.raises(anthropic.BadRequestError, match=words) as refused:
            ask(server, said)
        assert refused.value.body["type"] == "error"
        assert refused.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(anthropic.AuthenticationError) as refused:
        server.anthropic.with_options(api_key="wrong").models.list()
    assert refused.value.body["error"]["type"] == "authentication_error"
    listed = [model.id for model in server.anthropic.models.list()]
    assert listed == [model.id for model in server.client.models.list()]


def test_anthropics_counts_stops_and_thinking(speaking):
    served = speaking("smollm3").saying("<think>Hm.</think>One. Two.")
    api, fields = served.anthropic.messages, {"model": "any", "messages": QUESTION}
    fields |= {"system": "Be brief.", "tools": APIS[2].tools}
    reply = api.create(**fields, max_tokens=99, stop_sequences=[" T"])
    assert [(block.type, block.text) for block in reply.content] == [("text", "One.")]
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", " T")
    assert served.engine.prompt.endswith("<think></think>")
    count = len(served.engine.tokenizer.encode(served.engine.prompt))
    assert api.count_tokens(**fields).input_tokens == reply.usage.input_tokens == count


def test_a_response_carries_on_from_a_stored_one(speaking):
    served = speaking("smollm3").saying(TAGGED)
    create, tools = served.client.responses.create, APIS[1].tools
    first = create(model="any", input="Time?", instructions="Be brief.", tools=tools)
    result = APIS[1].result(first.output[0].call_id, "7 past 12")
    unkept = create(model="any", input=[result], previous_response_id=first.id, store=False)
    prompt = served.engine.prompt
    assert prompt.index("Time?") < prompt.index("Oslo") < prompt.index("7 past 12")
    assert "Be brief." not in prompt
    for kind in {"type": "item_reference"}, {}:
        reference = {"id": first.output[0].id} | kind
        create(model="any", input=[{"role": "user", "content": "Time?"}, reference, result])
        assert served.engine.prompt == prompt
    with pytest.raises(openai.BadRequestError) as refused:
        create(model="any", input="And?", previous_response_id=unkept.id)
    assert refused.value.code == "previous_response_not_found"


def test_a_function_in_a_namespace(speaking):
    served = speaking("smollm3").saying(TAGGED.replace("clock", "home__clock"))
    tools = [{"type": "namespace", "name": "home", "description": "", "tools": APIS[1].tools}]
    heard = APIS[1].ask(served, QUESTION, tools=tools)
    assert [(item.namespace, item.name) for item in heard.turn] == [("home", "clock")]
    APIS[1].ask(
        served, [*QUESTION, *heard.turn, APIS[1].result(heard.calls[0][0], "")], tools=tools
    )
    assert served.engine.prompt.count("home__clock") == 2
    with pytest.raises(openai.BadRequestError, match="web_search is not supported"):
        APIS[1].ask(served, QUESTION, tools=[{"type": "web_search"}])


def test_logprobs_have_an_entry_for_each_token_of_the_content(speaking):
    served = speaking("smollm3").saying("<think>Hm.</think>Café. No")
    fields = {"model": "any", "messages": QUESTION, "logprobs": True}
    for stop, text in ((None, "Café. No"), (" N", "Café.")):
        (choice,) = served.client.chat.completions.create(**fields, stop=stop).choices
        assert bytes(entry.bytes[0] for entry in choice.logprobs.content).decode() == text
    reply = served.client.responses.create(model="any", input="Hi", top_logprobs=2)
    assert len(reply.output[1].content[0].logprobs) == len("Café. No".encode())


@pytest.mark.parametrize("value", [float("nan"), -float("inf")])
def test_a_logprob_that_is_no_number_is_still_json(speaking, monkeypatch, value):
    monkeypatch.setattr(
        sequence, "score", lambda _, token, *__: Logprobs(token, value, [(5, value)])
    )
    served, fields = speaking("smollm3").saying("Hi"), {"top_logprobs": 1, "logprobs": True}
    for path in ("chat/completions", "completions", "responses"):
        body = fields | {
            "messages": QUESTION,
            "prompt": "Hi" * (path == "completions"),
            "input": "Hi",
        }
        status, _, answer = served.fetch("POST", f"/v1/{path}", body)
        assert status == 200 and "-9999" in json.dumps(answer)
