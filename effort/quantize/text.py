"""The calibration text, effort's own or a person's, as windows of tokens."""

from __future__ import annotations

import datetime
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from effort.errors import EffortError
from effort.io import files

SHIPPED = Path(__file__).with_name("text.jsonl")
HELD_OUT = Path(__file__).with_name("held_out.jsonl")  # model-written: prose, code, chat, in turn
WINDOW = 512
LEAST_TOKENS = 2048
MAX_BYTES = 256 << 20

Document = str | list[Any]  # a text, or a chat's messages

_TEXT_KEYS = ("text", "content")
_CHAT_KEYS = ("messages", "conversations", "conversation", "chat_messages", "contents")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_PAIRS = (("prompt", "completion"), ("prompt", "response"), ("instruction", "output"))
_ROLES = {"human": "user", "developer": "system"}
_ROLES |= dict.fromkeys(("gpt", "model", "bot", "ai"), "assistant")
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_SPACE = re.compile(r"\s*")
_PIECE = 4000  # characters of a long text at once: a sample of a book need not tokenize it all
_DAY = datetime.date(2025, 1, 1)  # some templates print the date, and a fit must be repeatable


def read(path: Path) -> list[Document]:
    """A JSON or JSON Lines file of texts or chats, known by its name. Any other file is a text."""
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
    found: list[Document] = []
    for line, value in _values(text, path):
        found += _documents(value, f"{path}, line {line}")
    if all(isinstance(each, list) and len(each) == 1 for each in found):  # a message a line
        return [[message for each in found for message in each]] if found else []
    return found


