"""Deleting a cached model, and nothing that effort did not write."""

import contextlib
from pathlib import Path

from effort.families import filenames
from effort.io import commit, files
from effort.io.folders import Folder
from effort.store import records, seal
from effort.store.cache import SUBFOLDERS, CachedModel
from effort.store.reading import shards_in


def delete(entry: CachedModel) -> None:
    """The caller holds the lock on the model's folder."""
    for out in filter(Path.is_dir, map(entry.folder.joinpath, SUBFOLDERS)):
        clear(out)
    for path in (*files.leftovers(entry.record), entry.record):
        path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # it stays if anything is left in it
        entry.folder.rmdir()


def clear(out: Path) -> None:
    """Delete what a conversion wrote in a bucket folder, and the folder if that is all."""
    with commit.writing(out):
        folder = Folder(out)
        recorded = records.read(folder)
        names = set(seal.SMALL_FILES)  # where no index can tell whose they are
        if recorded is not None:
            names = {name for name in recorded if recorded[name]["written"]}
        for kind in filenames.kinds():
            names |= {filenames.index_name(kind), *shards_in(folder, kind)}
        halves = out.glob(f".{filenames.ANY}.????????.tmp")
        for path in (*(out / name for name in names), *halves):
            path.unlink(missing_ok=True)
        commit.discard(out)
    with contextlib.suppress(OSError):
        out.rmdir()
