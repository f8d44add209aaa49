"""The tools that a model is offered, and what its answer must look like."""

from dataclasses import dataclass
from typing import Any, NamedTuple

Schema = dict[str, Any]


class Tool(NamedTuple):
    """`definition` is OpenAI's, as it came: a template spells its keys in order."""

    name: str
    parameters: Schema
    strict: bool  # its arguments must match `parameters`
    definition: dict[str, Any]


@dataclass(frozen=True)
class ToolChoice:
    """Which calls a reply may hold, or must."""

    names: tuple[str, ...] | None = None  # None leaves the model free, and () forbids any call
    required: bool = False
    parallel: bool = True


@dataclass(frozen=True)
class OutputFormat:
    """A reply's content is JSON that matches `schema`, or else a text of `grammar`."""

    schema: Schema | None = None
    grammar: str | None = None  # llama.cpp's GBNF, or Lark
