"""Where a model's files are: a folder or GGUF file on this machine, or a repository on the Hub."""

from __future__ import annotations

import re
from pathlib import Path

from effort.errors import EffortError
from effort.io import files
from effort.io.folders import GGUF_MAGIC, Folder, PathLike

_REPOSITORY = re.compile(
    r"(?:(?:https://)?(?:hf|huggingface)\.co/)?"
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?::(?P<tag>[\w.-]+)|/(?P<file>.+\.(?i:gguf)))?",
    re.ASCII,
)


def is_repository(model: PathLike) -> bool:
    """`org/name`, with any `:tag` or `/file.gguf`, unless it could be meant as a path."""
    return (
        isinstance(model, str)
        and bool(_REPOSITORY.fullmatch(model))
        and not Path(model.partition("/")[0]).is_dir()
    )


def split_repository(model: str) -> tuple[str, str | None]:
    """The repository, and the tag or the name of a GGUF file in it."""
    named = _REPOSITORY.fullmatch(model)
    assert named
    return named["repository"], named["tag"] or named["file"]


def locate(model: PathLike, revision: str | None = None) -> Folder:
    if is_repository(model):
        from effort.io import hub

        repository, gguf = split_repository(str(model))
        return hub.open_repository(repository, revision, gguf)
    path = files.expand(model)
    if not path.exists():
        raise EffortError(f"{path}: no such {'file' if path.suffix == '.gguf' else 'folder'}")
    if not path.is_dir() and not is_gguf(path):
        raise EffortError(f"{path} is a file: give its folder")
    if revision is not None:
        kind = "folder" if path.is_dir() else "file"
        raise EffortError(f"a revision applies to a Hub repository, and {path} is a {kind}")
    return Folder(path) if path.is_dir() else Folder(path.parent).pick_gguf(path.name)


def is_gguf(path: Path) -> bool:
    """By its first bytes too, since Ollama keeps such files under names without an ending."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(len(GGUF_MAGIC)) == GGUF_MAGIC


def shard_names(index_path: Path, index: dict[str, object], present: set[str]) -> list[str]:
    """The files that an index's `weight_map` names, each of them beside it and `present`."""
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise EffortError(f"{index_path} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or "/" in name or "\\" in name:
            raise EffortError(f"{index_path} names {name!r:.100}, which is not in its folder")
        if name not in present:
            raise EffortError(f"{index_path} names the shard {name:.100}, which is missing")
    return sorted(set(weight_map.values()))
