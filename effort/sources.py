"""Where a model's files are: a folder on this machine, or a repository on the Hub."""

from __future__ import annotations

import os
import re
from pathlib import Path

from effort import files, tensorfile
from effort.errors import EffortError
from effort.tensorfile import Stored

PathLike = str | os.PathLike[str]

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_SNAPSHOT = re.compile(r".*/models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})")


class Folder:
    """Files that are all here already."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.names = files.file_names(path)
        self.label = str(path)
        self.repository: str | None = None
        self.revision: str | None = None
        if snapshot := _SNAPSHOT.fullmatch(os.path.abspath(path)):  # noqa: PTH100
            self.repository, self.revision = f"{snapshot[1]}/{snapshot[2]}", snapshot[3]

    @property
    def model_name(self) -> str:
        return Path(self.repository or os.path.abspath(self.path)).name  # noqa: PTH100

    def fetch(self, name: str) -> Path:
        return self.path / name

    def download_size(self, name: str) -> int:
        return 0

    def tensors(self, name: str) -> dict[str, Stored]:
        """A safetensors file's header, without fetching the file."""
        return tensorfile.read_header(self.path / name).tensors


def is_repository(model: PathLike) -> bool:
    """`org/name`, unless it could be meant as a path."""
    return (
        isinstance(model, str)
        and bool(_REPOSITORY.fullmatch(model))
        and not Path(model).parent.is_dir()
    )


def locate(model: PathLike, revision: str | None = None) -> Folder:
    if is_repository(model):
        from effort import hub

        return hub.open_repository(str(model), revision)
    path = Path(model).expanduser()
    if not path.is_dir():
        raise EffortError(f"{path} is a file: give its folder" if path.exists() else
                          f"{path}: no such folder")  # fmt: skip
    if revision is not None:
        raise EffortError(f"a revision applies to a Hub repository, and {path} is a folder")
    return Folder(path)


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
