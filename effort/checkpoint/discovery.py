"""Which of a folder's files are its checkpoint."""

import fnmatch
import glob
from collections.abc import Iterable
from typing import NamedTuple

from effort.errors import EffortError
from effort.families import companions, filenames
from effort.io import files, gguf_names
from effort.io.folders import WEIGHT_ENDINGS, Folder
from effort.io.sources import shard_names
from effort.io.terminal import listing

_FIVE_DIGITS = "[0-9]" * 5
_NUMBERED = f"-{_FIVE_DIGITS}-of-{_FIVE_DIGITS}"
# In order of preference. The patterns are strict, so that "model copy.safetensors" is no shard.
_LAYOUTS = (
    ("config.json", "model.safetensors"),
    ("config.json", "model.safetensors.index.json"),
    ("config.json", f"model{_NUMBERED}.safetensors"),
    ("params.json", "consolidated.safetensors"),
    ("params.json", "consolidated.safetensors.index.json"),
    ("params.json", f"consolidated{_NUMBERED}.safetensors"),
    ("params.json", "consolidated.[0-9][0-9].safetensors"),
    ("config.json", "pytorch_model.bin"),
    ("config.json", "pytorch_model.bin.index.json"),
    ("config.json", f"pytorch_model{_NUMBERED}.bin"),
    ("params.json", "consolidated.pth"),
    ("params.json", "consolidated.[0-9][0-9].pth"),
    ("params.json", "consolidated.[0-9][0-9].pt"),
)
_ENDINGS = (*WEIGHT_ENDINGS, ".safetensors.index.json", ".gguf", ".npz")


class Found(NamedTuple):
    config: str | None  # GGUF files have theirs inside
    shards: list[str]


def weight_files(names: Iterable[str]) -> list[str]:
    """The files that look like somebody's weights, bucket files apart."""
    return sorted(n for n in names if n.endswith(_ENDINGS) and not filenames.is_bucket_file(n))


def discover(folder: Folder) -> Found:
    if folder.gguf_parts:
        return Found(None, folder.gguf_parts)
    lacking = None
    for config, pattern in _named_in_config(folder) or _LAYOUTS:
        matches = sorted(fnmatch.filter(folder.names, pattern))
        if matches and config not in folder.names:
            lacking = lacking or f"{folder.label} has {matches[0]} but no {config}"
        elif matches and pattern.endswith(".json"):
            index = folder.fetch(matches[0])
            return Found(config, shard_names(index, files.read_json(index), folder.names))
        elif matches:
            return Found(config, matches)
    models = gguf_names.models_among(folder.names)
    if models[1:]:
        raise EffortError(f"{folder.label} has several GGUF files: give one of {listing(models)}")
    if models:
        return Found(None, gguf_names.parts_of(models[0], folder.names, folder.label))
    raise EffortError(lacking or _what_is_there(folder))


def _named_in_config(folder: Folder) -> tuple[tuple[str, str], ...]:
    """transformers lets a config name its weights' file, which then wins over the usual names."""
    name = companions.read_json(folder, "config.json").get("transformers_weights")
    if name is None:
        return ()
    if not isinstance(name, str) or name not in weight_files(folder.names):
        raise EffortError(f"{folder.label} lacks {name!r:.100}, its config's transformers_weights")
    return (("config.json", glob.escape(name)),)


def _what_is_there(folder: Folder) -> str:
    others = weight_files(folder.names)
    if any(name.startswith("adapter_") for name in folder.names):
        return f"{folder.label} holds only a LoRA adapter: merge it into its base model first"
    if any(map(filenames.is_bucket_file, folder.names)):
        return f"{folder.label} holds bucket files, and no checkpoint"
    need = "model.safetensors with config.json, consolidated.safetensors with params.json, or GGUF"
    if others:
        return f"{folder.label} has only {', '.join(others[:3])}; a checkpoint needs {need}"
    return f"{folder.label} holds no checkpoint, which needs {need}"
