"""Where a model's files are: a folder on this machine, or a repository on the Hub."""

from __future__ import annotations

import re
from pathlib import Path

from effort.errors import EffortError
from effort.io import files
from effort.io.folders import Folder, PathLike

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def is_repository(model: PathLike) -> bool:
    """`org/name`, unless it could be meant as a path."""
    return (
        isinstance(model, str)
        and bool(_REPOSITORY.fullmatch(model))
        and not Path(model).parent.is_dir()
    )


def locate(model: PathLike, revision: str | None = None) -> Folder:
    if is_repository(model):
        from effort.io import hub

        return hub.open_repository(str(model), revision)
    path = files.expand(model)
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
