"""A reply's text as it arrives: exactly what its tokens spell, in whole characters."""

import codecs
import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from mlx_lm.tokenizer_utils import StreamingDetokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from effort.text.mistral_vocabulary import flatten

_BYTE_OF = {letter: bytes([byte]) for byte, letter in bytes_to_unicode().items()}
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")
_SENTENCEPIECE_STEPS = {"Replace", "Metaspace", "ByteFallback", "Fuse", "Strip"}
_ESCAPED_BYTES = dict.fromkeys(range(0xDC80, 0xDD00), "\ufffd")


class ByteDetokenizer(StreamingDetokenizer):
    """For tokenizers whose every token stands for some bytes. A padding id spells nothing."""

    def __init__(self, spell: Callable[[int], bytes], errors: str, adds_space: bool) -> None:
        self.spell, self._errors, self._adds_space = spell, errors, adds_space
        self.reset()

    def reset(self) -> None:
        self.text, self.offset = "", 0
        self.tokens: list[int] = []
        self._utf8 = codecs.getincrementaldecoder("utf-8")(self._errors)
        self._drops_space = self._adds_space

    def follow_text(self) -> None:
        """A space that comes next is the text's own, not the one that SentencePiece adds."""
        self._drops_space = False

    def add_token(self, token: int) -> None:
        self.tokens.append(token)
        if data := self.spell(token):
            data = data.removeprefix(b" ") if self._drops_space else data
            self._drops_space = False
            self.text += self._utf8.decode(data).translate(_ESCAPED_BYTES)

    def finalize(self) -> None:
        self.text += self._utf8.decode(b"", final=True).translate(_ESCAPED_BYTES)


class DecodeDetokenizer(StreamingDetokenizer):
    """For any other tokenizer. Only its own `decode` knows what goes between two tokens."""

    def __init__(self, tokenizer: Any, count: int) -> None:
        self._decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self._word = tokenizer.encode("a", add_special_tokens=False)
        self._count = count
        self.reset()

    def reset(self) -> None:
        self.text, self.offset = "", 0
        self.tokens: list[int] = []
        self._before: list[int] = []  # the last tokens whose text is out
        self._waiting: list[int] = []

    def follow_text(self) -> None:
        self._before = self._word

    def spell(self, token: int) -> bytes:
        return self._after(self._word, [token]).encode() if token < self._count else b""

    def _after(self, before: list[int], tokens: list[int]) -> str:
        return self._decode(before + tokens)[len(self._decode(before)) :]

    def add_token(self, token: int) -> None:
        self.tokens.append(token)
        if token < self._count:
            self._waiting.append(token)
            if not self._after(self._before, self._waiting).endswith("\ufffd"):
                self.finalize()

    def finalize(self) -> None:
        if self._waiting:
            self.text += self._after(self._before, self._waiting)
            self._before, self._waiting = self._waiting, []


def for_tokenizer(tokenizer: Any, count: int) -> ByteDetokenizer | DecodeDetokenizer:
    """`tokenizer` is transformers', and has `count` ids."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or backend.decoder is None:
        return DecodeDetokenizer(tokenizer, count)
    steps = flatten(json.loads(backend.decoder.__getstate__()), "decoders")
    kinds = {step["type"] for step in steps}

    def byte_level(token: int) -> bytes:
        text = backend.id_to_token(token) or ""
        if all(letter in _BYTE_OF for letter in text) and token not in added:
            return b"".join(_BYTE_OF[letter] for letter in text)
        return text.encode()

    def sentencepiece(token: int) -> bytes:
        text = backend.id_to_token(token) or ""
        byte = _BYTE_PIECE.fullmatch(text)
        return bytes.fromhex(byte[1]) if byte else text.replace("▁", " ").encode()

    if kinds == {"ByteLevel"}:
        added = set(backend.get_added_tokens_decoder())
        return ByteDetokenizer(byte_level, "replace", adds_space=False)
    if kinds <= _SENTENCEPIECE_STEPS and "▁" in json.dumps(steps, ensure_ascii=False):
        strips = any(s.get("start") or s.get("prepend_scheme", "never") != "never" for s in steps)
        # SentencePiece gives one replacement character for each stray byte.
        return ByteDetokenizer(sentencepiece, "surrogateescape", adds_space=strips)
    return DecodeDetokenizer(tokenizer, count)
