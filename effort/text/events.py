"""The parts of a reply, whatever model wrote it and whatever API sends it."""

from typing import NamedTuple, Protocol


class Text(NamedTuple):
    """More of the answer. `tokens` says which of the reply's spell it, counting from 0."""

    text: str
    tokens: tuple[int, ...] = ()


class Thought(NamedTuple):
    """More of the reasoning that comes before the answer."""

    text: str


class ToolCall(NamedTuple):
    name: str
    arguments: str  # as JSON


ReplyPart = Text | Thought | ToolCall


class ReplyParser(Protocol):
    """Turns the tokens of one reply into its parts. It is not given an end-of-turn token."""

    @property
    def stopped(self) -> bool:
        """Whether it has met a stop string."""

    def add(self, token: int) -> list[ReplyPart]:
        """What this token makes certain."""

    def finish(self) -> list[ReplyPart]:
        """What was held back."""
