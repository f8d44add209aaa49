"""A reply that is all text."""

from collections.abc import Sequence
from typing import Any

from effort.text.replies import MarkupParser, ReplyFormat


class TextParser(MarkupParser):
    """With `continuing` the reply carries on the prompt's text, so a first space counts."""

    def __init__(self, tokenizer: Any, stop: Sequence[str] = (), continuing: bool = False) -> None:
        super().__init__(tokenizer, ReplyFormat(continuing=continuing), stop)
