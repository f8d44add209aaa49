"""The ways in which models write a tool call."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from effort.text import json_text
from effort.text.events import ToolCall
from effort.text.tools import Tool

_DECODER = json.JSONDecoder(strict=False)  # models leave line breaks in their strings
_BETWEEN_CALLS = re.compile(r"[\s;,]*")
_CALL_KEYS = {"name", "arguments", "parameters", "type", "id"}


@dataclass(frozen=True)
class CallSyntax:
    """A call stands between `start` and `end`, or from `start` to the end of the turn.

    Whatever the model's own syntax, `{"name": ..., "arguments": ...}` is understood there too, so
    a constraint can hold any model's arguments to a schema.
    """

    start: str
    end: str = ""
    # How a call is spelled when it is constrained: as that object, as one of a list of them, as
    # Mistral's `name[ARGS]{...}`, or as a message of gpt-oss that is addressed to the tool.
    layout: Literal["object", "list", "args", "channel"] = "object"
    arguments_key: str = "arguments"
    bare: bool = False  # a reply that is only a call needs no `start`
    parser: Callable[[str, Any], Any] | None = None  # mlx-lm's, for the model's own syntax

    def read(self, text: str, tools: Sequence[Tool]) -> tuple[list[ToolCall], str]:
        """The calls in what followed `start`, if any, and the text after them."""
        calls, rest = read_json_calls(text, self.start)
        if calls or self.parser is None:
            return calls, rest
        try:
            definitions = [tool.definition for tool in tools]
            parsed = self.parser(json_text.without_lone_surrogates(text), definitions or None)
            listed = parsed if isinstance(parsed, list) else [parsed]
            return [call_of(each["name"], each.get("arguments", {})) for each in listed], ""
        except Exception:  # a model can write anything, and the parsers share no error type
            return [], text

    def spell(self, name: str, arguments: Any) -> str:
        """For a template that has no place for an earlier call."""
        call = json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)
        if self.layout == "list":
            return f"{self.start}[{call}]"
        return f"{self.start}\n{call}\n{self.end}"


# Hermes' tags, which Qwen and SmolLM3 share. A model with no syntax of its own is taught these.
TAGGED = CallSyntax("<tool_call>", "</tool_call>")
LLAMA = CallSyntax("<|python_tag|>", arguments_key="parameters", bare=True)
GRANITE = CallSyntax("<|tool_call|>", layout="list")
HARMONY = CallSyntax("", "<|end|>", layout="channel")


def call_of(name: Any, arguments: Any) -> ToolCall:
    """A call, or a ValueError or RecursionError. `arguments` is an object, or its JSON."""
    if isinstance(arguments, str):
        arguments = _DECODER.decode(json_text.without_lone_surrogates(arguments) or "{}")
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("a call needs a name, and an object as its arguments")
    if json_text.depth(arguments) > json_text.DEEPEST:
        raise ValueError("the arguments are nested too deep")
    return ToolCall(name, json_text.dumps(arguments))


def read_json_calls(text: str, start: str) -> tuple[list[ToolCall], str]:
    """The objects, or lists of them, at the head of `text`. `start` may come between them."""
    calls: list[ToolCall] = []
    rest = json_text.without_lone_surrogates(text)
    while True:
        ahead = _BETWEEN_CALLS.sub("", rest, count=1).removeprefix(start).lstrip()
        try:
            value, end = _DECODER.raw_decode(ahead)
            calls += [_json_call(each) for each in (value if isinstance(value, list) else [value])]
        except (ValueError, RecursionError):
            return calls, rest if calls else text
        rest = ahead[end:]


def _json_call(value: Any) -> ToolCall:
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict):
        raise ValueError("a call is an object")
    given = [value[key] for key in ("arguments", "parameters") if key in value]
    if not given and not value.keys() <= _CALL_KEYS:
        raise ValueError("the object is data that happens to have a name")
    return call_of(value.get("name"), (given[0] if given else None) or {})
