"""The tokenizer and the other small files that travel with the weights."""

from typing import Any

from effort.errors import EffortError
from effort.io import files
from effort.io.folders import Folder

# Mistral's own layout puts a version after the name.
VERSIONED = tuple(f"tokenizer.model.v{version}" for version in ("7m1", 7, 3, 2, 1))
SETTINGS, _JINJA, _JSON = "tokenizer_config.json", "chat_template.jinja", "chat_template.json"
TOKENIZERS = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", *VERSIONED)
NAMES = (
    *TOKENIZERS, SETTINGS, "special_tokens_map.json", "added_tokens.json", "merges.txt", _JINJA,
    _JSON, "generation_config.json",
)  # fmt: skip
TEMPLATES = "additional_chat_templates"  # transformers' subfolder of named templates


def has_tokenizer(folder: Folder) -> bool:
    return not folder.names.isdisjoint(TOKENIZERS)


def read(folder: Folder) -> dict[str, bytes]:
    """The small files' contents by name, text without a byte order mark or CRLF.

    Where there are named templates, all move into `tokenizer_config.json`, which transformers also
    reads. So the files stay in one flat folder, and a template's name is never a path.
    """
    found = {}
    for name in sorted(folder.names.intersection(NAMES)):
        path = folder.fetch(name)
        files.refuse_lfs_pointer(path)
        is_text = name.endswith((".json", ".txt", ".jinja"))
        found[name] = files.read_text(path).encode() if is_text else path.read_bytes()
    if _named_templates(folder):
        settings = read_json(folder, SETTINGS) | {"chat_template": chat_template(folder)[0]}
        found = {name: data for name, data in found.items() if name not in (_JINJA, _JSON)}
        found[SETTINGS] = files.json_bytes(settings)
    return found


def read_json(folder: Folder, name: str) -> dict[str, Any]:
    return files.read_json(folder.fetch(name)) if name in folder.names else {}


def chat_template(folder: Folder) -> tuple[Any, str | None]:
    """The template, a list of named ones or None, and the file that the default is in."""
    name, template = SETTINGS, read_json(folder, SETTINGS).get("chat_template")
    if _JINJA in folder.names:
        name, template = _JINJA, files.read_text(folder.fetch(_JINJA))
    elif beside := read_json(folder, _JSON).get("chat_template"):
        name, template = _JSON, beside
    try:
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}
        named = {"default": template} if template and isinstance(template, str) else template
        named = {**(named or {}), **_named_templates(folder)}
        if not all(isinstance(text, str) for entry in named.items() for text in entry):
            raise TypeError
    except (KeyError, TypeError):
        raise EffortError(
            f"{folder.label}: chat_template in {name} must be a text, or a list of named ones"
        ) from None
    if named.keys() <= {"default"}:
        return named.get("default"), name if named else None
    return [{"name": key, "template": text} for key, text in named.items()], name


def _named_templates(folder: Folder) -> dict[str, str]:
    if folder.gguf_parts:  # its templates are inside it
        return {}
    here = {f"{TEMPLATES}/{path.name}" for path in (folder.path / TEMPLATES).glob("*.jinja")}
    found = {}
    for name in sorted(folder.names | here):
        stem = name.removeprefix(f"{TEMPLATES}/").removesuffix(".jinja")
        if name == f"{TEMPLATES}/{stem}.jinja" and files.is_name(stem):
            files.refuse_lfs_pointer(folder.fetch(name))
            found[stem] = files.read_text(folder.fetch(name))
    return found


def sentencepiece_name(folder: Folder) -> str | None:
    return next((name for name in (*VERSIONED, "tokenizer.model") if name in folder.names), None)
