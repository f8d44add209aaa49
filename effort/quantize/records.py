"""Reads calibration texts and chats in the forms that people save them in."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from effort.errors import EffortError
from effort.io import files

MAX_BYTES = 256 << 20

Message = dict[str, Any]  # in OpenAI's form, with any thinking in `reasoning_content`
Document = str | list[Message]

_TEXT_KEYS = ("text", "content")
_CHAT_KEYS = ("messages", "conversations", "conversation", "chat_messages", "contents")
_SYSTEM_KEYS = ("system", "system_prompt", "system_instruction", "systemInstruction", "tools")
_QUESTION_KEYS = ("prompt", "instruction", "context", "input", "question")  # joined in this order
_ANSWER_KEYS = ("completion", "response", "output", "answer", "chosen")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_ROLES = {"human": "user", "developer": "system"}
_ROLES |= dict.fromkeys(("gpt", "model", "bot", "ai"), "assistant")
# The types of block that hold no text.
_MEDIA = re.compile(r"image|audio|video|file|document|inline_?[dD]ata|redacted|content_type")
_SPACE = re.compile(r"\s*")


def read(source: Path | Sequence[Any]) -> list[Document]:
    """A list of texts, chats or records; a JSON or JSON Lines file of them; or any text file."""
    try:
        if isinstance(source, Path):
            found = _read_file(source)
        elif isinstance(source, list | tuple):
            found = _documents(source, "calibration")
        else:
            raise EffortError(f"calibration is a path or a list of texts, not {source!r:.60}")
    except RecursionError:
        raise EffortError(
            "the calibration text is not JSON of any depth that can be read"
        ) from None
    alone = [each[0] for each in found if isinstance(each, list) and len(each) == 1]
    return [alone] if alone and len(alone) == len(found) else found  # a message a line


def _read_file(path: Path) -> list[Document]:
    if not path.is_file():
        raise EffortError(f"the calibration text {path} is not a file")
    if path.stat().st_size > MAX_BYTES:
        limit = files.size_text(MAX_BYTES)
        raise EffortError(f"{path} is past the limit of {limit}: a fit reads under 1 MB of it")
    text = files.read_text(path)
    if "\0" in text:
        raise EffortError(f"{path} is not UTF-8 text")
    if path.suffix.lower() not in (".json", ".jsonl", ".ndjson"):
        return [text]
    values = _values(text, path)
    return [each for line, value in values for each in _documents(value, f"{path}, line {line}")]


def _values(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """One value after another, whether each has a line or many, with the line that it starts on."""
    decoder, line, done = json.JSONDecoder(), 1, 0
    at = _SPACE.match(text).end()  # type: ignore[union-attr]
    while at < len(text):
        line, done = line + text.count("\n", done, at), at
        try:
            value, end = decoder.raw_decode(text, at)
        except ValueError as error:
            raise EffortError(f"{path} is not JSON or JSON Lines: {error}") from None
        yield line, value
        at = _SPACE.match(text, end).end()  # type: ignore[union-attr]


def _documents(value: Any, where: str) -> list[Document]:
    if isinstance(value, str):
        return [value]
    if isinstance(value, list | tuple):
        if value and all(map(_role, value)):
            return [_turns(value, "user", where)]
        return [document for each in value for document in _documents(each, where)]
    if _role(value):
        return [_messages(value, where)]
    fields = value if isinstance(value, dict) else {}
    if isinstance(fields.get("mapping"), dict):
        return _documents(_last_branch(fields["mapping"], fields.get("current_node")), where)
    found = _body(fields, where)
    if found is None:
        raise EffortError(
            f'{where}: a record needs "text", "messages", or "prompt" and "completion", '
            f"and this is {_json(value):.60}"
        )
    system = "\n\n".join(_words(fields[key]) for key in _SYSTEM_KEYS if fields.get(key))
    return [_with_system(system, document) for document in found] if system else found


def _body(fields: dict[str, Any], where: str) -> list[Document] | None:
    """A record's chat or text, without its system prompt."""
    for key in _CHAT_KEYS:
        if isinstance(fields.get(key), list):
            return _documents(fields[key], where)
    asked = [fields[key] for key in _QUESTION_KEYS if isinstance(fields.get(key), str | list)]
    answered = [key for key in _ANSWER_KEYS if isinstance(fields.get(key), str | list)]
    if asked and answered:
        if all(isinstance(part, str) for part in asked):
            asked = ["\n\n".join(filter(None, asked)).strip()]
        answer = _turns(fields[answered[0]], "assistant", where)
        if answer and (reasoning := _first(fields, _REASONING_KEYS)):
            answer[-1]["reasoning_content"] = _words(reasoning)
        earlier = fields["history"] if isinstance(fields.get("history"), list) else []
        turns = [(earlier, "user"), *((part, "user") for part in asked if part)]
        return [[m for part, role in turns for m in _turns(part, role, where)] + answer]
    for text in (fields[key] for key in _TEXT_KEYS if isinstance(fields.get(key), str)):
        before = [words for words in map(_words, asked) if words not in text]
        return ["\n\n".join([*before, text])]
    return None


