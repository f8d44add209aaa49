"""The records of the small files, which every index of a folder carries."""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from effort.errors import EffortError
from effort.families import companions, filenames
from effort.io import commit, files
from effort.io.folders import Folder
from effort.store import seal
from effort.store.index import read_index
from effort.store.seal import FileRecord


def _sealed(folder: Folder) -> dict[str, dict[str, FileRecord]]:
    """By index, of those that are sound and have any."""
    found = {}
    for name in map(filenames.index_name, filenames.kinds_among(folder.names)):
        with contextlib.suppress(EffortError):
            metadata = read_index(folder.fetch(name))["metadata"]
            if seal.is_sealed(metadata):
                found[name] = metadata["files"]
    return found


def read(folder: Folder) -> dict[str, FileRecord] | None:
    """None if no index can tell."""
    return next(iter(_sealed(folder).values()), None)


def updated_indexes(folder: Folder, records: Mapping[str, FileRecord]) -> dict[str, bytes]:
    """The indexes that record something else, as they would be with these records."""
    stale = [name for name, recorded in _sealed(folder).items() if recorded != records]
    return {name: seal.sealed(files.read_json(folder.fetch(name)), records) for name in stale}


def accept(path: Path, names: Iterable[str]) -> None:
    """Record these files of the folder as they are now, there or not, and as the user's own."""
    with commit.writing(path):
        folder = Folder(path)
        records = read(folder)
        if records is None:
            return
        for name in names:
            if name == seal.CONFIG:
                raise EffortError(
                    f"a run takes its config from the index: edit the source's {name}, "
                    "and convert with --force"
                )
            if name not in companions.NAMES or name not in {*folder.names, *records}:
                raise EffortError(f"{folder.label} has no tokenizer or template file named {name}")
            records.pop(name, None)
            if name in folder.names:
                seal.check_readable(folder.fetch(name))
                records[name] = seal.record(name, folder.fetch(name).read_bytes(), written=False)
        commit.commit(path, updated_indexes(folder, records))
