"""The parts of a reply, whatever model wrote it and whatever API sends it."""

from typing import NamedTuple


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
