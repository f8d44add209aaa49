"""One reply as an entry of `choices`: whole, or as what is new since the last chunk."""

from __future__ import annotations

import codecs
import json
from typing import Any

from mlx_lm.generate import TextStateMachine, make_text_state_machine

from effort.runtime.engine.generation import Step
from effort.runtime.engine.sampling import Logprobs
from effort.serve.schema import ChatRequest, TextRequest
from effort.serve.tasks import Prompt

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Choice:
    """`add` each step, and `finish`. `take` empties it, and gives None if there is nothing new."""

    def __init__(self, index: int, tokenizer: Any) -> None:
        self._index, self._tokenizer = index, tokenizer
        self._text, self._scores = "", list[Logprobs]()
        self._finish: str | None = None

    def scored(self, scores: list[Logprobs]) -> None:
        self._scores += scores

    def add(self, step: Step) -> None:
        self._write(step.text)
        if step.score:
            self._scores.append(step.score)

    def finish(self, reason: str) -> None:
        self._finish = reason

    def take(self) -> Json | None:
        if not (self._finish or self._text or self._scores or self._has_more()):
            return None
        logprobs = self._logprobs()
        taken = {"index": self._index, **self._content(), "logprobs": logprobs}
        self._text, self._scores = "", []
        return taken | {"finish_reason": self._finish}

    def _write(self, text: str) -> None:
        self._text += text

    def _has_more(self) -> bool:
        return False

    def _content(self) -> Json:
        return {"text": self._text}

    def _logprobs(self) -> Json | None:
        content = [
            self._entry(score.token, score.logprob)
            | {"top_logprobs": [self._entry(*other) for other in score.top]}
            for score in self._scores
        ]
        return {"content": content} if content else None

    def _entry(self, token: int, logprob: float) -> Json:
        spelled = self._tokenizer.token_bytes(token)
        return {
            "id": token,
            "token": _shown(spelled),
            "logprob": max(logprob, _IMPOSSIBLE),
            "bytes": list(spelled),
        }


def _shown(spelled: bytes) -> str:
    """A token that is only part of a character is written as OpenAI writes it."""
    try:
        return spelled.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)


class TextChoice(Choice):
    def __init__(self, index: int, tokenizer: Any, request: TextRequest, prompt: Prompt) -> None:
        super().__init__(index, tokenizer)
        spelled = b"".join(map(tokenizer.token_bytes, prompt.tokens)).decode(errors="replace")
        text = spelled if prompt.text is None else prompt.text
        self._text = text if request.echo else ""
        # Echoed tokens can spell more than the text, as with a first `<s>`.
        self._offset = len(text) - len(spelled) if request.echo else len(text)
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._first_token = prompt.tokens[0]
        self._unscored: list[int] = []

    def scored(self, scores: list[Logprobs]) -> None:
        super().scored(scores)
        self._unscored = [self._first_token]  # nothing comes before it

    def _logprobs(self) -> Json | None:
        """OpenAI's columns for a completion, beside mlx-lm's `content`."""
        content = (super()._logprobs() or {}).get("content", [])
        unscored, self._unscored = self._unscored, []
        tokens = [*unscored, *(entry["id"] for entry in content)]
        if not tokens:
            return None
        spelled, blank = [*map(self._tokenizer.token_bytes, tokens)], [None] * len(unscored)
        tops = [
            {other["token"]: other["logprob"] for other in (entry, *entry["top_logprobs"][::-1])}
            for entry in content
        ]
        return {
            "tokens": [*map(_shown, spelled)],
            "token_logprobs": blank + [entry["logprob"] for entry in content],
            "top_logprobs": blank + [dict(reversed(top.items())) for top in tops],
            "text_offset": [*map(self._advance, spelled)],
            "content": content,
        }

    def _advance(self, spelled: bytes) -> int:
        start = self._offset
        self._offset += len(self._characters.decode(spelled))
        return max(start, 0)


class ChatChoice(Choice):
    """Parts the reply into its content, its reasoning and its tool calls."""

    def __init__(self, index: int, tokenizer: Any, request: ChatRequest, prompt: Prompt) -> None:
        super().__init__(index, tokenizer)
        self._request, self._part = request, _first_part(tokenizer, prompt)
        self._state = make_text_state_machine(tokenizer).make_state(self._part)
        self._reasoning, self._call = "", ""
        self._calls: list[Json] = []
        self._calls_made = 0
        self._opening = {"role": "assistant"}

    def _write(self, text: str) -> None:
        self._state, segments = TextStateMachine.split(self._state, text)
        for part, segment in segments:
            self._file(part, segment)

    def _file(self, part: str, text: str) -> None:
        if self._part == "tool" and part != "tool":
            self._end_call()
        self._part = part
        if part == "tool":
            self._call += text
        elif part == "reasoning":
            self._reasoning += text
        elif part == "normal":
            self._text += text

    def finish(self, reason: str) -> None:
        self._state, rest, part = TextStateMachine.flush(self._state)
        self._file(part, rest)
        self._file("normal", "")
        super().finish("tool_calls" if self._calls_made and reason == "stop" else reason)

    def _end_call(self) -> None:
        text, self._call = self._call, ""
        try:
            parsed = self._tokenizer.tool_parser(text, self._request.tools or None)
            listed = parsed if isinstance(parsed, list) else [parsed]
            calls = [_call(call, self._tokenizer.new_tool_call_id()) for call in listed]
        except Exception:  # a model can write anything, and the parsers share no error type
            self._text += self._tokenizer.tool_call_start + text
            return
        for call in calls:
            if self._request.parallel_tool_calls or not self._calls_made:
                self._calls.append(call | ({"index": self._calls_made} if self._streamed else {}))
                self._calls_made += 1

    @property
    def _streamed(self) -> bool:
        return self._request.stream

    def _has_more(self) -> bool:
        return bool(self._reasoning or self._calls)

    def _content(self) -> Json:
        new = {"content": self._text, "reasoning": self._reasoning, "tool_calls": self._calls}
        message: Json = self._opening | {key: value for key, value in new.items() if value}
        if not self._streamed:
            message.setdefault("content", None if self._calls else "")
        self._opening, self._reasoning, self._calls = {}, "", []
        return {"delta" if self._streamed else "message": message}


def _first_part(tokenizer: Any, prompt: Prompt) -> str:
    if prompt.calling:
        return "tool"
    tokens = prompt.tokens
    thinking = tokenizer.has_thinking and (
        tokenizer.rfind_think_start(tokens) > tokenizer.rfind_think_end(tokens)
    )
    return tokenizer.response_initial_state or ("reasoning" if thinking else "normal")


def _call(parsed: Json, call_id: str) -> Json:
    """The id is always ours: a model's own can repeat, or break its template's rule."""
    name, arguments = parsed["name"], parsed.get("arguments", {})
    if not isinstance(name, str):
        raise TypeError(name)
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    function = {"name": name, "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function}
