"""Keeping a client's text from becoming control tokens, such as `<|im_end|>`, in a prompt.

`escape` puts a mark after each character that could open a control token's name, and the template
runs on the marked text. `resolve` then drops the marks, and breaks each name that held one. Names
are found only then because a template can join or cut texts into one.
"""

import itertools
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

BREAK = "\ufdd0"  # a noncharacter: `Tokenizer.encode` drops it, and no token spans it
_MARK = str(10**19 + secrets.randbits(64))  # digits survive `tojson`, `string` and `upper`
_TAG = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")
_MARKUP = re.compile("([|\uff5c]|think|tool).*>")  # not Gemma's tokens for HTML
# The names of thoughts, calls and references, which a model writes within its own turn. Mistral's
# [TOOL_CALLS] is not one, since mistral-common takes it for text.
_IN_REPLIES = re.compile(
    r'think|thought|(tool|function).?call(?!s])|python_tag|<.?arg|REF]|"', re.I
)


def unmarked(text: str) -> str:
    return text.replace(_MARK, "")


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len))) or "(?!)"


class ControlTokens:
    """One tokenizer's special tokens, and those of its added tokens that are markup."""

    def __init__(self, tokenizer: Any) -> None:
        own = {tokenizer.think_start, tokenizer.think_end} - {None}
        tags = set(_TAG.findall(f"{tokenizer.chat_template} {own}"))
        names = {
            added.content
            for added in tokenizer.added_tokens_decoder.values()
            if added.special or added.content in tags or _MARKUP.search(added.content)
        }
        self._name = re.compile(_any_of(name for name in names if name[1:].strip()))
        others = (name for name in names if name[0] not in "<[" and name[1:].strip())
        self._opening = re.compile(rf"[<\[]|(?={_any_of(others)}).")
        own |= {name for name in names if _IN_REPLIES.search(name)}
        own |= {tag for tag in tags if not self._name.search(tag)}  # the template may look for one
        own -= set(tokenizer.convert_ids_to_tokens([*tokenizer.eos_token_ids]))
        self._own = re.compile(f"({_any_of(own)})")

    def escape(self, value: Any) -> Any:
        """A JSON value with all its texts marked, keys included."""
        if isinstance(value, str):
            return self._opening.sub(rf"\g<0>{_MARK}", value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(inner) for key, inner in value.items()}
        return [*map(self.escape, value)] if isinstance(value, list | tuple) else value

    def escape_chat(self, chat: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Marked messages. An assistant's content keeps the markers that a reply can hold."""
        marked = self.escape(chat)
        for message, copy in zip(chat, marked, strict=True):
            if message["role"] == "assistant":
                parts = self._own.split(message["content"])
                parts[::2] = self.escape(parts[::2])
                copy["content"] = "".join(parts)
        return marked

    def resolve(self, marked: str) -> str:
        """The text without marks, and with a `BREAK` in each name that a client wrote."""
        parts = marked.split(_MARK)
        text, cuts = "".join(parts), {0}
        for end in itertools.accumulate(map(len, parts[:-1])):
            if name := self._name.match(text, end - 1):
                # Tokenizers split where a word ends anyway, so the tokens are the usual ones.
                word = re.match(r".*[^\W_](?=[\W_])", name[0])
                cuts.add(name.start() + (word.end() if word else 1))
        return BREAK.join(text[a:b] for a, b in itertools.pairwise([*sorted(cuts), None]))
