"""Bucket folders: their file names, their index, and reading them back."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from effort.errors import EffortError
from effort.formats import FORMAT_VERSION, MAX_OUTLIERS, Format, Matrix, format_of
from effort.io import files, sources, tensorfile
from effort.io.arrays import F16, Spec
from effort.io.folders import Folder, PathLike
from effort.io.tensorfile import Header, Stored
from effort.models import config as configs
from effort.models import layout
from effort.models.layout import Slot
from effort.version import __version__

KINDS = ("MIXED", "Q8", "FP16")  # a folder means the first of these that it has
MATRIX_PARTS = ("buckets", "bucket.stats", "outliers", "probes", "sliceStats")
_ROW_PARTS = MATRIX_PARTS[:3]


def index_name(kind: str) -> str:
    return f"buckets-{kind}.safetensors.index.json"


def shard_name(kind: str, layer: int, layers: int) -> str:
    return f"buckets-{kind}-{layer + 1:05}-of-{layers:05}.safetensors"


def kinds_in(folder: Folder) -> list[str]:
    return [kind for kind in KINDS if index_name(kind) in folder.names]


def staged(path: Path) -> Path:
    """Where a file waits while the one that it replaces is still in use."""
    return path.with_name(path.name + ".new")


def read_index(path: Path) -> dict[str, Any]:
    """An index of a known version, its config completed and its `shards` record well formed."""
    index = files.read_json(path)
    metadata = index.get("metadata")
    version = metadata.get("format_version") if isinstance(metadata, dict) else None
    if not isinstance(metadata, dict) or type(version) is not int or version < 1:
        raise EffortError(f"{path} is not a bucket index: it has no format_version")
    if version > FORMAT_VERSION:
        raise EffortError(
            f"{path} has format version {version}, and this effort reads up to "
            f"{FORMAT_VERSION}: upgrade effort"
        )
    for key in ("config", "shards", "settings", "source"):
        if not isinstance(metadata.setdefault(key, {}), dict):
            raise EffortError(f"{path} is damaged: its {key} is not a JSON object")
    if not all(isinstance(record, dict) for record in metadata["shards"].values()):
        raise EffortError(f"{path} is damaged: its shards are not JSON objects")
    metadata["config"] = configs.complete(metadata["config"], str(path))
    return index


def index_bytes(shards: Mapping[str, Header], metadata: Mapping[str, Any]) -> bytes:
    """The index of whole shards, given by their final names. `metadata` has the `config`."""
    records = {
        name: {
            key: header.metadata[key] for key in ("checksum", "source") if key in header.metadata
        }
        for name, header in shards.items()
    }
    total = sum(t.spec.nbytes for header in shards.values() for t in header.tensors.values())
    fixed = {"format_version": FORMAT_VERSION, "effort_version": __version__, "total_size": total}
    return files.json_bytes({
        "metadata": {**metadata, **fixed, "shards": records},
        "weight_map": {t: name for name, header in shards.items() for t in header.tensors},
    })  # fmt: skip


def current_shard(path: Path, checksum: object) -> Path:
    """Writing the index commits a replacement, so a shard may still be under its staged name."""
    with contextlib.suppress(EffortError, FileNotFoundError):
        if checksum and tensorfile.read_header(staged(path)).metadata.get("checksum") == checksum:
            return staged(path)
    return path


@dataclass(frozen=True)
class Store:
    """One format's files in a bucket folder, checked against the config from their headers."""

    folder: Folder
    index_path: Path
    metadata: dict[str, Any]
    shards: dict[str, Header]
    tensors: dict[str, Stored]

    @property
    def config(self) -> configs.Config:
        return self.metadata["config"]

    @property
    def kind(self) -> str:
        """FP16, Q8 or MIXED, as the matrices' own types tell."""
        names = {self.format(slot).name for slot in layout.matrices(self.config)}
        return names.pop() if len(names) == 1 else "MIXED"

    def parts(self, slot: Slot, ranks: int | None = None) -> dict[str, Stored]:
        """A matrix's tensors by their short names, cut to the first `ranks`."""
        named = ((part, self.tensors.get(f"{slot.name}.{part}")) for part in MATRIX_PARTS)
        return {
            part: tensor.rows(0, ranks * slot.shape[1]) if ranks and part in _ROW_PARTS else tensor
            for part, tensor in named
            if tensor is not None
        }

    def format(self, slot: Slot) -> Format:
        return format_of({part: tensor.spec for part, tensor in self.parts(slot).items()})

    def matrix(self, slot: Slot, ranks: int | None = None) -> Matrix:
        parts = self.parts(slot, ranks)
        return Matrix({part: tensor.read() for part, tensor in parts.items()}, slot.shape[1])


