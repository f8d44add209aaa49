"""The calibration text, built in or a person's, and the held-out text, as windows of tokens."""

from __future__ import annotations

import datetime
import functools
import itertools
import json
import lzma
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from effort.errors import EffortError
from effort.quantize.records import Document, Message, as_text, read

SHIPPED = Path(__file__).with_name("text.jsonl")
HELD_OUT = Path(__file__).with_name("held_out.jsonl")  # model-written: prose, code, chat, in turn
WINDOW = 512

# A text has its full say unless the built-in one compresses to this many times its size, or has
# this many times its distinct tokens.
_MOST_INFORMATION, _MOST_VOCABULARY = 3, 4
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_PIECE = 4000  # characters of a long text at once: a sample of a book need not tokenize it all
_DAY = datetime.date(2025, 1, 1)  # some templates print the date, and a fit must be repeatable


def windows(
    source: Path | Sequence[Any] | None,
    tokenizer: Any,
    tokens: int,
    context: int | None,
    warn: Callable[[str], None],
) -> np.ndarray:
    """Up to `tokens` tokens of calibration, as `[windows, length]`.

    `source` is what `records.read` takes, and is sampled from all over. The built-in text, from
    its start, stands in for None, and makes up for a text that is short or repetitive.
    """
    opening, length = prompt_opening(tokenizer), min(WINDOW, context or WINDOW, tokens)
    body, refusals = length - len(opening), list[EffortError]()
    wanted = tokens // length * body
    stream, chat_starts = _stream(_pieces(read(SHIPPED)), tokenizer, wanted, refusals)
    if source is not None:
        pieces, name = _pieces(read(source)), source if isinstance(source, Path) else "calibration"
        shuffled = (pieces[n] for n in np.random.default_rng(0).permutation(len(pieces)))
        own, starts = _stream(shuffled, tokenizer, wanted, refusals := [])
        if not own:
            raise EffortError(f"{name} has 0 tokens: add some text, or leave out --calibration")
        kept = min(len(own), max(int(wanted * _variety(own, stream)), 1))
        if kept < wanted:
            why = "is short" if kept == len(own) else "has little variety"
            warn(f"{name} {why}: it gives {kept} tokens, and the built-in text the rest")
        stream = own[:kept] + stream
        chat_starts = [n for n in starts if n < kept] + [kept + n for n in chat_starts]
    if refusals:
        warn(f"{len(refusals)} of the chats are read as plain text: {refusals[0]}")
    count = min(len(stream), wanted) // body
    found = np.array(stream[: count * body], np.int32).reshape(count, body)
    # In use, a prompt's first token is the model's first, which it treats like no other.
    firsts = dict(divmod(start, body) for start in reversed(chat_starts))
    for number, window in enumerate(found):
        # After the opening BOS, a second one moves to the window's end.
        shift = int(window[0] == opening[0]) if opening else firsts.get(number, 0)
        window[:] = np.roll(window, -shift)
    return np.hstack([np.full((count, len(opening)), opening, np.int32), found])


def _stream(
    pieces: Iterable[Document], tokenizer: Any, tokens: int, refusals: list[EffortError]
) -> tuple[list[int], list[int]]:
    """The first `tokens` tokens of the pieces, end to end, and where each chat starts."""
    stream: list[int] = []
    chat_starts: list[int] = []
    for piece in pieces:
        chat_starts += [len(stream)] * (not isinstance(piece, str))
        stream += _encode_any(piece, tokenizer, refusals)
        if len(stream) >= tokens:
            break
    return stream[:tokens], chat_starts


def _variety(own: list[int], built_in: list[int]) -> float:
    """The share of a calibration that these tokens can fill without starving its Hessians."""
    ours, theirs = (len(lzma.compress(np.array(ids, "<u4").tobytes())) for ids in (own, built_in))
    vocabulary = len(set(own)) / len(set(built_in))
    return min(_MOST_INFORMATION * ours / theirs, _MOST_VOCABULARY * vocabulary, 1)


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
    if bos is None:
        return []
    if tokenizer.encode("")[:1] == [bos]:
        return [bos]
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
        return encode(document if isinstance(document, str) else as_text(document), tokenizer)


def _pieces(documents: list[Document]) -> list[Document]:
    """Long documents, cut up. A chat is cut where the user speaks, so that each part is a chat."""
    pieces: list[Any] = []
    for document in documents:
        if isinstance(document, str):
            pieces += [document[n : n + _PIECE] for n in range(0, len(document.rstrip()), _PIECE)]
            continue
        size = 0
        for number, message in enumerate(document):
            if not number or (size >= _PIECE and message["role"] == "user"):
                pieces.append([])
                size = 0
            pieces[-1].append(message)
            size += len(message["content"])
    return pieces


def _whole_characters(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    return text.encode(errors="replace").decode()


def encode(document: Document, tokenizer: Any) -> list[int]:
    """A text and the gap after it, or a chat through the model's template."""
    if isinstance(document, str):
        gap = tokenizer.encode("\n\n", add_special_tokens=False)
        return [*tokenizer.encode(_whole_characters(document)), *gap]
    if not tokenizer.has_chat_template:
        return encode(as_text(document), tokenizer)
    chat = json.loads(_whole_characters(json.dumps(document, ensure_ascii=False, default=repr)))
    dated = _dated(tokenizer.chat_template)
    if any(message.keys() & {"reasoning_content", "tool_calls"} for message in chat):
        render = functools.partial(tokenizer.apply_chat_template, tokenize=False, **dated)
        rendered = render(chat)
        has_calls = rendered != render([_without(message, ["tool_calls"]) for message in chat])
        chat = [_restored(message, rendered, has_calls) for message in chat]
    return list(tokenizer.apply_chat_template(chat, **dated))


def _restored(message: Message, rendered: str, has_calls: bool) -> Message:
    """Move into the content any reasoning or calls that the template left out of `rendered`."""
    has_reasoning = message.get("reasoning_content", "").strip() in rendered
    lost = ["reasoning_content"] * (not has_reasoning) + ["tool_calls"] * (not has_calls)
    moved = {key: message[key] for key in ("content", *lost) if key in message}
    return _without(message, lost) | {"content": as_text([moved])}


def _without(message: Message, keys: list[str]) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def _dated(template: Any) -> dict[str, str]:
    """The day goes into the template's text, since transformers passes it no function of ours."""
    if not isinstance(template, str) or not _TODAY.search(template):
        return {}
    return {"chat_template": _TODAY.sub(lambda call: json.dumps(_DAY.strftime(call[2])), template)}
