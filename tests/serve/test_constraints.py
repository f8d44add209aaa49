"""Formats and choices of tools, against a model that would rather say something else."""

import json

import jsonschema
import openai
import pytest

from effort.text import grammars, schemas
from tests.serve.dialects import DIALECTS, OSLO, THINKERS
from tests.serve.test_api import complete
from tests.serve.test_clients import APIS, QUESTION

CHAT = APIS[0]
BIG = 1234567890123456789


def closed(**properties):
    rest = {"required": [*properties], "additionalProperties": False}
    return {"type": "object", "properties": properties} | rest


CITY = closed(city={"enum": ["Oslo", "Rome"]})
SCHEMAS = {"clock": CITY, "bell": closed(loud={"type": "boolean"}), "nap": closed()}


def tools(strict=False, **schemas):
    return [
        {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}
        for name, schema in (schemas or SCHEMAS).items()
    ]


def named(name):
    return {"type": "function", "function": {"name": name}}


def formatted(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    }


def called(heard):
    """The names, once the arguments are seen to fit."""
    for _, name, arguments in heard.calls:
        jsonschema.validate(json.loads(arguments), SCHEMAS[name])
    assert (heard.text, heard.reason) == ("", "tool_calls")
    return {name for _, name, _ in heard.calls}


# One dialect for each way in which a grammar is laid out. The others repeat them.
_LAYOUTS = ("mistral", "magistral", "llama3", "qwen3.5", "smollm3", "gpt-oss")
each_dialect = pytest.mark.parametrize(
    "name", [n if n in _LAYOUTS else pytest.param(n, marks=pytest.mark.slow) for n in DIALECTS]
)


@each_dialect
def test_thoughts_are_free_and_the_answer_is_held(speaking, name):
    dialect, thoughts = DIALECTS[name], "Easy." * (name in THINKERS)
    served = speaking(name).saying(dialect.thinking.format(dialect.answer.format("I would not.")))
    heard = CHAT.ask(served, QUESTION, **formatted(CITY))
    assert (heard.thoughts.strip(), heard.reason) == (thoughts, "stop")
    jsonschema.validate(json.loads(heard.text), CITY)

    heard = CHAT.ask(served, QUESTION, tools=tools(), tool_choice=named("bell"))
    assert (heard.thoughts.strip(), called(heard), len(heard.calls)) == (thoughts, {"bell"}, 1)
    fields = {"tools": tools(), "tool_choice": "required", "parallel_tool_calls": False}
    assert called(CHAT.ask(served, QUESTION, reasoning_effort="none", **fields))


@each_dialect
def test_a_strict_tool_leaves_words_free_and_holds_its_arguments(speaking, name):
    dialect, served = DIALECTS[name], speaking(name)
    fields = {"tools": tools(strict=True), "parallel_tool_calls": False}
    served.saying(dialect.thinking.format(dialect.answer.format("No {need} <at> all.")))
    assert CHAT.ask(served, QUESTION, **fields)[1:4] == ("No {need} <at> all.", [], "stop")
    served.saying(dialect.thinking.format(dialect.call.replace("Oslo", "Paris")))
    assert called(CHAT.ask(served, QUESTION, **fields))


