"""A bucket folder's index: the file that makes shards a model."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from effort.errors import EffortError
from effort.families import config as configs
from effort.families import filenames, identity
from effort.families.layout import Slot
from effort.formats import FP16, Q8, Format, registry
from effort.io import files, tensorfile
from effort.io.arrays import Spec
from effort.io.tensorfile import Header
from effort.store import seal
from effort.store.checks import DamagedError, damaged, shard_record
from effort.version import __version__

_VERSION_1_PARTS = ("buckets", "bucket.stats", "outliers", "sliceStats")


def read_index(path: Path, verify: bool = True) -> dict[str, Any]:
    """An index of a known version, its config completed and its records well formed."""
    try:
        index = files.read_json(path)
    except EffortError as error:
        raise DamagedError(str(error)) from None
    metadata = index.get("metadata")
    version = metadata.get("format_version") if isinstance(metadata, dict) else None
    if not isinstance(metadata, dict) or type(version) is not int or version < 1:
        raise DamagedError(f"{path} is damaged, or is no bucket index: it has no format_version")
    broken, newest = verify and seal.is_broken(path, metadata), registry.newest_version()
    newer = f"has format version {version}, and this effort reads up to {newest}: upgrade effort"
    if version > newest and broken:
        raise DamagedError(f"{path} is damaged, or {newer}")
    if version > newest:
        raise EffortError(f"{path} {newer}")
    if broken:
        raise damaged(path, "its checksum does not match its text")
    for key in ("config", "shards", "settings", "source"):
        if not isinstance(metadata.setdefault(key, {}), dict):
            raise EffortError(f"{path} is damaged: its {key} is not a JSON object")
    if not all(map(_is_shard_record, metadata["shards"].values())):
        raise EffortError(f"{path} is damaged: its records of shards are malformed")
    if verify and seal.is_sealed(metadata) and not seal.are_records(metadata.get("files")):
        raise EffortError(f"{path} is damaged: its records of files are malformed")
    if not isinstance(metadata.get("matrices", {} if version == 1 else None), dict):
        raise EffortError(f"{path} is damaged: it does not declare its matrices")
    metadata["config"] = configs.complete(metadata["config"], str(path))
    return index


def _is_shard_record(record: object) -> bool:
    sums = record.get("tensors", {}) if isinstance(record, dict) else None
    return isinstance(sums, dict) and all(isinstance(digits, str) for digits in sums.values())


def shard_metadata(
    config: configs.Config,
    version: int,
    source: str | None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, str]:
    """What a shard was made from and how: enough to judge it with no index."""
    known = {
        "format_version": str(version),
        "settings": settings and json.dumps(settings, sort_keys=True),
        "shapes": identity.shape_digest(config),
        "source": source,
    }
    return {key: value for key, value in known.items() if isinstance(value, str)}


def ranked(matrices: Mapping[Slot, Format]) -> dict[str, int]:
    """The tensors that are stored in ranks of one length, and how many ranks each has."""
    found: dict[str, int] = {}
    for slot, fmt in matrices.items():
        ends = [fmt.prefix_length(n + 1, slot.shape[1]) for n in range(fmt.stored_ranks)]
        if all(end == ends[0] * (n + 1) for n, end in enumerate(ends)):
            found |= {f"{slot.name}.{part}": len(ends) for part in fmt.row_parts}
    return found


def index_bytes(
    shards: Mapping[str, Header],
    matrices: Mapping[Slot, Format],
    metadata: Mapping[str, Any],
    small_files: Mapping[str, seal.FileRecord],
) -> bytes:
    """The index of whole shards, given by their final names. `metadata` has the `config`."""
    own = {
        "format_version": max(fmt.version for fmt in matrices.values()),
        "effort_version": __version__,
        "matrices": {s.name: fmt.settings() | {"shape": s.shape} for s, fmt in matrices.items()},
        "shards": {name: shard_record(header) for name, header in shards.items()},
    }
    index = tensorfile.index_of({name: header.specs for name, header in shards.items()})
    index["metadata"] = {**metadata, **index["metadata"], **own}
    return seal.sealed(index, small_files)


def declared_format(metadata: Mapping[str, Any], slot: Slot) -> Format:
    record = metadata["matrices"].get(slot.name)
    if not isinstance(record, dict):
        raise EffortError("it has no record")
    if record.get("shape") != list(slot.shape):
        shape = record.get("shape")
        raise EffortError(f"it is {shape!r:.40}, but the config needs {list(slot.shape)}")
    fmt = registry.from_settings({key: record[key] for key in record if key != "shape"})
    if fmt.version > metadata["format_version"]:
        raise EffortError(f"{fmt.name} needs format version {fmt.version}")
    return fmt


def guessed_format(specs: Mapping[str, Spec], slot: Slot) -> Format:
    """The format of a matrix in a version 1 index, which may not declare it."""
    names = {part: f"{slot.name}.{part}" for part in _VERSION_1_PARTS}
    parts = {part: specs[name] for part, name in names.items() if name in specs}
    if fmt := FP16.of_version_1(parts) or Q8.of_version_1(parts):
        return fmt
    raise EffortError("it needs the tensors of FP16 or of Q8")


def current_shard(path: Path, checksum: object) -> Path:
    """A killed run of the first release may have left a committed shard under its staged name."""
    waiting = filenames.staged(path)
    with contextlib.suppress(EffortError, FileNotFoundError):
        if checksum and tensorfile.read_header(waiting).metadata.get("checksum") == checksum:
            return waiting
    return path