def find_index(model: PathLike, revision: str | None = None) -> tuple[Folder, str]:
    """The folder and index that a path to either, or a repository, stands for."""
    path = Path(model).expanduser()
    if path.is_file():
        if path.suffix != ".json":
            raise EffortError(f"{path} is not a bucket index: give its folder or its index file")
        return Folder(path.parent), path.name
    folder = sources.locate(model, revision)
    if kinds := kinds_in(folder):
        return folder, index_name(kinds[0])
    if any(name.startswith("buckets-") for name in folder.names):
        raise EffortError(f"{folder.label} is incomplete: run the conversion again to finish it")
    raise EffortError(f"{folder.label} holds no bucket files: `effort convert` makes them")


def open_store(model: PathLike, revision: str | None = None) -> Store:
    return open_index(*find_index(model, revision))


def open_index(folder: Folder, name: str) -> Store:
    index_path = folder.fetch(name)
    index = read_index(index_path)
    present = folder.names | {name.removesuffix(".new") for name in folder.names}
    names = sources.shard_names(index_path, index, present)
    files.check_room((folder.path, sum(map(folder.download_size, names))))
    shards = {}
    for shard in names:
        checksum = index["metadata"]["shards"].get(shard, {}).get("checksum")
        shards[shard] = tensorfile.read_header(current_shard(folder.fetch(shard), checksum))
        if checksum and shards[shard].metadata.get("checksum") != checksum:
            raise EffortError(f"{folder.path / shard} is damaged, or is from another conversion")
    tensors = {}
    for tensor, shard in index["weight_map"].items():
        if tensor not in shards[shard].tensors:
            raise EffortError(f"{folder.path / shard} lacks {tensor}, which the index puts there")
        tensors[tensor] = shards[shard].tensors[tensor]
    store = Store(folder, index_path, index["metadata"], shards, tensors)
    _check_structure(store, layout.slots(store.config))
    return store


def _check_structure(store: Store, slots: Sequence[Slot]) -> None:
    """Kernels trust these shapes."""
    expected: dict[str, Spec] = {}
    for slot in slots:
        if not slot.bucketed:
            expected[slot.name] = Spec(F16, slot.shape)
            continue
        fmt = _claimed_format(store, slot)
        fmt.check_shape(slot.shape[0], slot.shape[1], slot.name)
        expected |= {f"{slot.name}.{part}": s for part, s in fmt.specs(*slot.shape).items()}
        if f"{slot.name}.core" in store.tensors:
            expected[f"{slot.name}.core"] = Spec(F16, slot.shape)
    for name in sorted(expected.keys() | store.tensors.keys()):
        if name not in store.tensors:
            raise EffortError(f"{store.index_path} is incomplete: it has no {name}")
        if name not in expected:
            raise EffortError(f"{store.index_path} has {name}, which its model has no place for")
        have, want = store.tensors[name].spec, expected[name]
        if have != want:
            raise EffortError(
                f"{name} is {_describe(have)}, but the config needs {_describe(want)}"
            )


def _claimed_format(store: Store, slot: Slot) -> Format:
    with contextlib.suppress(KeyError, IndexError, EffortError):
        return store.format(slot)
    raise EffortError(
        f"{store.index_path} is incomplete or damaged: {slot.name} needs its buckets, "
        f"and in Q8 up to {MAX_OUTLIERS} outliers a row"
    )


def _describe(spec: Spec) -> str:
    return f"{tensorfile.DTYPE_NAMES[spec.dtype]} {list(spec.shape)}"
