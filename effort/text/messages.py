"""OpenAI-style messages, in the forms that templates and Mistral's tokenizers take."""

import contextlib
import hashlib
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from mlx_lm.tool_parsers import mistral

from effort.errors import EffortError
from effort.text import json_text

Message = dict[str, Any]

_MISTRAL_ID = re.compile("[a-zA-Z0-9]{9}")
_CALL_ID = re.compile(r"\[CALL_ID\]\s*\w*")


def plain(messages: Iterable[Any]) -> list[Message]:
    """Copies whose content is one text, and whose tool calls have objects as arguments."""
    copies = []
    for given in messages:
        if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
            raise EffortError(f"a message needs a role and content, but one is {given!r:.60}")
        message = {key: value for key, value in given.items() if value is not None}
        message["content"] = _text(message.get("content", ""))
        if message["role"] == "developer":
            message["role"] = "system"
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [_call(call) for call in calls]
        copies.append(message)
    return copies


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    for part in parts:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        if kind != "text" or not isinstance(part.get("text"), str):
            raise EffortError(f"a message can hold only text, not {kind!r:.60}")
    return "".join(part["text"] for part in parts)


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise EffortError(f"a tool call needs a function with a name, but one is {call!r:.60}")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):  # a model may have written them wrongly
            arguments = json_text.loads(arguments)
    given = {key: value for key, value in call.items() if value is not None}
    return given | {"function": {**function, "arguments": arguments}}


def name_results(messages: list[Message]) -> None:
    """Some templates give a result under its tool's name, which the APIs leave to be looked up."""
    names = {}
    for message in messages:
        for call in message.get("tool_calls", ()):
            names[str(call.get("id"))] = call["function"].get("name")
        if message["role"] == "tool" and (name := names.get(str(message.get("tool_call_id")))):
            message.setdefault("name", name)


def new_call_id() -> str:
    return secrets.token_hex(5)[:9]


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Hash each call's id, in place, to the nine letters or digits that Mistral demands."""
    for message in messages:
        calls = [(call, "id") for call in message.get("tool_calls", ())]
        for holder, key in [(message, "tool_call_id"), *calls]:
            if key in holder and not _MISTRAL_ID.fullmatch(text := str(holder[key])):
                holder[key] = hashlib.sha256(text.encode()).hexdigest()[:9]
    return messages


def parse_mistral_calls(text: str, tools: Any = None) -> Any:
    """mlx-lm's parser would take the id in `name[CALL_ID]id[ARGS]` for the name."""
    return mistral.parse_tool_call(_CALL_ID.sub("", text), tools)
