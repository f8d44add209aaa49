"""Reading small files, and writing without ever leaving half of one."""

import contextlib
import fcntl
import glob
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from effort.errors import EffortError

MAX_JSON_BYTES = 64 << 20
LFS_POINTER = b"version https://git-lfs"


def size_text(count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise EffortError(f"{path} is a Git LFS pointer, not the file: run `git lfs pull`")


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise EffortError(f"{path} is larger than the limit of {size_text(MAX_JSON_BYTES)}")
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise EffortError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise EffortError(f"{path} does not hold a JSON object")
    return value


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise EffortError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def json_bytes(value: dict[str, Any]) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()


def file_names(folder: Path) -> set[str]:
    """The files in a folder, less hidden ones such as Finder's `._model.safetensors`."""
    return {p.name for p in folder.iterdir() if not p.name.startswith(".") and p.is_file()}


class AtomicFile:
    """A file that appears under its name only when it is whole and on the disk.

    As a context manager it commits on success and discards on failure.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
        with self._naming_errors():
            self.file = self._temporary.open("xb")

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise EffortError(f"cannot write {self.path}: {error.strerror}") from error

    def write(self, data: Any) -> None:
        with self._naming_errors():
            self.file.write(data)

    def rewind(self) -> None:
        with self._naming_errors():
            self.file.seek(0)

    def commit(self) -> None:
        try:
            with self._naming_errors():
                self.file.flush()
                os.fsync(self.file.fileno())
                self.file.close()
                self._temporary.replace(self.path)
        finally:
            self.discard()

    def discard(self) -> None:
        with contextlib.suppress(OSError):  # closing flushes, which fails again on a full disk
            self.file.close()
        self._temporary.unlink(missing_ok=True)

    def __enter__(self) -> "AtomicFile":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.commit()
        else:
            self.discard()


def write_atomically(path: Path, data: bytes) -> None:
    with AtomicFile(path) as file:
        file.write(data)


def leftovers(path: Path) -> list[Path]:
    """The temporary files of killed runs that were writing `path`."""
    return list(path.parent.glob(f".{glob.escape(path.name)}.????????.tmp"))


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create a folder and keep other writers out of it. The lock dies with the process."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise EffortError(f"another run is writing to {folder}: wait for it to end") from None
        yield
    finally:
        os.close(descriptor)


def check_room(*needs: tuple[Path, int]) -> None:
    """Refuse when the disks lack room for so many more bytes at each of these paths."""
    disks: dict[int, tuple[Path, int]] = {}
    for path, count in needs:
        existing = next(p for p in (path, *path.absolute().parents) if p.exists())
        device = existing.stat().st_dev
        first, earlier = disks.get(device, (existing, 0))
        disks[device] = first, earlier + count
    for path, count in disks.values():
        free = shutil.disk_usage(path).free
        if count > free:
            raise EffortError(
                f"not enough disk space at {path}: {size_text(count)} is needed "
                f"and {size_text(free)} is free"
            )
