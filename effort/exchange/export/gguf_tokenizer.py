"""A GGUF file's tokenizer keys: the vocabulary, its added and special tokens, the chat template."""

from collections import Counter
from typing import Any

from gguf import GGUFWriter, TokenType

from effort.errors import EffortError
from effort.exchange.export import gguf_template, gguf_vocabulary
from effort.exchange.export.gguf_vocabulary import GgufVocabulary
from effort.families.config import Config
from effort.io.folders import Folder
from effort.io.progress import Progress
from effort.text import tokenizer_files
from effort.text.spiece import Piece
from effort.text.tokenizer_files import read_json

_USUAL = {"bos": "<s>", "eos": "</s>", "unk": "<unk>", "pad": None}
_ORDINARY = (TokenType.NORMAL, TokenType.BYTE)


def add_to(writer: GGUFWriter, folder: Folder, config: Config, progress: Progress) -> None:
    found = tokenizer_files.read(folder)
    settings = read_json(folder, "special_tokens_map.json") | found.settings
    vocabulary = gguf_vocabulary.read(folder, found)
    _add_listed(vocabulary, folder, settings)
    pieces = _fit(vocabulary.pieces, config["vocab_size"], progress)
    if vocabulary.normalizes:
        progress.warn("llama.cpp skips this tokenizer's normalizer: give it normalized text")

    roles = _roles(pieces, settings, config, read_json(folder, "generation_config.json"))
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
    if template := gguf_template.for_llama_cpp(found, vocabulary, texts, progress):
        writer.add_chat_template(template)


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
    pieces: list[Piece], settings: dict[str, Any], config: Config, generation: dict[str, Any]
) -> dict[str, int]:
    """The tokenizer's word first, then the configs', then the usual spellings."""
    ids = {piece.text: number for number, piece in enumerate(pieces)}

    def candidates(role: str) -> list[int]:
        found: list[Any] = [ids.get(_text(settings.get(f"{role}_token")) or "")]
        for value in (config.get(f"{role}_token_id"), generation.get(f"{role}_token_id")):
            found += value if isinstance(value, list) else [value]
        usable = [n for n in found if type(n) is int and 0 <= n < len(pieces)]
        return list(dict.fromkeys(usable)) or [ids[t] for t in [_USUAL[role]] if t and t in ids]

    roles = {role: found[0] for role in _USUAL if (found := candidates(role))}
    # llama.cpp also stops at the ends of a turn and of a message.
    stops = [n for n in candidates("eos")[1:] if pieces[n].kind not in _ORDINARY]
    stops.sort(key=lambda n: "eot" not in pieces[n].text)
    return roles | dict(zip(("eot", "eom"), stops, strict=False))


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
