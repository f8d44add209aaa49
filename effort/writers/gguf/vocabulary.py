"""A folder's tokenizer in the two forms that llama.cpp runs: SentencePiece and byte-level BPE."""

import json
from dataclasses import dataclass, field
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer, models

from effort.checkpoint.gguf.vocabulary import PRE_TOKENIZERS
from effort.errors import EffortError
from effort.families import companions
from effort.io import files
from effort.io.folders import Folder
from effort.text import spiece
from effort.text.mistral_vocabulary import Described, flatten
from effort.text.spiece import Piece
from effort.text.tokenizer_files import TokenizerFiles, blaming

# `vocab.json` and `merges.txt` leave the splitting to the tokenizer's class.
_CLASSES = {"GPT2Tokenizer": "gpt-2", "Qwen2Tokenizer": "qwen2"}


@dataclass
class GgufVocabulary:
    """`model` and `pre` are llama.cpp's names. `pieces` is by id, and can have gaps."""

    model: str
    pieces: dict[int, Piece]
    pre: str = "default"
    merges: list[str] = field(default_factory=list)
    space_prefix: bool = False
    normalizes: bool = False
    around: tuple[list[int], list[int]] | None = None  # the ids put before and after every text

    def add(self, number: int, text: str, special: bool) -> None:
        old = self.pieces.get(number, Piece(text, 0.0, TokenType.NORMAL))
        if old.kind not in (TokenType.UNKNOWN, TokenType.BYTE):
            control = special or (old.kind == TokenType.CONTROL and old.text == text)
            # llama.cpp looks for added tokens in the raw text, where a space is still a space.
            text = text.replace("▁", " ") if self.model == "llama" and not control else text
            kind = TokenType.CONTROL if control else TokenType.USER_DEFINED
            self.pieces[number] = Piece(text, old.score, kind)


def read(folder: Folder, found: TokenizerFiles) -> GgufVocabulary:
    sentencepiece = companions.sentencepiece_name(folder)
    described = _described(folder, found)
    steps = flatten(described.get("pre_tokenizer"), "pretokenizers")
    if any(step["type"] == "ByteLevel" for step in steps):
        vocabulary = _byte_level(described)
    else:
        model = spiece.read(folder.fetch(sentencepiece)) if sentencepiece else None
        # A fine-tune can extend `tokenizer.json` and leave the old `tokenizer.model` beside it.
        if model is None or (described and len(described["model"]["vocab"]) > len(model.pieces)):
            model = _from_merges(described, steps)
        vocabulary = _scored(model)
        vocabulary.space_prefix &= found.settings.get("add_prefix_space") is not False
    for added in described.get("added_tokens", ()):
        vocabulary.add(added["id"], added["content"], added["special"])
    for step in flatten(described.get("post_processor"), "processors"):
        if step["type"] == "TemplateProcessing":
            vocabulary.around = _around(step)
    return vocabulary


def _described(folder: Folder, found: TokenizerFiles) -> Described:
    """With every default filled in. Nothing, where a SentencePiece model says it all."""
    if not folder.names.isdisjoint({"tokenizer.json", "tekken.json"}):
        with blaming(f"{folder.label}/tokenizer.json is damaged"):
            return json.loads(Tokenizer.from_str(json.dumps(found.described)).to_str())
    if companions.sentencepiece_name(folder):
        return {}
    if "merges.txt" not in folder.names:
        raise EffortError(f"{folder.label} has a vocab.json, but no merges.txt")
    kind = str(found.settings.get("tokenizer_class")).removesuffix("Fast")
    return _from_vocab_json(folder, kind)


def _from_vocab_json(folder: Folder, kind: str) -> Described:
    if kind not in _CLASSES:
        raise EffortError(f"GGUF needs a tokenizer.json for the tokenizer class {kind:.60}")
    ids = files.read_json(folder.fetch("vocab.json"))
    lines = files.read_text(folder.fetch("merges.txt")).split("\n")
    merges: Any = [tuple(x.split()) for x in lines if x.strip() and not x.startswith("#version")]
    with blaming(f"{folder.label} has a damaged vocab.json or merges.txt"):
        tokenizer = Tokenizer(models.BPE(ids, merges))
    splitting = PRE_TOKENIZERS[_CLASSES[kind]]["pre_tokenizer"]
    return json.loads(tokenizer.to_str()) | {"pre_tokenizer": splitting}


