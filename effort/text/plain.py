"""A reply that is all text."""

from collections.abc import Sequence
from typing import Any

from effort.text.events import ReplyPart, Text
from effort.text.stops import StopMatcher


class TextParser:
    """With `continuing` the reply carries on the prompt's text, so a first space counts."""

    def __init__(self, tokenizer: Any, stop: Sequence[str] = (), continuing: bool = False) -> None:
        detokenizer = tokenizer.continuing_detokenizer() if continuing else tokenizer.detokenizer
        self._matcher = StopMatcher(detokenizer, stop)

    @property
    def stopped(self) -> bool:
        return self._matcher.stopped

    def add(self, token: int) -> list[ReplyPart]:
        text = self._matcher.add(token, last=False)
        return [Text(text)] if text else []

    def finish(self) -> list[ReplyPart]:
        text = "" if self.stopped else self._matcher.add(None, last=True)
        return [Text(text)] if text else []
