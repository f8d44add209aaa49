"""The checksums of an index itself, and of the small files that a run depends on."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

from effort.families import companions
from effort.io import files
from effort.io.folders import Folder
from effort.io.tensorfile import BLANK_DIGEST, Digest
from effort.store.checks import MEND, DamagedError

CONFIG = "config.json"
SMALL_FILES = (*companions.NAMES, CONFIG)
_TEXT = (".json", ".txt", ".jinja")


class FileRecord(TypedDict):
    checksum: str
    written: bool  # by effort, which may then replace it; otherwise the file is the user's


def checksum(name: str, data: bytes) -> str:
    """Text counts as unchanged by the byte order mark and CRLF that editors and Git put in."""
    if name.endswith(_TEXT):
        data = data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
    return Digest(data).hexdigest()


def record(name: str, data: bytes, written: bool) -> FileRecord:
    return {"checksum": checksum(name, data), "written": written}


def sealed(index: Mapping[str, Any], records: Mapping[str, FileRecord]) -> bytes:
    """An index's bytes, with the small files' records and its own checksum."""

    def spelled(digits: str) -> bytes:
        metadata = {**index["metadata"], "files": records, "checksum": digits}
        return files.json_bytes({**index, "metadata": metadata})

    return spelled(checksum(".json", spelled(BLANK_DIGEST)))


def is_sealed(metadata: Mapping[str, Any]) -> bool:
    """By either key, so that damage to one's name does not turn the checks off."""
    return "checksum" in metadata or "files" in metadata


def are_records(records: object) -> bool:
    return isinstance(records, dict) and all(
        files.is_name(name) and isinstance(r, dict) and r.keys() >= {"checksum", "written"}
        for name, r in records.items()
    )


def is_broken(path: Path, metadata: Mapping[str, Any]) -> bool:
    if not is_sealed(metadata):
        return False
    digits = ascii(metadata.get("checksum"))[1:-1]
    blanked = path.read_bytes().replace(digits.encode(), BLANK_DIGEST.encode(), 1)
    return checksum(".json", blanked) != digits


def check_files(folder: Folder, records: Mapping[str, FileRecord]) -> None:
    for name, recorded in records.items():
        present = name in folder.names
        if not present or checksum(name, folder.fetch(name).read_bytes()) != recorded["checksum"]:
            raise changed(folder.path / name, recorded["written"])


def check_readable(path: Path) -> None:
    """All that can be said of a file without a checksum, short of loading the tokenizer."""
    files.refuse_lfs_pointer(path)
    if path.suffix == ".json":
        files.read_json(path)
    elif path.suffix in _TEXT:
        files.read_text(path)


def changed(path: Path, mendable: bool) -> DamagedError:
    what = "is damaged or has been edited" if path.exists() else "is missing"
    way = MEND if mendable else "put it back as it was"
    command = shlex.join(["effort", "verify", str(path.parent), "--accept", path.name])
    meant = f". If the change is meant, run `{command}`"
    return DamagedError(f"{path} {what}: {way}{'' if path.name == CONFIG else meant}")
