"""The tokenizer and the other small files that travel with the weights."""

from effort.io import files
from effort.io.folders import Folder

TOKENIZERS = (
    "tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json",
    *(f"tokenizer.model.v{version}" for version in (1, 2, 3, 7)),
)  # fmt: skip
NAMES = (
    *TOKENIZERS, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "merges.txt", "chat_template.jinja", "chat_template.json", "generation_config.json",
)  # fmt: skip


def has_tokenizer(folder: Folder) -> bool:
    return not folder.names.isdisjoint(TOKENIZERS)


def read(folder: Folder) -> dict[str, bytes]:
    """Their contents, text without the byte order mark and CRLF that an editor may have left."""
    found = {}
    for name in sorted(folder.names.intersection(NAMES)):
        path = folder.fetch(name)
        files.refuse_lfs_pointer(path)
        is_text = name.endswith((".json", ".txt", ".jinja"))
        found[name] = files.read_text(path).encode() if is_text else path.read_bytes()
    return found


def sentencepiece_name(folder: Folder) -> str | None:
    """Mistral's own layout puts a version after the name."""
    return next(
        (n for n in TOKENIZERS if n.startswith("tokenizer.model") and n in folder.names), None
    )


def for_transformers(folder: Folder) -> dict[str, bytes]:
    """As `read`, plus what transformers needs to load Mistral's bare files with their BOS."""
    found = read(folder)
    if "tokenizer.json" in found:
        return found
    settings: dict[str, object] = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    if name := sentencepiece_name(folder):
        found["tokenizer.model"] = found[name]
        settings |= {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    elif "tekken.json" in found:
        from effort.models import tekken

        found["tokenizer.json"] = tekken.read(folder.fetch("tekken.json")).to_str().encode()
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    else:
        return found
    found.setdefault("tokenizer_config.json", files.json_bytes(settings))
    return found
