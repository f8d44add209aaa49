"""The cache of converted models, and what a model's name stands for.

Each cached model has a folder with a record, `model.json`, and in that its bucket folder.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import platformdirs
import xxhash

from effort.errors import EffortError
from effort.families import filenames
from effort.io import files, gguf_names, sources
from effort.io.folders import Folder, PathLike
from effort.io.terminal import warn

# A replacement in another format is written to the one that is not in use.
SUBFOLDERS = ("buckets", "buckets-2")
_RECORD = "model.json"

Stamp = dict[str, str]  # each file's size and time, by its path


def models_folder() -> Path:
    home = os.environ.get("EFFORT_HOME")
    return (files.expand(home) if home else platformdirs.user_cache_path("effort")) / "models"


def stamp_of(paths: Iterable[PathLike]) -> Stamp:
    found = {str(path): path.stat() for path in map(Path, paths) if path.is_file()}
    return {path: f"{stat.st_size} {stat.st_mtime_ns}" for path, stat in found.items()}


@dataclass(frozen=True)
class CachedModel:
    name: str
    source: str  # a Hub name or an absolute path
    revision: str | None = None
    stamp: Stamp | None = None  # of the local files that were converted; None while unfinished
    subfolder: str = SUBFOLDERS[0]
    weights: int = 0  # how many the source had when `memory` was chosen
    memory: int = 0  # the bytes that the weights may take, which decide between Planes and a fit

    @property
    def is_local(self) -> bool:
        return self.source.startswith("/")

    @property
    def folder(self) -> Path:
        """No text becomes a path as it is, and two sources never share a folder."""
        readable = re.sub(r"[^A-Za-z0-9._]+", "-", Path(self.source).name).strip(".-")[:60]
        source = self.source if self.is_local else self.source.casefold()
        digest = xxhash.xxh3_64_hexdigest(ascii((source, self.revision)).encode())
        return models_folder() / f"{readable or 'model'}-{digest}".lower()

    @property
    def buckets(self) -> Path:
        return self.folder / self.subfolder

    @property
    def record(self) -> Path:
        return self.folder / _RECORD

    @property
    def is_outdated(self) -> bool:
        """Whether a file that was converted has changed. One that is gone does not count."""
        stamp = self.stamp or {}
        return not stamp_of(stamp).items() <= stamp.items()

    def save(self) -> None:
        files.write_atomically(self.record, files.json_bytes(asdict(self)))

    def as_saved(self) -> CachedModel:
        return _read(self.folder) or CachedModel(self.name, self.source, self.revision)


def _read(folder: Path) -> CachedModel | None:
    """None for anything that is not a cached model's own folder."""
    with contextlib.suppress(EffortError, OSError, TypeError):
        model = CachedModel(**files.read_json(folder / _RECORD))
        texts = model.name, model.source, model.revision or ""
        is_sound = all(isinstance(text, str) for text in texts) and type(model.memory) is int
        if is_sound and model.folder == folder and model.subfolder in SUBFOLDERS:
            # Records from before the files were listed have a digest of them.
            return model if isinstance(model.stamp, dict | None) else replace(model, stamp={})
    return None


def every() -> list[CachedModel]:
    found = filter(None, map(_read, models_folder().glob("*/")))
    return sorted(found, key=lambda model: model.name.casefold())


def named(name: str, revision: str | None = None) -> CachedModel | None:
    """The model that `effort list` shows under this name. A Hub model may omit its `org/`."""
    wanted = (f"{name}@{revision}" if revision else name).casefold()
    models = every()
    found = [model for model in models if model.name.casefold() == wanted] or [
        model for model in models if model.name.casefold().split("/", 1)[-1] == wanted
    ]
    if found[1:]:
        raise EffortError(f"{name} could be {' or '.join(model.source for model in found)}")
    return found[0] if found else None


def for_source(model: PathLike, revision: str | None = None) -> CachedModel:
    """What a name stands for in every command, whether it is cached yet or not.

    A path that exists comes first, then a name in the list, then a name on the Hub.
    """
    path = files.expand(model)
    if not path.exists():
        if found := named(str(model), revision):
            return found
        if sources.is_repository(model):
            repository, gguf = sources.split_repository(str(model))
            is_file = gguf and gguf.lower().endswith(".gguf")
            source = f"{repository}{'/' if is_file else ':'}{gguf}" if gguf else repository
            name = f"{source}@{revision}" if revision else source
            return CachedModel(name, source, revision).as_saved()
    if path.is_dir():
        path = path.resolve()
        plain = Folder(path).model_name
    else:  # its own link is not followed: in the Hub's cache that leads to a file without a name
        path = path.parent.resolve() / gguf_names.siblings(path.name)[0]
        plain = gguf_names.model_of(path.name)
    names = itertools.chain([plain], (f"{plain}-{n}" for n in itertools.count(2)))
    taken = {other.name.casefold() for other in every()}
    name = next(name for name in names if name.casefold() not in taken)
    return CachedModel(name, str(path), revision).as_saved()


def find(model: PathLike, revision: str | None = None) -> Path | None:
    """The bucket folder that is cached under this name, or for this source."""
    if is_bucket_path(files.expand(model)):
        return None
    found = for_source(model, revision)
    if found.stamp is None and found.record.exists():
        raise EffortError(f"the cached model {found.name} is unfinished: `effort run` finishes it")
    if found.is_outdated:
        warn(f"the cached model {found.name} is older than its source: `effort run` renews it")
    return None if found.stamp is None else found.buckets


def is_bucket_path(path: Path) -> bool:
    """Whether it is an index, or a folder with one."""
    if path.is_dir():
        return bool(filenames.kinds_among(files.file_names(path)))
    return path.is_file() and path.suffix == ".json"
