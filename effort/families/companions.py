"""The tokenizer and the other small files that travel with the weights."""

from effort.io import files
from effort.io.folders import Folder

# Mistral's own layout puts a version after the name.
VERSIONED = tuple(f"tokenizer.model.v{version}" for version in ("7m1", 7, 3, 2, 1))
TOKENIZERS = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", *VERSIONED)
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
    return next((name for name in (*VERSIONED, "tokenizer.model") if name in folder.names), None)
