"""What the routes need of an adapter."""

import abc
import json
import uuid
from typing import Any, Literal

from effort.runtime.engine import End, Event, Logprobs, Outcome, Sampled
from effort.serve.failures import ApiError
from effort.serve.fields import Json
from effort.serve.service import Completion
from effort.text.events import Text, Thought, ToolCall


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


class Exchange(abc.ABC):
    """One request and its response.

    A subclass checks the request as it is made, away from the HTTP thread. That thread then gives
    it each event, and sends what it writes.
    """

    keepalive = ": keepalive\n\n"

    def __init__(self, name: str, completion: Completion, stream: bool) -> None:
        self.name, self.completion, self.stream = name, completion, stream
        self._tokenizer = completion.tokenizer
        self._outcomes: dict[int, Outcome] = {}
        self._unplaced: dict[int, dict[int, Logprobs]] = {}  # by choice, then by token's number
        self._sampled: dict[int, int] = {}
        self._written: list[str] = []

    @staticmethod
    def error_body(error: ApiError) -> Json:
        """OpenAI's, unless the API has its own."""
        kind = "invalid_request_error" if error.status < 500 else "server_error"
        fields = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
        return {"error": fields}

    def add(self, choice: int, event: Event) -> None:
        if isinstance(event, Sampled) and event.logprobs:
            number = self._sampled[choice] = self._sampled.get(choice, -1) + 1
            self._unplaced.setdefault(choice, {})[number] = event.logprobs
        elif isinstance(event, End):
            self._outcomes[choice] = event.outcome
            self._unplaced.pop(choice, None)
        self._handle(choice, event)

    def written(self) -> str:
        """The server-sent events that are new."""
        text, self._written = "".join(self._written), []
        return text

    @abc.abstractmethod
    def _handle(self, choice: int, event: Event) -> None: ...

    @abc.abstractmethod
    def finish(self) -> Json:
        """End the stream, if there is one, and give the whole response."""

    @abc.abstractmethod
    def fail(self, error: ApiError) -> None:
        """End a stream that has begun."""

    def _write(self, data: Json | str, event: str | None = None) -> None:
        if self.stream:
            line = data if isinstance(data, str) else json.dumps(data)
            self._written.append((f"event: {event}\n" if event else "") + f"data: {line}\n\n")

    def _logprobs_of(self, choice: int, text: Text) -> list[Logprobs]:
        unplaced = self._unplaced.get(choice)
        return [unplaced.pop(number) for number in text.tokens] if unplaced else []

    def _dial(self) -> Json:
        """The effort that was asked for, and the share of rows that was really read."""
        shares = [outcome.share_read for outcome in self._outcomes.values()]
        mean = sum(sorted(shares)) / max(len(shares), 1)
        return {"effort": self.completion.settings.effort, "share_read": mean}


BlockKind = Literal["text", "thought"]


class BlockExchange(Exchange):
    """For an API whose one reply is a list of blocks: runs of thoughts or of text, and calls."""

    def __init__(self, name: str, completion: Completion, stream: bool) -> None:
        super().__init__(name, completion, stream)
        self._kind: BlockKind | None = None  # of the open block
        self._pieces: list[str] = []
        self._called = False

    def _handle(self, choice: int, event: Event) -> None:
        if isinstance(event, Text | Thought):
            kind: BlockKind = "text" if isinstance(event, Text) else "thought"
            if kind != self._kind:
                self._end_block()
                self._kind = kind
                self._open(kind)
            self._pieces.append(event.text)
            self._extend(event)
        elif isinstance(event, ToolCall):
            self._end_block()
            self._called = True
            self._call(event)
        elif isinstance(event, End):
            self._end_block()

    def _end_block(self) -> None:
        if self._kind:
            self._close(self._kind, "".join(self._pieces))
        self._kind, self._pieces = None, []

    @abc.abstractmethod
    def _open(self, kind: BlockKind) -> None: ...

    @abc.abstractmethod
    def _extend(self, event: Text | Thought) -> None: ...

    @abc.abstractmethod
    def _close(self, kind: BlockKind, text: str) -> None: ...

    @abc.abstractmethod
    def _call(self, call: ToolCall) -> None: ...

    def _send(self, kind: str, **fields: Any) -> None:
        self._write({"type": kind, **fields}, kind)
