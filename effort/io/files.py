"""Reading small files, and writing without ever leaving half of one."""

import contextlib
import errno
import fcntl
import glob
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from effort.errors import EffortError
from effort.io.terminal import warn

MAX_JSON_BYTES = 64 << 20
LFS_POINTER = b"version https://git-lfs"
SKIP_SPACE_CHECK = "EFFORT_SKIP_SPACE_CHECK"

# How a file system says that it lacks an operation. On macOS the first two differ.
_UNSUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY, errno.ENOSYS)
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def expand(path: str | os.PathLike[str]) -> Path:
    """A path as a user gave it, with a leading `~` or `~name` replaced by that home folder."""
    given = Path(path)
    if "\0" in str(given):
        raise EffortError(f"{str(given)!r} is not a path")
    if not str(given).startswith("~"):
        return given
    with contextlib.suppress(RuntimeError):
        if Path(given.parts[0]).expanduser().is_dir():
            return given.expanduser()
    raise EffortError(f"{given}: {given.parts[0]} is not a home folder on this machine")


def is_name(name: object) -> bool:
    """Whether text from a file can only mean a visible file beside it."""
    return (
        isinstance(name, str) and bool(re.fullmatch(r"[^./\\][^/\\]*", name)) and name.isprintable()
    )


def size_text(count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def parse_size(size: int | str, flag: str) -> int:
    """Bytes, from a count or a text such as `9GB` or `8.5 GiB`."""
    from pydantic import ByteSize, TypeAdapter

    # ByteSize reads the start of a text, and would take "9 GB or so" or "1,5GB" for a size.
    if re.fullmatch(r"\s*\d{0,15}\.?\d+\s*([kmgt]i?)?b?\s*", str(size), re.IGNORECASE | re.ASCII):
        spelled = re.sub("(?i)b?$", "b", str(size).strip(), count=1)
        return int(TypeAdapter(ByteSize).validate_python(spelled))
    raise EffortError(f"{flag} is a size such as 9GB or 800MB, not {size!r:.40}")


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


def _sync(descriptor: int, barrier: bool) -> None:
    """Flush a file. With `barrier`, also the drive's own cache, where macOS's `fsync` stops.

    A power cut loses that cache in any order. It is slow to flush: do so only where order matters.
    """
    if barrier and hasattr(fcntl, "F_FULLFSYNC"):
        with _if_supported():
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    with _if_supported():
        os.fsync(descriptor)


@contextlib.contextmanager
def _if_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def sync(path: Path, barrier: bool = False) -> None:
    """Put a file's bytes, or a folder's names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _sync(descriptor, barrier)
    finally:
        os.close(descriptor)


def full_disk(error: BaseException, where: object) -> EffortError | None:
    """The error that names `where`, if this is a write to an open file that found no room."""
    # NumPy reports a short write in words of its own, without a number.
    is_short = re.search("requested and|free space", str(error))
    if isinstance(error, OSError) and not error.filename and (error.errno in _FULL or is_short):
        return EffortError(f"cannot write {where}: {os.strerror(error.errno or errno.ENOSPC)}")
    return None


@contextlib.contextmanager
def naming_errors(path: Path) -> Iterator[None]:
    """Report a failed write in one line that names the file."""
    try:
        yield
    except OSError as error:
        raise EffortError(f"cannot write {path}: {error.strerror}") from error


class AtomicFile:
    """A file that appears under its name only when it is whole and on the disk.

    As a context manager it commits on success and discards on failure. With `barrier`, the drive
    has stored it, and every file synced before it, by the time that it gets its name.
    """

    def __init__(self, path: Path, barrier: bool = False) -> None:
        self.path, self._barrier = path, barrier
        self._temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
        with naming_errors(self.path):
            self.file = self._temporary.open("xb")

    def write(self, data: Any) -> None:
        with naming_errors(self.path):
            self.file.write(data)

    def commit(self) -> None:
        try:
            with naming_errors(self.path):
                self.file.flush()
                _sync(self.file.fileno(), self._barrier)
                self.file.close()
                self._temporary.replace(self.path)
        finally:
            self.discard()

    def discard(self) -> None:
        with contextlib.suppress(OSError):  # closing flushes, which fails again on a full disk
            self.file.close()
        self._temporary.unlink(missing_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            return self.commit()
        self.discard()
        if named := full_disk(error, self.path):  # a library may write to `file` itself
            raise named from error


def write_atomically(path: Path, data: bytes) -> None:
    with AtomicFile(path) as file:
        file.write(data)


def leftovers(path: Path) -> list[Path]:
    """The temporary files of killed runs that were writing `path`."""
    return list(path.parent.glob(f".{glob.escape(path.name)}.????????.tmp"))


def _lock(descriptor: int, path: Path, waiting: Callable[[], None] | None = None) -> bool:
    """Take the lock. False on a drive that has none, as some network and external ones do not."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if waiting is None:
            raise _busy(path) from None
        waiting()
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    except OSError as error:
        warn(f"cannot lock {path} ({error.strerror}): let no other run write to it meanwhile")
        return False
    return True


def _busy(path: Path) -> EffortError:
    return EffortError(f"another run is writing to {path}: wait for it to end")


@contextlib.contextmanager
def locked(folder: Path, waiting: Callable[[], None] | None = None) -> Iterator[None]:
    """Create a folder and keep other writers out of it. The lock dies with the process.

    If another has the lock, that is an error, unless there is `waiting` to call before the wait.
    """
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            if not _lock(descriptor, folder, waiting) or _is_at(descriptor, folder):
                yield
                return
        except OSError as error:  # a job's nameless scratch files are in its folder too
            raise full_disk(error, f"in {folder}") or error from None
        finally:
            os.close(descriptor)


def _is_at(descriptor: int, path: Path) -> bool:
    """Whether the open file is still at `path`: the lock's last holder may have deleted it."""
    return path.exists() and os.path.samestat(path.stat(), os.fstat(descriptor))


@contextlib.contextmanager
def locked_name(path: Path) -> Iterator[None]:
    """Keep other writers from a file's name, and delete what killed ones left."""
    path.parent.mkdir(parents=True, exist_ok=True)
    marker = path.with_name(f".{path.name}.lock")
    with marker.open("ab") as file:
        if _lock(file.fileno(), path):
            if not _is_at(file.fileno(), marker):
                raise _busy(path)
            for leftover in leftovers(path):
                leftover.unlink()
        try:
            yield
        except OSError as error:
            raise full_disk(error, path) or error from None
        finally:
            marker.unlink(missing_ok=True)


def check_room(*needs: tuple[Path, int]) -> None:
    """Refuse when the disks lack room for so many more bytes at each of these paths."""
    if os.environ.get(SKIP_SPACE_CHECK, "0") not in ("", "0"):
        return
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
                f"and {size_text(free)} is free, not counting what macOS can purge. "
                f"To try anyway, set {SKIP_SPACE_CHECK}=1"
            )
