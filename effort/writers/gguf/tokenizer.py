"""A GGUF file's keys for the vocabulary, special tokens, chat templates and sampling defaults."""

import re
from collections import Counter
from typing import Any

from gguf import GGUFWriter, TokenType

from effort.checkpoint.gguf import small_files
from effort.errors import EffortError
from effort.families.config import Config
from effort.io.folders import Folder
from effort.io.progress import Progress
from effort.text import tokenizer_files
from effort.text.spiece import Piece
from effort.text.tokenizer_files import read_json
from effort.writers.gguf import template as templates
from effort.writers.gguf import vocabulary as vocabularies
from effort.writers.gguf.vocabulary import GgufVocabulary

_USUAL = {"bos": "<s>", "eos": "</s>", "unk": "<unk>", "pad": None}
# Of `generation_config.json`, what changes a reply and has no key, with its idle value.
_NO_KEY = {
    "typical_p": 1, "presence_penalty": 0, "frequency_penalty": 0, "no_repeat_ngram_size": 0,
    "suppress_tokens": [], "bad_words_ids": [], "stop_strings": [],
}  # fmt: skip
_ORDINARY = (TokenType.NORMAL, TokenType.BYTE)


def add_to(
    writer: GGUFWriter, folder: Folder, config: Config, name: str, progress: Progress
) -> None:
    """With the model's `name`, since llama.cpp looks in it for how to tokenize."""
    found = tokenizer_files.read(folder)
    settings = read_json(folder, "special_tokens_map.json") | found.settings
    vocabulary = vocabularies.read(folder, found)
    _add_listed(vocabulary, folder, settings)
    pieces = _fit(vocabulary.pieces, config["vocab_size"], progress)
    if vocabulary.normalizes:
        progress.warn("llama.cpp skips this tokenizer's normalizer: give it normalized text")

    writer.add_name(_name(name, found.described.get("added_tokens", []), progress))
    generation = read_json(folder, "generation_config.json")
    _add_sampling(writer, generation, progress)
    roles = _roles(pieces, settings, [config, generation], progress)
    adds = _additions(vocabulary, settings, roles)
    for role, number in roles.items():
        getattr(writer, f"add_{role}_token_id")(number)
    writer.add_add_bos_token(adds["bos"])
    writer.add_add_eos_token(adds["eos"])
    writer.add_add_space_prefix(vocabulary.space_prefix)
    writer.add_tokenizer_model(vocabulary.model)
    writer.add_tokenizer_pre(vocabulary.pre)
    writer.add_token_list([piece.text for piece in pieces])
    writer.add_token_types([int(piece.kind) for piece in pieces])
    if vocabulary.merges:
        writer.add_token_merges(vocabulary.merges)
    else:
        writer.add_token_scores([piece.score for piece in pieces])
    texts = {role: pieces[number].text for role, number in roles.items()}
    if template := templates.for_llama_cpp(found, vocabulary, texts, progress):
        writer.add_chat_template(template)


def _name(name: str, added: list[Config], progress: Progress) -> str:
    """It says Phi-3 if, and only if, the tokenizer is Phi-3's."""
    stripping = {token["content"] for token in added if token.get("rstrip")}
    if {"</s>", "<|end|>"} <= stripping:
        return name if small_files.strips_spaces(name) else f"{name} (Phi-3)"
    if stripping:
        progress.warn(f"llama.cpp keeps the white space after {min(stripping):.60}")
    return re.sub("(?i)(phi)-?3", r"\1 3", name)


def _add_sampling(writer: GGUFWriter, generation: dict[str, Any], progress: Progress) -> None:
    if generation.get("do_sample") is False:
        generation = generation | {"temperature": 0}
    lost = [name for name, idle in _NO_KEY.items() if generation.get(name) not in (None, idle)]
    for key, (name, kind) in small_files.SAMPLING.items():
        value: Any = generation.get(name)
        if type(value) in (int, kind) and 0 <= value < 2**31:
            add = writer.add_int32 if kind is int else writer.add_float32
            add(f"general.sampling.{key}", value)
        elif value is not None:
            lost.append(name)
    if lost:
        progress.warn(f"GGUF has no place for generation_config.json's {', '.join(lost)}")


def _text(token: Any) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) and text else None


