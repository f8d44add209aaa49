"""A GGUF file's vocabulary as a `tokenizer.json`."""

from typing import Any

import numpy as np
from gguf import TokenType

from effort.checkpoint.gguf.keys import Keys
from effort.errors import EffortError
from effort.text.mistral_vocabulary import TEKKEN_PATTERN, Described, byte_level

_SUFFIXES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LLAMA3 = "|".join([
    _SUFFIXES, r"[^\r\n\p{L}\p{N}]?\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+",
])  # fmt: skip
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_QWEN35 = _QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_UPPER_THEN_LOWER, _ALL_UPPER, _, *_REST = TEKKEN_PATTERN.split("|")
_GPT_4O = "|".join(
    [f"{_UPPER_THEN_LOWER}{_SUFFIXES}?", f"{_ALL_UPPER}{_SUFFIXES}?", r"\p{N}{1,3}", *_REST]
)


_WHOLE_WORDS = {"ignore_merges": True}  # a word that is in the vocabulary skips the merges
_COMPOSED = {"normalizer": {"type": "NFC"}}
# llama.cpp has its pre-tokenizers compiled in, and a file gives only a name.
PRE_TOKENIZERS = {
    name: parts
    for names, parts in {
        "gpt-2 phi-2 olmo": byte_level(),
        "smollm starcoder refact minerva-7b": byte_level(digits=True),
        "llama-bpe llama3 llama-v3 falcon3": byte_level(_LLAMA3) | _WHOLE_WORDS,
        "smaug-bpe dbrx": byte_level(_LLAMA3),
        "qwen2 deepseek-r1-qwen": byte_level(_QWEN2) | _COMPOSED,
        "qwen35": byte_level(_QWEN35) | _COMPOSED,
        "tekken pixtral": byte_level(TEKKEN_PATTERN) | _WHOLE_WORDS,
        "gpt-4o": byte_level(_GPT_4O) | _WHOLE_WORDS,
    }.items()
    for name in names.split()
}
_STARTS_WITH_BOS = ("llama-bpe", "llama3", "llama-v3", "falcon3", "tekken", "pixtral")
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_MODEL_KEYS = ("merges", "ignore_merges", "unk_token", "byte_fallback")
_LONGEST_PIECE = 512  # SentencePiece's own limit


class TokenList:
    """`keys` are those under `tokenizer.ggml`."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._model = keys.get("model", str)
        if self._model not in ("gpt2", "llama", "gemma4"):
            raise keys.refusal("model", "only the gpt2, llama and gemma4 tokenizers are supported")
        keys.expect("normalizer.lowercase", False)
        keys.expect("normalizer.strip_accents", False)
        self.texts: list[str] = keys.get("tokens", list)
        self._kinds = self._for_each("token_type", TokenType.NORMAL)

    def _for_each(self, key: str, default: float) -> list[Any]:
        values = self._keys.get(key, np.ndarray, np.full(len(self.texts), default))
        if len(values) != len(self.texts):
            raise self._keys.refusal(key, f"must list {len(self.texts)} numbers")
        return values.tolist()

    def is_added(self, number: int) -> bool:
        """Whether the token is looked for in a text before the text is split."""
        return self._kinds[number] in (*_SPECIAL, TokenType.USER_DEFINED)

    @property
    def usually_starts_with_bos(self) -> bool:
        return self._model != "gpt2" or self._keys.get("pre", str, "") in _STARTS_WITH_BOS

    def described(self) -> Described:
        # Rows past the last token are padding. Before it no id may be free, or others would move.
        used = [n for n, kind in enumerate(self._kinds) if kind != TokenType.UNUSED]
        if not used:
            raise EffortError(f"{self._keys.where} lists no tokens")
        ids: dict[str, int] = {}
        for number, text in enumerate(self.texts[: used[-1] + 1]):
            if not text or ids.setdefault(text, number) != number:
                ids[f"[UNREACHABLE{number}]"] = number
        parts = self._bytes(ids) if self._model == "gpt2" else self._sentencepiece(ids)
        if self._keys.get("normalizer.nfc", bool, False):
            parts |= _COMPOSED
        model = {key: parts.pop(key) for key in _MODEL_KEYS if key in parts}
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added = [
            {"id": number, "content": text, **flags, "special": self._kinds[number] in _SPECIAL}
            for text, number in ids.items()
            if self.is_added(number)
        ]
        blank = dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor"))
        whole = {"added_tokens": added, "model": {"type": "BPE", "vocab": ids, **model}}
        return {"version": "1.0", **blank, **parts, **whole}

    def _bytes(self, ids: dict[str, int]) -> Described:
        name = self._keys.get("pre", str)
        if name not in PRE_TOKENIZERS:
            raise self._keys.refusal("pre", f"only {', '.join(PRE_TOKENIZERS)} are supported")
        return PRE_TOKENIZERS[name] | {"merges": self._listed_merges(ids)}

    def _listed_merges(self, ids: dict[str, int]) -> list[str]:
        """Left as texts: as pairs, half a million of them would take 150 MB more."""
        merges = self._keys.get("merges", list)
        for pair in (merge.split(" ") for merge in merges):
            if len(pair) != 2 or not (pair[0] in ids and pair[1] in ids and "".join(pair) in ids):
                raise self._keys.refusal("merges", f"{' '.join(pair)!r:.60} is no pair of tokens")
        return merges

    def _scored_merges(self, ids: dict[str, int]) -> list[list[str]]:
        """SentencePiece joins the pair that makes the piece of the highest score."""
        scores = self._for_each("scores", 0.0)
        pieces = {text: n for text, n in ids.items() if self._kinds[n] == TokenType.NORMAL}
        return [
            [text[:cut], text[cut:]]
            for text in sorted(pieces, key=lambda text: -scores[pieces[text]])
            for cut in range(1, min(len(text), _LONGEST_PIECE))
            if text[:cut] in pieces and text[cut:] in pieces
        ]

    def _sentencepiece(self, ids: dict[str, int]) -> Described:
        """As in transformers, a text that starts with a space gets no second one before it."""
        self._keys.expect("remove_extra_whitespaces", False)
        if "precompiled_charsmap" in self._keys:
            raise self._keys.refusal("precompiled_charsmap", "that key is not supported")
        scored = self._model == "llama"
        prefix = self._keys.get("add_space_prefix", bool, scored)
        scheme = "always" if prefix else "never"
        self._keys.expect("metaspace.prepend_scheme", scheme)
        spaces = {"type": "Metaspace", "replacement": "▁", "split": False}
        decoders = [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            *[{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * prefix,
        ]
        unknown = (text for text, n in ids.items() if self._kinds[n] == TokenType.UNKNOWN)
        return {
            "pre_tokenizer": spaces | {"prepend_scheme": scheme},
            "decoder": {"type": "Sequence", "decoders": decoders},
            "merges": self._scored_merges(ids) if scored else self._listed_merges(ids),
            "unk_token": next(unknown, None),
            "byte_fallback": True,
        }