def _values(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """One value after another, whether each has a line or many, with the line that it starts on."""
    decoder, line, done = json.JSONDecoder(), 1, 0
    at = _SPACE.match(text).end()  # type: ignore[union-attr]
    while at < len(text):
        line, done = line + text.count("\n", done, at), at
        try:
            value, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise EffortError(f"{path} is not JSON or JSON Lines: {error}") from None
        yield line, value
        at = _SPACE.match(text, end).end()  # type: ignore[union-attr]


def _documents(value: Any, where: str) -> list[Document]:
    if isinstance(value, str):
        return [value]
    if isinstance(value, list):
        if value and all(map(_role, value)):
            return [[_message(each, where) for each in value]]
        return [document for each in value for document in _documents(each, where)]
    if _role(value):
        return [[_message(value, where)]]
    fields = value if isinstance(value, dict) else {}
    if isinstance(fields.get("mapping"), dict):
        return _documents(_last_branch(fields["mapping"], fields.get("current_node")), where)
    for key in _CHAT_KEYS:
        if isinstance(fields.get(key), list):
            return _documents(fields[key], where)
    for asked, answered in _PAIRS:
        if isinstance(fields.get(asked), str) and isinstance(fields.get(answered), str):
            question = f"{fields[asked]}\n\n{fields.get('input') or ''}".strip()
            turns = ("user", question), ("assistant", fields[answered])
            return [[{"role": role, "content": content} for role, content in turns]]
    for key in _TEXT_KEYS:
        if isinstance(fields.get(key), str):
            return [fields[key]]
    raise EffortError(
        f'{where}: a record needs "text", "messages", or "prompt" and "completion", '
        f"and this is {json.dumps(value):.60}"
    )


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


def _message(value: dict[str, Any], where: str) -> dict[str, Any]:
    """In OpenAI's form. Of a list of parts, only the text is kept."""
    role = _role(value) or ""
    if value.keys().isdisjoint((*_CONTENT_KEYS, "tool_calls")):
        raise EffortError(
            f'{where}: a message needs "content", and this is {json.dumps(value):.60}'
        )
    content = next((value[key] for key in _CONTENT_KEYS if value.get(key)), "")
    if isinstance(content, list):
        parts = (part.get("text") if isinstance(part, dict) else part for part in content)
        content = "".join(part for part in parts if isinstance(part, str))
    calls = {key: value[key] for key in ("tool_calls", "tool_call_id") if value.get(key)}
    return {"role": _ROLES.get(role, role), "content": str(content), **calls}


def windows(
    path: Path | None, tokenizer: Any, tokens: int, context: int | None, warn: Callable[[str], None]
) -> np.ndarray:
    """Up to `tokens` tokens, as `[windows, length]`: the start of effort's text, or from all over
    a person's."""
    documents = read(path or SHIPPED)
    pieces = [piece for document in documents for piece in _pieces(document)]
    if path:
        pieces = [pieces[n] for n in np.random.default_rng(0).permutation(len(pieces))]
    opening = prompt_opening(tokenizer)
    length, chat_starts = min(WINDOW, context or WINDOW, tokens), []
    refusals: list[EffortError] = []
    stream: list[int] = []
    for piece in pieces:
        chat_starts += [len(stream)] * (not isinstance(piece, str))
        stream += _encode_any(piece, tokenizer, refusals)
        if len(stream) >= tokens:
            break
    if refusals:
        warn(f"{len(refusals)} of the chats are read as plain text: {refusals[0]}")
    if len(stream) < min(LEAST_TOKENS, tokens):
        raise EffortError(
            f"{path or SHIPPED} has {len(stream)} tokens, and a fit needs {LEAST_TOKENS}: "
            "add more text, or leave out --calibration"
        )
    if path and len(stream) < tokens // 2:
        warn(
            f"{path} has only {len(stream)} tokens, where this model wants {tokens}: "
            "the fit will be worse than with more text, or without --calibration"
        )
    body = length - len(opening)
    count = min(len(stream) // body, tokens // length)
    found = np.array(stream[: count * body], np.int32).reshape(count, body)
    # In use, a chat's first token is the model's first, which it treats like no other.
    firsts = dict(divmod(start, body) for start in reversed(chat_starts))
    for number, window in enumerate(() if opening else found):
        window[:] = np.roll(window, -firsts.get(number, 0))
    return np.hstack([np.full((count, len(opening)), opening, np.int32), found])


def held_out(
    tokenizer: Any, tokens: int, context: int | None, length: int | None = None
) -> np.ndarray:
    """Up to `tokens` tokens that no fit calibrates on, as `[windows, length]`: about 4,000 exist.

    The windows are of prose, code and chat in turn, so by default they are short enough for all
    three: 768 tokens are three windows of 256. `context` is the most that the model takes.
    """
    documents, opening = read(HELD_OUT), prompt_opening(tokenizer)
    length = length or max(min(WINDOW, context or WINDOW, tokens // 3), 2)
    body, kinds = length - len(opening), []
    for first in range(3):
        stream = [t for each in documents[first::3] for t in _encode_any(each, tokenizer, [])]
        stream = stream[len(opening) :] if stream[: len(opening)] == opening else stream
        kinds.append([stream[n : n + body] for n in range(0, len(stream) - body + 1, body)])
    found = [opening + each for turn in itertools.zip_longest(*kinds) for each in turn if each]
    if not found:
        raise EffortError(f"the built-in text is too short for a window of {length} tokens")
    return np.array(found[: max(tokens // length, 1)], np.int32)


def prompt_opening(tokenizer: Any) -> list[int]:
    """BOS, if real prompts start with it, whether the tokenizer adds it or the chat template."""
    bos = tokenizer.bos_token_id
    if bos is None or tokenizer.encode("")[:1] == [bos]:
        return [] if bos is None else [bos]
    turns = [{"role": role, "content": "Hello"} for role in ("user", "assistant", "user")]
    chat = _encode_any(turns, tokenizer, [])
    # Some tokenizers give the name of BOS to the marker that starts every turn.
    return [bos] if chat[0] == bos and chat.count(bos) == 1 else []


def _encode_any(document: Document, tokenizer: Any, refusals: list[EffortError]) -> list[int]:
    """A chat that the template refuses, as for two user messages in a row, is read as a text."""
    try:
        return encode(document, tokenizer)
    except EffortError as error:
        refusals.append(error)
        return encode(_plain(document), tokenizer)


def _pieces(document: Document) -> list[Document]:
    """A long chat is cut where the user speaks, so that each part is a chat."""
    if isinstance(document, str):
        return [document[at : at + _PIECE] for at in range(0, len(document.rstrip()), _PIECE)]
    pieces: list[Any] = []
    size = 0
    for message in document:
        if not pieces or (size >= _PIECE and message["role"] == "user"):
            pieces.append([])
            size = 0
        pieces[-1].append(message)
        size += len(message["content"])
    return pieces


def _plain(chat: Any) -> str:
    return "\n\n".join(message["content"] for message in chat)


def _whole_characters(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    return text.encode(errors="replace").decode()


def encode(document: Document, tokenizer: Any) -> list[int]:
    if isinstance(document, str):
        gap = tokenizer.encode("\n\n", add_special_tokens=False)
        return [*tokenizer.encode(_whole_characters(document)), *gap]
    if not tokenizer.has_chat_template:
        return encode(_plain(document), tokenizer)
    chat = [message | {"content": _whole_characters(message["content"])} for message in document]
    return list(tokenizer.apply_chat_template(chat, **_dated(tokenizer.chat_template)))


def _dated(template: Any) -> dict[str, str]:
    """The day goes into the template's text, since transformers passes it no function of ours."""
    if not isinstance(template, str) or not _TODAY.search(template):
        return {}
    return {"chat_template": _TODAY.sub(lambda call: json.dumps(_DAY.strftime(call[2])), template)}