def _add_listed(vocabulary: GgufVocabulary, folder: Folder, settings: dict[str, Any]) -> None:
    """The added tokens of the files beside the tokenizer, the newer file's winning."""
    named = {_text(settings.get(f"{role}_token")) for role in _USUAL}
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(settings.get(key), list):
            named.update(map(_text, settings[key]))
    try:
        listed = {
            int(n): (text, False) for text, n in read_json(folder, "added_tokens.json").items()
        }
        for number, entry in (settings.get("added_tokens_decoder") or {}).items():
            listed[int(number)] = entry["content"], bool(entry.get("special"))
        if any(number < 0 or not _text(text) for number, (text, _) in listed.items()):
            raise ValueError
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
        raise EffortError(
            f"{folder.label} has damaged added tokens in tokenizer_config.json or added_tokens.json"
        ) from None
    for number, (text, special) in listed.items():
        old = vocabulary.pieces.get(number)
        if old is None or old.text != text or old.kind == TokenType.NORMAL or special:
            vocabulary.add(number, text, special or text in named)


def _fit(pieces: dict[int, Piece], rows: int, progress: Progress) -> list[Piece]:
    """llama.cpp wants exactly one token for each row of the embeddings, and no two alike."""
    beyond = [piece for number, piece in pieces.items() if number >= rows]
    if any(piece.kind in _ORDINARY for piece in beyond):
        raise EffortError(
            f"the tokenizer has {max(pieces) + 1} tokens, but the model has embeddings for {rows}"
        )
    if beyond:
        progress.warn(
            f"left out {len(beyond)} added tokens that have no embedding, such as {beyond[0].text}"
        )
    fitted = [pieces.get(n) or Piece(f"[PAD{n}]", -1e9, TokenType.UNUSED) for n in range(rows)]
    text, count = Counter(piece.text for piece in fitted).most_common(1)[0]
    if count > 1:
        raise EffortError(f"GGUF cannot express a tokenizer with two ids for {text!r:.60}")
    return fitted


def _roles(
    pieces: list[Piece], settings: dict[str, Any], configs: list[Config], progress: Progress
) -> dict[str, int]:
    """The tokenizer's word first, then the configs', then the usual spellings."""
    ids = {piece.text: number for number, piece in enumerate(pieces)}

    def candidates(role: str) -> list[int]:
        found: list[Any] = [ids.get(_text(settings.get(f"{role}_token")) or "")]
        for value in (config.get(f"{role}_token_id") for config in configs):
            found += value if isinstance(value, list) else [value]
        usable = [n for n in found if type(n) is int and 0 <= n < len(pieces)]
        return list(dict.fromkeys(usable)) or [ids[t] for t in [_USUAL[role]] if t and t in ids]

    roles = {role: found[0] for role in _USUAL if (found := candidates(role))}
    # llama.cpp also stops at the ends of a turn and of a message, and at names that it knows.
    others = {pieces[n].text: n for n in candidates("eos")[1:]}
    known = small_files.stops_by_name(ids)
    stops = [text for text, n in others.items() if pieces[n].kind not in _ORDINARY]
    stops = sorted(sorted(stops, key=known.__contains__)[:2], key=lambda text: "eot" not in text)
    if lost := [text for text in others if text not in (*stops, *known)]:
        progress.warn(f"GGUF has no place for the stop tokens {lost!r:.200}: give them as stops")
    return roles | {role: others[text] for role, text in zip(("eot", "eom"), stops, strict=False)}


def _additions(
    vocabulary: GgufVocabulary, settings: dict[str, Any], roles: dict[str, int]
) -> dict[str, bool]:
    """Whether every text starts with BOS and ends with EOS."""
    if vocabulary.around is None:
        usual = {"bos": vocabulary.model == "llama", "eos": False}
        return {r: r in roles and bool(settings.get(f"add_{r}_token", usual[r])) for r in usual}
    added = dict(zip(("bos", "eos"), vocabulary.around, strict=True))
    for role, ids in added.items():
        if ids and ids != [roles.get(role)]:
            raise EffortError(
                f"GGUF cannot express a tokenizer that adds the ids {ids} to every text, "
                f"in place of its {role}_token"
            )
    return {role: bool(ids) for role, ids in added.items()}
