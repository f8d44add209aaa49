"""The model card of a quantized model, and what is known of where its source came from."""

from __future__ import annotations

import contextlib
import re
import shlex
import textwrap
from collections.abc import Mapping
from typing import Any, NamedTuple

from effort.checkpoint import Checkpoint
from effort.io import files
from effort.io.folders import Folder

NAME = "README.md"
MARK = "quantized by effort"  # by which a later fit knows that it may replace the files
MOST_BYTES = 4096

# A source's words are taken only in these forms, in which none can be read as markup or a path.
_HUB_ID = re.compile(r"(?:https://(?:huggingface|hf)\.co/)?(\w[\w.-]{,95}/\w[\w.-]{,95})/?", re.A)
_LICENSE = re.compile(r"(\w[\w .+-]{,63})", re.A)
_LINK = re.compile(r"(https://[\w./%#?=&~+-]{1,200})", re.A)
_LIBRARIES = {"mlx": "MLX", "gguf": "GGUF"}


class Provenance(NamedTuple):
    """Whose weights a checkpoint holds. What is not known is None."""

    name: str  # letters, digits and `._+-`, so it can be part of a file's name
    base_model: str | None  # its id on the Hub
    license: str | None  # as the Hub names it, such as `apache-2.0` or `other`
    license_name: str | None
    license_link: str | None


def provenance(checkpoint: Checkpoint) -> Provenance:
    """From the source's id on the Hub, and its own card or its GGUF keys."""
    folder = checkpoint.folder
    stated = _gguf_metadata(folder) if folder.gguf_parts else _card_metadata(checkpoint)
    base = _matching(_HUB_ID, folder.repository) or _matching(_HUB_ID, stated.get("base_model"))
    name = stated.get("name") or folder.model_name
    return Provenance(
        re.sub(r"[^\w.+-]+", "-", name, flags=re.A).strip("-._")[:96] or "model",
        base,
        _matching(_LICENSE, stated.get("license")),
        _matching(_LICENSE, stated.get("license_name")),
        _matching(_LINK, stated.get("license_link")),
    )


def _matching(pattern: re.Pattern[str], value: object) -> str | None:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    found = pattern.fullmatch(value) if isinstance(value, str) else None
    return found[1] if found else None


def _card_metadata(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """A card that is missing or cannot be read states nothing."""
    stated = None
    if NAME in checkpoint.folder.names:
        from huggingface_hub import metadata_load  # slow, and every conversion loads this module

        with contextlib.suppress(Exception):  # YAML's errors, the decoder's and the Hub's
            stated = metadata_load(checkpoint.folder.fetch(NAME))
    if not stated:
        return {}
    # The base of a fine-tune has other weights. That of a quantized model has these.
    relation = stated.get("base_model_relation", "quantized" if checkpoint.precision else None)
    kept = ["license", "license_name", "license_link"] + ["base_model"] * (relation == "quantized")
    return {key: stated.get(key) for key in kept}


def _gguf_metadata(folder: Folder) -> Mapping[str, Any]:
    from effort.checkpoint.gguf import header  # whose library takes a while to import

    keys = header.read(getattr(folder, "source", folder), folder.gguf_parts[0]).keys
    general = {k.removeprefix("general."): v for k, v in keys.items() if isinstance(v, str)}
    own = (general.get(key) for key in ("source.repo_url", "source.url", "repo_url"))
    base = next(filter(None, (_matching(_HUB_ID, url) for url in own)), None)
    # llama.cpp lists a fine-tune's parent here, so it counts only under the model's own name.
    parent = _matching(_HUB_ID, general.get("base_model.0.repo_url"))
    if parent and _letters(parent.partition("/")[2]) == _letters(general.get("name", "")):
        base = base or parent
    licenses = {key.replace(".", "_"): general[key] for key in general if key.startswith("license")}
    return licenses | {"name": general.get("name"), "base_model": base}


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def model_card(
    checkpoint: Checkpoint,
    *,
    format: str,
    file_name: str,
    command: str,
    size: int,
    bits: float,
    kl: float,
    top1: float,
    method: str,
) -> bytes:
    """The `README.md` of an "mlx" folder or a "gguf" file, of at most `MOST_BYTES`.

    `file_name` is that folder's or file's, `size` is in bytes and `top1` is a share of 1.
    `method` is a sentence on how `kl` and `top1` were measured.
    """
    from huggingface_hub import ModelCard, ModelCardData

    source, library = provenance(checkpoint), _LIBRARIES[format]
    data = ModelCardData(
        base_model=source.base_model,
        base_model_relation=source.base_model and "quantized",
        library_name=format,
        license=source.license,
        license_name=source.license_name,
        license_link=source.license_link,
        pipeline_tag="text-generation",
        tags=[format, "effort"],
    )
    base = f"`{source.name}`"
    if source.base_model:
        base = f"[`{source.base_model}`](https://huggingface.co/{source.base_model})"
    terms = source.license_name or source.license
    terms = f"The source's licence, `{terms}`, applies." if terms else "Its licence applies."
    earlier = f" It was quantized already ({checkpoint.precision})." if checkpoint.precision else ""
    runner = "mlx_lm.chat --model" if format == "mlx" else "llama-cli --model"
    tools = "mlx-lm and LM Studio" if format == "mlx" else "llama.cpp, Ollama and LM Studio"
    text = f"""---
{data.to_yaml()}
---

# `{source.name}`, {library}, {bits:.2f} bits per weight

This is {base}, {MARK}.{_clipped(earlier, 200)} {terms}

## Running it

It is a standard {library} model, for {tools}:

{_code(f"{runner} {shlex.quote(file_name)}", 300)}

## Quality

| Size | Bits per weight | KL divergence from the source | Top-1 agreement |
|---|---|---|---|
| {files.size_text(size)} | {bits:.2f} | {kl:.3g} | {top1:.1%} |

{_clipped(method, 600)}

## Making it again

{_code(command, 800)}
"""
    return str(ModelCard(text)).encode()


def _code(line: str, most: int) -> str:
    """An indented block, which no text can end as it could a fence."""
    return textwrap.indent(_clipped(line, most), "    ")


def _clipped(text: str, most: int) -> str:
    """One printable line of at most `most` bytes."""
    data = "".join(c if c.isprintable() else " " for c in text).encode()
    return data.decode() if len(data) <= most else data[: most - 3].decode(errors="ignore") + "..."
