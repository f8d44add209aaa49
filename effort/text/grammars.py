"""The grammar of a whole reply, for llguidance: free thoughts, then calls or formatted content.

Markers are plain text here, as they are to `MarkupParser`, so the two agree on where each part
begins. llguidance's lexer never backtracks, which is why each stretch of fixed text between two
JSON values is one terminal. A rule marked `[lazy]` ends at its first match.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from llguidance import gbnf_to_lark

from effort.text import json_text, schemas
from effort.text.calls import CallSyntax
from effort.text.chat import Chat
from effort.text.replies import CHANNEL, END, MESSAGE, START, ReplyFormat
from effort.text.schemas import GrammarError
from effort.text.tools import OutputFormat, Schema, Tool

# llguidance recurses once for each of a chain of references or rules, and its time grows with the
# square of an object's optional properties.
MOST_SUBSCHEMAS = 2_000
MOST_SCHEMA_CHARACTERS = 500_000
MOST_GRAMMAR_CHARACTERS = 50_000

ANY_OBJECT: Schema = {"type": "object"}
_JSON_OPTIONS = {
    # Given room for any amount of white space, a small model may never leave it.
    "whitespace_pattern": r" |\n[ \t]{0,20}",
    "json_allow_general_unicode_escapes": True,
}
_ANYTHING = "(?s:.*)"
_GAP = r"[ \n]{0,2}"

Grammar = dict[str, Any]  # one of llguidance's, which others can refer to by its name


def of_schema(schema: Schema) -> Grammar:
    text = json.dumps(schema, ensure_ascii=False)
    if len(text) > MOST_SCHEMA_CHARACTERS:
        raise GrammarError(f"it is longer than {MOST_SCHEMA_CHARACTERS} characters")
    count = sum(isinstance(each, dict) for level in json_text.levels([schema]) for each in level)
    if count > MOST_SUBSCHEMAS:
        raise GrammarError(f"it holds more than {MOST_SUBSCHEMAS} objects")
    if schemas.inexact_constants(schema):  # a list of texts keeps every digit
        listed = schema["enum"] if isinstance(schema.get("enum"), list) else [schema.get("const")]
        others = {key: value for key, value in schema.items() if key != "enum"}
        if texts := [text for text in map(json.dumps, listed) if not schemas.fault(others, text)]:
            return {"lark_grammar": f"start: /{'|'.join(map(_literal, texts))}/"}
    # A schema's own options could tell llguidance to skip what it cannot enforce.
    return {"json_schema": schemas.enforceable(schema) | {"x-guidance": _JSON_OPTIONS}}


def of_output(output: OutputFormat) -> Grammar:
    if output.grammar is None:
        return of_schema(output.schema or {})
    if len(output.grammar) > MOST_GRAMMAR_CHARACTERS:
        raise GrammarError(f"it is longer than {MOST_GRAMMAR_CHARACTERS} characters")
    try:
        return {"lark_grammar": gbnf_to_lark.any_to_lark(output.grammar)}
    except Exception as error:  # it has no error type of its own
        raise GrammarError(f"it is not GBNF: {error!s:.300}") from None


def of_arguments(tool: Tool) -> Grammar:
    if tool.parameters.get("type", "object") != "object":
        raise GrammarError("its type is not object")
    return of_schema(tool.parameters | ANY_OBJECT)


def of_reply(
    chat: Chat, reply_format: ReplyFormat, content: Grammar | None, arguments: Sequence[Grammar]
) -> list[Grammar]:
    """`arguments` has a grammar for each of the format's tools. The first result is the reply's."""
    rules = _Channels if reply_format.channels else _Markers
    lark = rules(reply_format, chat.tool_choice.required, content is not None).lark()
    named = [grammar | {"name": f"arguments{n}"} for n, grammar in enumerate(arguments)]
    if content is not None:
        named.append(content | {"name": "content"})
    return [{"lark_grammar": lark}, *named]


def _literal(text: str) -> str:
    """As a regular expression, in the dialect of Rust's that Lark holds between slashes."""
    return re.sub(r"[^\w]", lambda match: f"\\x{{{ord(match[0]):x}}}", text)


def _name(tool: Tool) -> str:
    return _literal(json_text.dumps(tool.name))


