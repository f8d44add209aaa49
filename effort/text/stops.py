"""A reply's tokens as text, up to a stop string."""

from collections.abc import Sequence
from typing import Any


class StopMatcher:
    """Holds back text that may be the start of a stop string, wherever in a token that begins."""

    def __init__(self, detokenizer: Any, stops: Sequence[str]) -> None:
        self._detokenizer, self._stops = detokenizer, [stop for stop in stops if stop]
        self._held = ""
        self.stopped = False

    def add(self, token: int | None, last: bool) -> str:
        """The text that is now certain. `token` is None for one that spells nothing."""
        if token is not None:
            self._detokenizer.add_token(token)
        if last:
            self._detokenizer.finalize()
        text = self._held + self._detokenizer.last_segment
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        certain = len(text) if last else self._first_doubt(text)
        self._held = text[certain:]
        return text[:certain]

    def _first_doubt(self, text: str) -> int:
        for start in range(len(text) if self._stops else 0):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