def test_gpt_oss_cannot_run_a_tools_name_into_the_next_word(speaking):
    served = speaking("gpt-oss").saying("<|channel|>commentary to=functions.napjson<|message|>{}")
    assert called(CHAT.ask(served, QUESTION, tools=tools(), tool_choice="required")) == {"nap"}


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools(speaking, mode):
    served = speaking("smollm3").saying(DIALECTS["smollm3"].call)
    allowed = {"mode": mode, "tools": [named("bell"), named("nap")]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    heard = CHAT.ask(served, QUESTION, tools=tools(), tool_choice=choice, parallel_tool_calls=False)
    assert called(heard) < {"bell", "nap"} and "clock" in served.engine.prompt


@pytest.mark.parametrize(
    ("api", "choice"),
    [
        (APIS[1], "required"),
        (APIS[1], {"type": "function", "name": "clock"}),
        (APIS[2], {"type": "any"}),
        (APIS[2], {"type": "tool", "name": "clock"}),
    ],
)
def test_the_other_apis_force_a_call_too(speaking, api, choice):
    offered = [api.tools[0] | {"parameters": CITY, "input_schema": CITY}]
    heard = api.ask(speaking("smollm3").saying("No."), QUESTION, tools=offered, tool_choice=choice)
    assert heard.text == "" and {call[1] for call in heard.calls} == {"clock"}


def test_with_a_format_and_tools_the_model_may_do_either(speaking):
    served, fields = (
        speaking("smollm3"),
        formatted(closed(a={"type": "string"})) | {"tools": tools()},
    )
    assert called(CHAT.ask(served.saying(DIALECTS["smollm3"].call), QUESTION, **fields))
    data = '{"a": "<tool_call> and <think> are tags"}'
    assert CHAT.ask(served.saying(data), QUESTION, **fields)[:3] == ("", data, [])


def test_json_object_is_any_object_and_nothing_after_it(speaking):
    served = speaking("smollm3").saying('{"a": [1, {"b": null}]} Anything else?')
    heard = CHAT.ask(served, QUESTION, response_format={"type": "json_object"})
    assert (json.loads(heard.text), heard.reason) == ({"a": [1, {"b": None}]}, "stop")


@pytest.mark.parametrize("space", [" ", "\n", "\n  "])
def test_white_space_cannot_go_on_for_ever(speaking, space):
    served = speaking("smollm3").saying("{" + space * 200 + OSLO[1:])
    assert len(CHAT.ask(served, QUESTION, **formatted(CITY)).text) < 120


def _between(**bounds):
    return {"type": "number", **bounds}


@pytest.mark.parametrize(
    ("schema", "script"),
    [
        ({"enum": [BIG]}, "1234567890123456768"),
        ({"type": "integer", "enum": [BIG, "a", -BIG]}, '"a"'),
        ({"const": {"id": BIG}}, ""),
        (_between(exclusiveMinimum=0, maximum=0.5), "0"),
        (closed(default=_between(minimum=-1.5, exclusiveMaximum=-1)), '{"default":-1}'),
        (_between(minimum=-0.5, exclusiveMaximum=0), "-0"),
        ({"type": "object", "properties": {f"p{n}": {} for n in range(520)}}, '{"p1":1,"p400":2}'),
    ],
    ids=range(7),
)
def test_a_reply_that_stops_is_valid(speaking, schema, script):
    served = speaking("smollm3").saying(script)
    fields = {"logit_bias": {"256": 100, "92": 50}, "stop": ["4", "0", "1"], "max_tokens": 60}
    heard = CHAT.ask(served, QUESTION, reasoning_effort="none", **formatted(schema), **fields)
    assert heard.reason == "stop"
    jsonschema.validate(json.loads(heard.text), schema)


def test_a_reply_that_gets_past_its_grammar_is_an_error(speaking, monkeypatch):
    monkeypatch.setattr(schemas, "enforceable", lambda schema: schema)
    served, schema = speaking("smollm3"), closed(a=_between(exclusiveMinimum=0, maximum=0.5))
    call = '<tool_call>{"name": "f", "arguments": {"a":0}}</tool_call>'
    for script, fields in ('{"a":0}', formatted(schema)), (call, {"tools": tools(True, f=schema)}):
        with pytest.raises(openai.InternalServerError, match="broke its schema"):
            CHAT.ask(served.saying(script), QUESTION, **fields)
    tenths = formatted(_between(multipleOf=0.1))  # which doubles would call invalid
    assert CHAT.ask(served.saying("0.3"), QUESTION, **tenths).text == "0.3"


def test_llama_cpps_fields(client):
    fields = {"temperature": 1, "seed": 0, "n": 4, "max_tokens": 200}
    reply = complete(client, grammar='root ::= ("yes" | "no") [1-3]', **fields)
    assert all(c.text[:-1] in ("yes", "no") and c.text[-1] in "123" for c in reply.choices)
    for choice in complete(client, json_schema=CITY, **fields).choices:
        jsonschema.validate(json.loads(choice.text), CITY)
    reply = client.chat.completions.create(
        model="any", messages=QUESTION, extra_body={"grammar": 'root ::= " a b"'}
    )
    assert reply.choices[0].message.content == " a b"


def _chain(length):
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"type": "string", "pattern": "(?=a)b"}, "regex|look"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"$ref": "other.json"}, "other.json"),
        (closed(id={"enum": [BIG]}), f"{BIG} has too many digits"),
        ({"patternProperties": {"^[ab]$": {}}, "minProperties": 2}, "minProperties"),
        (_chain(grammars.MOST_SUBSCHEMAS), f"more than {grammars.MOST_SUBSCHEMAS}"),
        ({"const": "a" * grammars.MOST_SCHEMA_CHARACTERS}, "longer than"),
    ],
    ids=range(11),
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_its_cause(server, schema, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refused:
        CHAT.ask(server, QUESTION, **formatted(schema))
    assert refused.value.param == "response_format"


def test_the_longest_chain_of_references_is_enforced(server):
    assert (
        CHAT.ask(server, QUESTION, **formatted(_chain(grammars.MOST_SUBSCHEMAS - 3))).text == "null"
    )


def test_only_a_strict_tool_is_refused_for_its_schema(speaking):
    served = speaking("smollm3").saying(DIALECTS["smollm3"].call)
    schema = closed(city={"type": "string", "format": "town"})
    with pytest.raises(openai.BadRequestError, match=r"tool clock cannot be enforced.*town"):
        CHAT.ask(served, QUESTION, tools=tools(True, clock=schema))
    assert called(CHAT.ask(served, QUESTION, tools=tools(clock=schema), tool_choice="required"))


@pytest.mark.parametrize("grammar", ["root ::= (", "root ::= missing", "no grammar"])
def test_a_bad_grammar(client, grammar):
    with pytest.raises(openai.BadRequestError, match="grammar cannot be enforced"):
        complete(client, grammar=grammar)
