"""Changing several files of a folder as one step.

New files wait in a hidden folder inside it: the folder itself may be a mount point or the shell's
own, and so cannot be swapped for another. Writing the journal, which lists the change, commits
it. Until then readers see the old files, and from then the new ones, wherever those still lie.
"""

import contextlib
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from effort.errors import EffortError
from effort.io import files

STAGING = ".effort-unfinished"
_JOURNAL = ".commit.json"


class Change(NamedTuple):
    arriving: list[str]
    leaving: list[str]


def staged(path: Path) -> Path:
    """Where a file waits for the commit."""
    return path.parent / STAGING / path.name


def pending(folder: Path) -> Change | None:
    """The change of a run that had committed, and was stopped before every file had moved."""
    journal = staged(folder / _JOURNAL)
    if not journal.is_file():
        return None
    record = files.read_json(journal)
    lists = [record.get(field) for field in Change._fields]
    sound = all(isinstance(names, list) and all(map(files.is_name, names)) for names in lists)
    if not sound or journal.parent.is_symlink():
        raise EffortError(f"{journal} is damaged: delete {journal.parent}, and run the job again")
    return Change(record["arriving"], record["leaving"])


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Create a folder, keep other writers out of it, and finish what a killed one committed."""
    with files.locked(folder):
        if (folder / STAGING).is_symlink():
            raise EffortError(f"{folder / STAGING} is a link: delete it")
        if change := pending(folder):
            _move(folder, change)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # it stays if files wait in it
                (folder / STAGING).rmdir()


def discard(folder: Path) -> None:
    """Drop the files that wait, unless they are committed."""
    if not pending(folder):
        shutil.rmtree(folder / STAGING, ignore_errors=True)


def commit(
    folder: Path,
    contents: Mapping[str, bytes],
    waiting: Collection[str] = (),
    leaving: Collection[str] = (),
) -> None:
    """Write `contents`, move in the staged files `waiting`, and remove `leaving`: all or none."""
    change = Change(sorted({*contents, *waiting}), sorted({*leaving} - {*contents, *waiting}))
    if not any(change):
        discard(folder)
        return
    journal = staged(folder / _JOURNAL)
    journal.parent.mkdir(exist_ok=True)
    try:
        for name, data in contents.items():
            files.write_atomically(staged(folder / name), data)
        files.sync(journal.parent)
        files.sync(folder)
        with files.AtomicFile(journal, barrier=True) as file:
            file.write(files.json_bytes(change._asdict()))
        files.sync(journal.parent, barrier=True)
        _move(folder, change)
    except BaseException:
        if journal.exists():  # too late to go back
            _move(folder, change)
        for name in contents:
            staged(folder / name).unlink(missing_ok=True)
        raise


def _move(folder: Path, change: Change) -> None:
    """Indexes leave first and come last, so a program that knows no journal loads no mixture."""

    def is_index(name: str) -> bool:
        return name.endswith(".index.json")

    coming = [name for name in change.arriving if staged(folder / name).exists()]
    for name in sorted([*change.leaving, *filter(is_index, coming)], key=is_index, reverse=True):
        (folder / name).unlink(missing_ok=True)
    for name in sorted(coming, key=is_index):
        staged(folder / name).replace(folder / name)
    files.sync(folder, barrier=True)
    shutil.rmtree(folder / STAGING, ignore_errors=True)
