"""Mistral's `tekken.json`, a list of ranked byte strings, as a byte-level BPE tokenizer."""

import base64
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from effort.errors import EffortError
from effort.io import files
from effort.models.config import LIMITS

# The early files do not list their special tokens.
_EARLY_SPECIALS = (
    "<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]",
    "[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]",
    "[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]",
    "[TOOL_CONTENT]",
)  # fmt: skip
# Byte-level BPE spells a byte that prints as itself, and the others from U+0100 on.
_UNPRINTABLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_SPELLING = {byte: 0x100 + n for n, byte in enumerate(_UNPRINTABLE)}


def read(path: Path) -> Tokenizer:
    files.refuse_lfs_pointer(path)
    raw = files.read_json(path)
    try:
        return _build(raw)
    except Exception as error:  # tokenizers has no error class of its own
        raise EffortError(f"{path} is not a tekken tokenizer: {error!r:.100}") from None


def _build(raw: dict[str, Any]) -> Tokenizer:
    config = raw["config"]
    size, reserved = config["default_vocab_size"], config["default_num_special_tokens"]
    if not 0 < reserved < size <= LIMITS["vocab_size"]:
        raise ValueError(f"{reserved} special tokens out of {size}")
    listed = {entry["rank"]: entry["token_str"] for entry in raw.get("special_tokens") or ()}
    named = listed or dict(enumerate(_EARLY_SPECIALS))
    specials = [named.get(rank, f"<SPECIAL_{rank}>") for rank in range(reserved)]
    words = [
        base64.b64decode(entry["token_bytes"]).decode("latin-1").translate(_SPELLING)
        for entry in raw["vocab"][: size - reserved]
    ]
    ids = {word: n for n, word in enumerate(words, reserved)}
    # Tekken joins whichever neighbours make the lowest rank, so every way to cut a word counts.
    merges = [
        (word[:cut], word[cut:])
        for word in words
        for cut in range(1, len(word))
        if word[:cut] in ids and word[cut:] in ids
    ]
    ids |= {text: n for n, text in enumerate(specials)}
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([
        pre_tokenizers.Split(Regex(config["pattern"]), "isolated"),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
    ])  # fmt: skip
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A <s> $B", special_tokens=[("<s>", ids["<s>"])]
    )
    return tokenizer