def _bpe_model(described: dict[str, Any]) -> dict[str, Any]:
    model = described["model"]
    if model["type"] != "BPE":
        raise EffortError(f"GGUF cannot express this {model['type']} tokenizer, only BPE ones")
    for key in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model[key]:
            raise EffortError(f"GGUF cannot express the tokenizer's {key}")
    return model


def _step_name(step: dict[str, Any]) -> str | None:
    """None for a step that splits nothing."""
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "ByteLevel" if step["use_regex"] else None
    if step["type"] == "Digits" and step["individual_digits"]:
        return "Digits"
    # These patterns match all of a text, so isolating the matches is removing the rest.
    keeps = (step.get("behavior"), step.get("invert")) in (("Isolated", False), ("Removed", True))
    if step["type"] == "Split" and keeps and "Regex" in step["pattern"]:
        return step["pattern"]["Regex"]
    return json.dumps(step)


def _step_names(described: dict[str, Any]) -> list[str]:
    return list(filter(None, map(_step_name, flatten(described["pre_tokenizer"], "pretokenizers"))))


def _byte_level(described: dict[str, Any]) -> GgufVocabulary:
    model, names = _bpe_model(described), _step_names(described)
    alike = (
        name
        for name, parts in PRE_TOKENIZERS.items()
        if _step_names(parts) == names
        # In OpenAI's vocabulary the merges reach every word, so it comes with either setting.
        and (parts.get("ignore_merges", False) == model["ignore_merges"] or name == "gpt-4o")
    )
    if (pre := next(alike, None)) is None:
        raise EffortError(
            f"GGUF cannot express the pre-tokenizer {' then '.join(names):.300} with "
            f"ignore_merges={model['ignore_merges']}, only {', '.join(PRE_TOKENIZERS)}"
        )
    if not model["merges"]:
        raise EffortError("GGUF cannot express a BPE tokenizer that has no merges")
    return GgufVocabulary(
        "gpt2",
        {n: Piece(text, 0.0, TokenType.NORMAL) for text, n in model["vocab"].items()},
        pre,
        [" ".join(pair) for pair in model["merges"]],
        normalizes=bool(flatten(described["normalizer"], "normalizers")),
    )


def _from_merges(described: dict[str, Any], steps: list[dict[str, Any]]) -> spiece.SentencePiece:
    """transformers saves a SentencePiece model without its scores, but merges in their order."""
    model = _bpe_model(described)
    steps = flatten(described["normalizer"], "normalizers") + steps
    # Gemma's splits at spaces, when it has replaced them all.
    kinds = {
        s["type"] for s in steps if (s["type"], s.get("pattern")) != ("Split", {"String": " "})
    }
    if kinds.isdisjoint({"Metaspace", "Replace"}) or kinds - {"Metaspace", "Replace", "Prepend"}:
        raise EffortError(
            f"GGUF cannot express a tokenizer with the steps {sorted(kinds)}: "
            "it is neither byte-level BPE nor SentencePiece"
        )
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
    special = {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    special[model["unk_token"]] = TokenType.UNKNOWN
    texts = sorted(model["vocab"], key=model["vocab"].get)
    if [model["vocab"][text] for text in texts] != list(range(len(texts))):
        raise EffortError("GGUF cannot express a SentencePiece vocabulary with gaps in its ids")
    last = len(model["merges"])
    pieces = [Piece(t, -float(ranks.get(t, last)), special.get(t, TokenType.NORMAL)) for t in texts]
    prefix = "Prepend" in kinds or any(s.get("prepend_scheme", "never") != "never" for s in steps)
    return spiece.SentencePiece(pieces, "bpe", prefix, normalizes=False)


def _scored(model: spiece.SentencePiece) -> GgufVocabulary:
    if model.algorithm != "bpe":
        raise EffortError(f"GGUF cannot express a {model.algorithm} SentencePiece model, only BPE")
    if sum(piece.kind == TokenType.BYTE for piece in model.pieces) != 256:
        raise EffortError("GGUF cannot express a SentencePiece model without byte_fallback")
    pieces = dict(enumerate(model.pieces))
    return GgufVocabulary(
        "llama", pieces, space_prefix=model.space_prefix, normalizes=model.normalizes
    )


def _around(template: dict[str, Any]) -> tuple[list[int], list[int]]:
    before: list[int] = []
    after: list[int] = []
    side = before
    for item in template["single"]:
        if "Sequence" in item:
            side = after
        else:
            side += template["special_tokens"].get(item["SpecialToken"]["id"], {}).get("ids", [])
    return before, after
