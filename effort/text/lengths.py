"""Refusing a prompt that is far past the context, without tokenizing all of it.

A tokenizer takes some 400 bytes of memory for each character that it is given at once.
"""

from typing import Any

from effort.errors import EffortError

_SLICE = 32_768  # characters
_MARGIN = 1.25  # a count by slices is a little off, so a prompt near the limit is counted whole


class ContextError(EffortError):
    """A prompt does not fit in the context."""

    def __init__(self, length: str, context: int | str) -> None:
        advice = "--max-context sets another limit"
        super().__init__(f"the prompt has {length} and the context holds {context} ({advice})")


def check_text(tokenizer: Any, text: str, context: int | None) -> None:
    if context is None or len(text) <= _SLICE:
        return
    tokens = 0
    for start in range(0, len(text), _SLICE):
        tokens += len(tokenizer.encode(text[start : start + _SLICE], add_special_tokens=False))
        if tokens > context * _MARGIN:
            raise ContextError(f"{len(text)} characters, of over {tokens} tokens,", context)
