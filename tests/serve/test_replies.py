"""Each family's reply as thoughts, content and calls, wherever its tokens happen to end."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from effort.serve.apis.tools import tool_of
from effort.text.chat import Chat, ChatEncoder
from effort.text.events import Text, Thought, ToolCall
from effort.text.replies import MarkupParser
from effort.text.tools import ToolChoice
from tests.serve.dialects import DIALECTS, OSLO, TAGGED, THINKERS, tokenizer_of

CLOCK = tool_of("clock", "", {"type": "object", "properties": {"city": {"type": "string"}}}, False)
CALL = ToolCall("clock", OSLO)


def read(name, reply, question="Time?", stops=(), **asked):
    """Its thoughts, content and calls. A model may spell a marker in pieces, to the same effect."""
    tokenizer = tokenizer_of(name)
    chat = Chat([{"role": "user", "content": question}], **{"tools": [CLOCK]} | asked)
    reply_format, results = ChatEncoder(tokenizer).encode(chat).reply_format, []
    for pieces in ([reply], reply):
        parser, parts = MarkupParser(tokenizer, reply_format, stops), []
        for piece in pieces:
            for token in tokenizer.encode(piece, add_special_tokens=False):
                parts += [] if parser.stopped else parser.add(token)
        parts += parser.finish()
        said = ["".join(p.text for p in parts if isinstance(p, kind)) for kind in (Thought, Text)]
        results.append((*said, [part for part in parts if isinstance(part, ToolCall)]))
    assert results[0] == results[1], reply
    return results[0]


@pytest.mark.parametrize("name", DIALECTS)
def test_words_and_a_call_are_told_from_thoughts(name):
    dialect, thoughts = DIALECTS[name], "Easy." * (name in THINKERS)
    words = dialect.answer.format("Noon, 12 < 13 {é}.")
    assert read(name, dialect.thinking.format(words)) == (thoughts, "Noon, 12 < 13 {é}.", [])
    assert read(name, dialect.thinking.format(dialect.call)) == (thoughts, "", [CALL])


@pytest.mark.parametrize(
    ("name", "reply", "content", "count"),
    [
        ("smollm3", f'<tool_call>{{"name": "clock", "arguments": {OSLO}}}</tool_call>', "", 1),
        ("qwen3", f"Let me see.\n\n{TAGGED}\n{TAGGED}", "Let me see.", 2),
        ("qwen3", TAGGED.removesuffix("</tool_call>"), "", 1),
        (
            "qwen3",
            f"<tool_call>{json.dumps({'name': 'clock', 'arguments': OSLO})}</tool_call>",
            "",
            1,
        ),
        ("llama3", "<|python_tag|>" + DIALECTS["llama3"].call, "", 1),
        ("llama3", "; ".join([DIALECTS["llama3"].call] * 2), "", 2),
        ("llama3", f'{{"type": "function", "name": "clock", "parameters": {OSLO}}}', "", 1),
        ("gemma2", f'```json\n{{"name": "clock", "arguments": {OSLO}}}\n```', "", 1),
        ("gemma4", DIALECTS["gemma4"].call * 2, "", 2),
        ("magistral", "So." + DIALECTS["magistral"].call * 2, "So.", 2),
        ("magistral", f"[TOOL_CALLS]clock[CALL_ID]a1b2c3d4e[ARGS]{OSLO}", "", 1),
        ("gpt-oss", f" to=functions.clock<|channel|>commentary json<|message|>{OSLO}", "", 1),
        (
            "gpt-oss",
            "<|channel|>commentary<|message|>So.<|end|><|start|>assistant"
            + DIALECTS["gpt-oss"].call,
            "So.",
            1,
        ),
    ],
)
def test_other_ways_to_call(name, reply, content, count):
    assert read(name, reply) == ("", content, [CALL] * count)
    assert read(name, reply, tool_choice=ToolChoice(parallel=False))[2] == [CALL]


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("llama3", '{"name": "Ada", "parameters": {}}'),
        ("llama3", DIALECTS["llama3"].call + " is how I would call it."),
        ("qwen3", '<tool_call>{"name": "clock", "argu'),
        ("qwen3", "Write <tool_call>this</tool_call> to call."),
        ("qwen3", '<tool_call>{"name": "clock", "arguments": {"city": NaN}}</tool_call>'),
        ("qwen3", "The <think> tag opens thoughts."),
    ],
)
def test_what_only_looks_like_markup_is_content(name, reply):
    assert read(name, reply) == ("", reply, [])


def test_a_forbidden_call_is_content():
    assert read("qwen3", TAGGED, tool_choice=ToolChoice(())) == ("", TAGGED, [])


def test_an_argument_may_mention_the_closing_tag():
    reply = TAGGED.replace("Oslo", "</tool_call>")
    assert read("qwen3", reply)[2] == [ToolCall("clock", '{"city": "</tool_call>"}')]


def test_a_call_among_thoughts_counts_only_as_their_end():
    assert read("qwen3", f"<think>Maybe {TAGGED}</think>No.")[1:] == ("No.", [])
    assert read("qwen3", f"<think>So {TAGGED}")[1:] == ("", [CALL])


@pytest.mark.parametrize("name", THINKERS)
def test_a_stop_string_cuts_the_content_only(name):
    dialect = DIALECTS[name]
    reply = dialect.thinking.replace("Easy.", "A\n\nB").format(dialect.answer.format("C\n\nD"))
    assert read(name, reply, stops=["\n\n"]) == ("A\n\nB", "C", [])


@pytest.mark.parametrize("question", ["What does <think> do?", "Explain <think>"])
@pytest.mark.parametrize("name", ["qwen3", "smollm3"])
def test_a_tag_in_the_question_opens_no_thoughts(name, question):
    assert read(name, "A tag.", question) == ("", "A tag.", [])


@given(st.text("ab", max_size=12), st.lists(st.text("ab", min_size=2), max_size=2))
def test_text_is_given_up_to_the_first_stop_string(reply, stops):
    ends = [reply.find(stop) + len(stop) for stop in stops if stop in reply]
    seen = reply[: min(ends, default=None)]
    wanted = seen[: min((seen.find(stop) for stop in stops if stop in seen), default=None)]
    tokenizer = tokenizer_of("base")
    parser, said = MarkupParser(tokenizer, stops=stops), ""
    for token in tokenizer.encode(seen):
        assert not parser.stopped
        said += "".join(part.text for part in parser.add(token))
    assert parser.stopped == bool(ends)
    assert said + "".join(part.text for part in parser.finish()) == wanted