def _with_system(system: str, document: Document) -> Document:
    if isinstance(document, str):
        return f"{system}\n\n{document}"
    own = [message["content"] for message in document[:1] if message["role"] == "system"]
    return [{"role": "system", "content": "\n\n".join([*own, system])}, *document[len(own) :]]


def _turns(value: Any, role: str, where: str) -> list[Message]:
    """A list of messages, or of pairs of a question and its answer, or else what `role` says."""
    if not isinstance(value, str) and all(map(_role, value)):
        return [message for each in value for message in _messages(each, where)]
    if all(isinstance(each, list) and len(each) == 2 for each in value) and value:
        said = (turn for pair in value for turn in zip(("user", "assistant"), pair, strict=True))
        return [{"role": who, "content": _words(words)} for who, words in said]
    return [{"role": role, "content": _words(value)}]


def _last_branch(nodes: dict[str, Any], last: Any) -> list[dict[str, Any]]:
    """ChatGPT's export has a tree of messages, with a branch for each edit."""
    nodes, messages = dict(nodes), []
    last = last or next(reversed(nodes), None)
    while isinstance(node := nodes.pop(str(last), None), dict):
        match node.get("message"):
            case {"author": {"role": "user" | "assistant" as role}, "content": {"parts": parts}}:
                messages.append({"role": role, "content": parts})
        last = node.get("parent")
    return messages[::-1]


def _role(value: Any) -> str | None:
    keys = ("role", "from", "sender") if isinstance(value, dict) else ()
    return next((value[key].lower() for key in keys if isinstance(value.get(key), str)), None)


def _messages(value: dict[str, Any], where: str) -> list[Message]:
    """One message, or several if it holds tools' results. Pictures and sounds are left out."""
    role = _role(value) or ""
    if value.keys().isdisjoint((*_CONTENT_KEYS, *_REASONING_KEYS, "tool_calls", "function_call")):
        raise EffortError(f'{where}: a message needs "content", and this is {_json(value):.60}')
    content, thoughts = _first(value, _CONTENT_KEYS) or "", [_first(value, _REASONING_KEYS)]
    calls = list(value["tool_calls"]) if isinstance(value.get("tool_calls"), list) else []
    parts: list[Any] = [*content] if isinstance(content, list) else [content]
    parts += [{"functionCall": value["function_call"]}] if value.get("function_call") else []
    said, results = [], []
    for part in parts:
        match part:  # Anthropic's blocks, and Gemini's parts
            case {"type": "thinking", "thinking": thought} | {"thought": True, "text": thought}:
                thoughts.append(thought)
            case ({"type": "tool_use"} as call) | {"functionCall": dict(call)}:
                arguments = _first(call, ("input", "args", "arguments")) or {}
                function = {"name": call.get("name"), "arguments": arguments}
                calls.append({"id": call.get("id", ""), "type": "function", "function": function})
            case ({"type": "tool_result"} as result) | {"functionResponse": dict(result)}:
                words = _words(_first(result, ("content", "response")))
                call_id = _first(result, ("tool_use_id", "id")) or ""
                results.append({"role": "tool", "content": words, "tool_call_id": call_id})
            case _:
                said.append(_words(part))
    extras = {
        "reasoning_content": _words(thoughts),
        "tool_calls": calls,
        "tool_call_id": value.get("tool_call_id"),
    }
    message: Message = {"role": _ROLES.get(role, role), "content": "".join(said)}
    message |= {key: extra for key, extra in extras.items() if extra}
    if message["role"] == "assistant":
        return [message, *results]
    return results + [message] * (bool(message["content"]) or not results)


def _words(value: Any) -> str:
    """The text of a string or of content blocks. Any other value, such as a tool, is its JSON."""
    match value:
        case str(words) | {"text": str(words)}:
            return words
        case list(parts) | {"parts": list(parts)}:
            return "".join(map(_words, parts))
        case None:
            return ""
        case dict() if _MEDIA.search(str(value.get("type") or next(iter(value), ""))):
            return ""
    return _json(value)


def _first(fields: dict[str, Any], keys: Sequence[str]) -> Any:
    return next(filter(None, map(fields.get, keys)), None)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, skipkeys=True, default=repr)


def as_text(chat: list[Message]) -> str:
    """All that a chat holds, for a model whose template cannot take it."""
    keys = "reasoning_content", "content", "tool_calls"
    return "\n\n".join(_words(message[key]) for message in chat for key in keys if key in message)
