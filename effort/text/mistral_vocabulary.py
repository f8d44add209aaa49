"""Knowing Mistral's tokenizers in a `tokenizer.json`, and mending what converters get wrong.

Two vocabularies cover Mistral's models: a SentencePiece one (v1 to v7) and tekken. A few tokens
tell each, whatever the file is called and whatever a fine-tune has added to it.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from effort.errors import EffortError
from effort.io import files

Described = dict[str, Any]  # what a `tokenizer.json` holds

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN_PATTERN = "|".join([
    f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*", r"\p{N}",
    r" ?[^\s\p{L}\p{N}]+[\r\n/]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+",
])  # fmt: skip
_TEKKEN_LANDMARKS = {"!": 1033, "Ġthe": 1278, "Ġand": 1321}
_V1_LANDMARKS = {"▁[": 733, "INST": 16289, "▁": 28705}
_CONTROL_TOKENS = 768  # that v2 put before v1's pieces


def _has(ids: Any, landmarks: dict[str, int], shift: int = 0) -> bool:
    return isinstance(ids, Mapping) and all(ids.get(t) == n + shift for t, n in landmarks.items())


def is_tekken(ids: Any) -> bool:
    return _has(ids, _TEKKEN_LANDMARKS)


def sentencepiece_version(ids: Any) -> str | None:
    if _has(ids, _V1_LANDMARKS):
        return "v1"
    if not _has(ids, _V1_LANDMARKS, _CONTROL_TOKENS):
        return None
    # A v3 `tokenizer.json` may call its reference tokens [control_N], and no open model has v2.
    return "v7" if "[SYSTEM_PROMPT]" in ids else "v3"


def mend_sentencepiece(described: Described) -> None:
    """Give runs of spaces their rank, and a control token no more than one space after it."""
    # Mistral's scores put these merges last. transformers' LlamaTokenizer goes by id instead.
    described["model"]["merges"].sort(key=lambda pair: not "".join(pair).strip("▁ "))
    steps = flatten(described["pre_tokenizer"], "pretokenizers")
    normalizers = flatten(described["normalizer"], "normalizers")
    prepends = any(step["type"] == "Prepend" for step in normalizers)
    # Unlike Prepend, Metaspace adds no space where a template has spelled one.
    metaspace = {"type": "Metaspace", "replacement": "▁", "split": False}
    scheme = {"prepend_scheme": "always" if prepends else "never"}
    if not any(step["type"] == "Metaspace" for step in steps):
        steps.insert(0, metaspace | scheme)
    described["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    described["normalizer"] = None
    _match_added_tokens_raw(described)


def mend_tekken(described: Described, pattern: str) -> None:
    """Many of these files were published with another model's split pattern."""
    described["pre_tokenizer"] = byte_level(pattern)["pre_tokenizer"]
    described["normalizer"] = None
    described["model"]["ignore_merges"] = True
    _match_added_tokens_raw(described)


def byte_level(pattern: str | None = None, digits: bool = False) -> Described:
    """The pre-tokenizer and decoder of a byte-level BPE. With no pattern it splits as GPT-2."""
    steps: list[Described] = [{"type": "Digits", "individual_digits": True}] if digits else []
    if pattern is not None:
        split = {"type": "Split", "pattern": {"Regex": pattern}}
        steps.append(split | {"behavior": "Isolated", "invert": False})
    options = {"add_prefix_space": False, "trim_offsets": True, "use_regex": pattern is None}
    steps.append({"type": "ByteLevel", **options})
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}, "decoder": steps[-1]}


def _match_added_tokens_raw(described: Described) -> None:
    for token in described["added_tokens"]:
        token["normalized"] = False


def flatten(step: Described | None, key: str) -> list[Described]:
    """The steps of a normalizer, pre-tokenizer, post-processor or decoder."""
    if step and step["type"] == "Sequence":
        return [leaf for inner in step[key] for leaf in flatten(inner, key)]
    return [step] if step else []


def tekken_pattern(path: Path) -> str:
    files.refuse_lfs_pointer(path)
    config = files.read_json(path).get("config")
    if not isinstance(config, dict) or not isinstance(config.get("pattern"), str):
        raise EffortError(f"{path} is not a tekken tokenizer: it has no split pattern")
    return config["pattern"]
