"""The models that `effort run` has converted, in the user's cache folder.

Each has a folder with a record of what it is, and in that its bucket folder.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import platformdirs
import xxhash

from effort.errors import EffortError
from effort.families import filenames
from effort.io import files, gguf_names, sources
from effort.io.folders import Folder, PathLike

HOME = "EFFORT_HOME"
_RECORD = "model.json"


def models_folder() -> Path:
    home = os.environ.get(HOME)
    return (files.expand(home) if home else platformdirs.user_cache_path("effort")) / "models"


@dataclass(frozen=True)
class KeptModel:
    """`source` is a Hub name or an absolute path.

    `stamp` is None until the conversion has finished. Then it tells how a local source's files
    were at that time.
    """

    name: str
    source: str
    revision: str | None = None
    stamp: str | None = None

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
        return self.folder / "buckets"

    @property
    def record(self) -> Path:
        return self.folder / _RECORD

    def stamp_now(self) -> str | None:
        """None if a local source is gone. A Hub source counts as never changing."""
        if not self.is_local:
            return ""
        source = Path(self.source)
        if not source.exists():
            return None
        if source.is_dir():
            paths = [source / name for name in sorted(files.file_names(source))]
        else:
            parts = (source.with_name(name) for name in gguf_names.siblings(source.name))
            paths = [path for path in parts if path.exists()]
        facts = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        return xxhash.xxh3_64_hexdigest(ascii(facts).encode())

    @property
    def is_current(self) -> bool:
        """Finished, and from a source that has not changed since."""
        return self.stamp is not None and self.stamp_now() in (None, self.stamp)

    def save(self) -> None:
        files.write_atomically(self.record, files.json_bytes(asdict(self)))

    def as_saved(self) -> KeptModel:
        return _read(self.folder) or replace(self, stamp=None)


def _read(folder: Path) -> KeptModel | None:
    """None for anything that is not a kept model's own folder."""
    with contextlib.suppress(EffortError, OSError, TypeError):
        model = KeptModel(**files.read_json(folder / _RECORD))
        texts = model.name, model.source, model.revision or "", model.stamp or ""
        if all(isinstance(text, str) for text in texts) and model.folder == folder:
            return model
    return None


def every() -> list[KeptModel]:
    found = filter(None, map(_read, models_folder().glob("*/")))
    return sorted(found, key=lambda model: model.name.casefold())


def named(name: str, revision: str | None = None) -> KeptModel | None:
    """By its name in the list. A Hub model may go without its `org/`."""
    wanted = (f"{name}@{revision}" if revision else name).casefold()
    models = every()
    found = [model for model in models if model.name.casefold() == wanted] or [
        model for model in models if model.name.casefold().split("/", 1)[-1] == wanted
    ]
    if found[1:]:
        raise EffortError(f"{name} could be {' or '.join(model.name for model in found)}")
    return found[0] if found else None


def for_source(model: PathLike, revision: str | None = None) -> KeptModel:
    """What a name or a source stands for, whether it is kept yet or not. A path comes first."""
    path = files.expand(model)
    if not path.exists():
        if found := named(str(model), revision):
            return found
        if sources.is_repository(model):
            repository, gguf = sources.split_repository(str(model))
            is_file = gguf and gguf.lower().endswith(".gguf")
            source = f"{repository}{'/' if is_file else ':'}{gguf}" if gguf else repository
            name = f"{source}@{revision}" if revision else source
            return KeptModel(name, source, revision).as_saved()
    if path.is_dir():
        path = path.resolve()
        plain = Folder(path).model_name
    else:  # its own link is not followed: in the Hub's cache that leads to a file without a name
        path = path.parent.resolve() / gguf_names.siblings(path.name)[0]
        plain = gguf_names.model_of(path.name)
    names = itertools.chain([plain], (f"{plain}-{n}" for n in itertools.count(2)))
    taken = {other.name.casefold() for other in every()}
    name = next(name for name in names if name.casefold() not in taken)
    return KeptModel(name, str(path), revision).as_saved()


def is_bucket_path(path: Path) -> bool:
    """Whether it is an index, or a folder with one."""
    if path.is_dir():
        return bool(filenames.kinds_among(files.file_names(path)))
    return path.is_file() and path.suffix == ".json"


def find(model: PathLike, revision: str | None = None) -> Path | None:
    """The bucket folder that is kept under this name, or for this source."""
    if is_bucket_path(files.expand(model)):
        return None
    found = for_source(model, revision)
    if not found.is_current and found.record.exists():
        why = "was not finished" if found.stamp is None else "is older than its source"
        raise EffortError(f"the kept model {found.name} {why}: `effort run` converts it again")
    return found.buckets if found.is_current else None