class _Markers:
    """For a model that marks its thoughts and calls within one message."""

    def __init__(self, reply_format: ReplyFormat, required: bool, formatted: bool) -> None:
        self._format, self._required, self._formatted = reply_format, required, formatted
        self._rules: list[str] = []

    def lark(self) -> str:
        reply_format = self._format
        answer, thoughts = self._answer(), f"{_ANYTHING}{_literal(reply_format.think_end)}"
        if reply_format.first == "thoughts":
            start = f"{self._lazy(thoughts)} /\\n{{1,2}}/? answer"
        elif reply_format.think_start:
            opening = self._lazy(_GAP + _literal(reply_format.think_start))
            start = f"({opening} {self._lazy(thoughts)} /\\n{{1,2}}/?)? answer"
        else:
            start = "answer"
        return "\n".join([f"start: {start}", f"answer: {answer}", *self._rules])

    def _lazy(self, pattern: str) -> str:
        self._rules.append(f"until{len(self._rules)}[lazy]: /{pattern}/")
        return f"until{len(self._rules) - 1}"

    def _answer(self) -> str:
        syntax = self._format.syntax
        if syntax is None:
            return "@content"
        start = _literal(syntax.start)
        if self._required:
            return self._unmarked(syntax) if syntax.bare else self._calls(syntax, f"/{start}/")
        if self._formatted:
            return f"@content | {self._calls(syntax, f'/{start}/')}"
        words = f"/{_ANYTHING}/"
        calls = self._calls(syntax, self._lazy(_ANYTHING + start))
        return f"{words} | {calls}" + (f" | {self._unmarked(syntax)}" if syntax.bare else "")

    def _calls(self, syntax: CallSyntax, opening: str) -> str:
        """`opening` ends with the first call's marker. The turn ends with the last call."""
        start, end = _literal(syntax.start), _literal(syntax.end)
        if syntax.layout == "args":
            heads = [
                rf"/{_literal(tool.name)}(\[CALL_ID\][a-zA-Z0-9]{{9}})?\[ARGS\]/ @arguments{n}"
                for n, tool in enumerate(self._format.tools)
            ]
            call, before, between, after = " | ".join(heads), "", f"/{start}/", ""
        elif syntax.layout == "list":
            call, before, between, after = self._object(syntax), r"/ ?\[/", '","', '"]"'
        else:
            call, before = self._object(syntax), ""
            between, after = f"/{_GAP}{start}/", ""
            call = f"({call}) /{_GAP}{end}/" if end else call
        self._rules.append(f"call: {call}")
        several = self._format.parallel_calls and not syntax.bare
        return f"{opening} {before} call {f'({between} call)*' if several else ''} {after}"

    def _object(self, syntax: CallSyntax) -> str:
        return " | ".join(
            rf'/{_GAP}\{{"name": ?{_name(tool)}, ?"{syntax.arguments_key}": ?/ @arguments{n} "}}"'
            for n, tool in enumerate(self._format.tools)
        )

    def _unmarked(self, syntax: CallSyntax) -> str:
        """Where words are allowed too, every spelling that the parser would take for a call."""
        if self._required:
            return self._object(syntax)
        lead = r'\s*\{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*'
        return " | ".join(
            rf'{self._lazy(lead + _name(tool))} /, ?"{syntax.arguments_key}": ?/ @arguments{n} "}}"'
            for n, tool in enumerate(self._format.tools)
        )


class _Channels(_Markers):
    """For gpt-oss, whose thoughts, calls and content are messages, each with its header."""

    def lark(self) -> str:
        reply_format = self._format
        channel, message = _literal(CHANNEL), _literal(MESSAGE)
        as_json = rf"(( | ?{_literal('<|constrain|>')})json)?{message}"
        if reply_format.first == "content":  # the prompt ends with the header
            return "start: @content"
        answers = []
        for n, tool in enumerate(reply_format.tools):
            to = _literal(f" to=functions.{tool.name}")
            header = f"({channel}commentary{to}|{to}{channel}commentary){as_json}"
            answers.append(f"/{header}/ @arguments{n}")
        if self._formatted and not self._required:
            answers.append(f"/{channel}final{as_json}/ @content")
        elif not self._required:
            marker = "|".join(map(_literal, (END, START, CHANNEL)))
            self._rules.append(f"WORDS: /{_ANYTHING}/ & ~/{_ANYTHING}({marker}){_ANYTHING}/")
            answers.append(f"/{channel}final{message}/ WORDS")
        thoughts = ""
        if reply_format.think_start:
            opening, words = _literal(reply_format.think_start), _ANYTHING + _literal(END)
            thoughts = f"(/{opening}/ {self._lazy(words)} /{_literal(START)}assistant/)?"
        return "\n".join([f"start: {thoughts} ({' | '.join(answers)})", *self._rules])
