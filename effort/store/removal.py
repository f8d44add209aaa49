"""Deleting a kept model, and nothing that effort did not write."""

import contextlib
from pathlib import Path

from effort.families import filenames
from effort.io import commit, files
from effort.io.folders import Folder
from effort.store import records, seal
from effort.store.kept import KeptModel
from effort.store.reading import shards_in


def remove(entry: KeptModel) -> list[Path]:
    """Deletes what effort wrote. Returns the other files that were there, and stay."""
    with files.locked(entry.folder):
        delete(entry)
    return sorted(path for path in entry.folder.rglob("*") if not path.is_dir())


def delete(entry: KeptModel) -> None:
    """For a caller that holds the lock."""
    if entry.buckets.is_dir():
        clear(entry.buckets)
    for path in (*files.leftovers(entry.record), entry.record):
        path.unlink(missing_ok=True)
    for folder in (entry.buckets, entry.folder):
        with contextlib.suppress(OSError):  # it stays if anything is left in it
            folder.rmdir()


def clear(out: Path) -> None:
    """Empties a bucket folder."""
    with commit.writing(out):
        folder = Folder(out)
        recorded = records.read(folder)
        names = set(seal.SMALL_FILES)  # where no index can tell whose they are
        if recorded is not None:
            names = {name for name in names if name in recorded and recorded[name]["written"]}
        for kind in filenames.kinds():
            names |= {filenames.index_name(kind), *shards_in(folder, kind)}
        halves = out.glob(f".{filenames.ANY}.????????.tmp")
        for path in (*(out / name for name in names), *halves):
            path.unlink(missing_ok=True)
        commit.discard(out)
