"""Opening a bucket folder, and reading its matrices."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from effort.errors import EffortError
from effort.families import config as configs
from effort.families import filenames, layout
from effort.families.layout import Slot
from effort.formats import Format, Matrix
from effort.formats.base import check_count
from effort.formats.registry import most_ranks
from effort.io import files, sources, tensorfile
from effort.io.arrays import F16, Spec
from effort.io.folders import WEIGHT_ENDINGS, Folder, PathLike
from effort.io.tensorfile import Header, Stored
from effort.store import cache, seal
from effort.store.checks import Checked, Guard
from effort.store.index import current_shard, declared_format, guessed_format, read_index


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

    @functools.cached_property
    def slots(self) -> list[Slot]:
        """What is stored, in order. Unlike `layout.slots`, it may hold the head as a matrix."""
        found = layout.slots(self.config)
        has_head = layout.HEAD_MATRIX in self.metadata.get("matrices", ())
        return layout.with_head_matrix(found) if has_head else found

    @functools.cached_property
    def formats(self) -> dict[Slot, Format]:
        """The format of every matrix, the head's included."""
        if "matrices" in self.metadata:
            format_of = functools.partial(declared_format, self.metadata)
        else:
            specs = {name: tensor.spec for name, tensor in self.tensors.items()}
            format_of = functools.partial(guessed_format, specs)
        found = {}
        for slot in self.slots:
            try:
                if slot.bucketed:
                    found[slot] = format_of(slot)
            except EffortError as error:
                raise EffortError(
                    f"{self.index_path} is incomplete or damaged at {slot.name}: {error}"
                ) from None
        return found

    @property
    def head(self) -> Slot | None:
        """The output head, if it is stored as a matrix."""
        return next((slot for slot in self.slots if slot.name == layout.HEAD_MATRIX), None)

    @property
    def kind(self) -> str:
        """The name of the matrices' format, or MIXED."""
        names = {fmt.name for fmt in self.formats.values()}
        return names.pop() if len(names) == 1 else filenames.MIXED

    def format(self, slot: Slot) -> Format:
        return self.formats[slot]

    def ranks_to_load(self, slot: Slot, ranks: int | None) -> int:
        fmt = self.formats[slot]
        ranks = fmt.all_ranks if ranks is None else check_count(ranks, 1, most_ranks(), "ranks")
        is_head = slot.name == layout.HEAD_MATRIX
        return min(fmt.head_ranks(ranks) if is_head else ranks, fmt.stored_ranks)

    def parts(self, slot: Slot, ranks: int | None = None) -> dict[str, Stored]:
        """A matrix's tensors by their short names, cut to the first `ranks`."""
        fmt = self.formats[slot]
        rows = fmt.prefix_length(self.ranks_to_load(slot, ranks), slot.shape[1])
        whole = {part: self.tensors[f"{slot.name}.{part}"] for part in fmt.specs(*slot.shape)}
        return whole | {part: whole[part].rows(0, rows) for part in fmt.row_parts}

    def nbytes(self, slots: Iterable[Slot], ranks: int | None = None) -> int:
        return sum(t.spec.nbytes for slot in slots for t in self.parts(slot, ranks).values())

    def matrix(self, slot: Slot, ranks: int | None = None) -> Matrix:
        """Read a matrix. With all its ranks, any dense copy is checked too: no byte is missed."""
        if not ranks and isinstance(copy := self.tensors.get(f"{slot.name}.core"), Checked):
            copy.check()
        tensors = {part: tensor.read() for part, tensor in self.parts(slot, ranks).items()}
        self.formats[slot].check_tensors(tensors, f"{slot.name} in {self.folder.label}")
        return Matrix(self.formats[slot], slot.shape[0], slot.shape[1], tensors)


def kinds_in(folder: Folder) -> list[str]:
    return filenames.kinds_among(folder.names)


def shards_in(folder: Folder, kind: str) -> set[str]:
    """The names of a format's shards. A user's "... copy.safetensors" is not one."""
    pattern = re.escape(filenames.shard_prefix(kind)) + r"\d{5}-of-\d{5}\.safetensors(\.new)?"
    return {name for name in folder.names if re.fullmatch(pattern, name)}


def locate(model: PathLike, revision: str | None = None) -> tuple[Folder, str | None]:
    """The folder of a path, a repository or a cached model's name, and any bucket index in it.

    This is for commands that can read a source too, so a source stands for itself.
    """
    path = files.expand(model)
    if path.is_file():
        if sources.is_gguf(path):
            raise EffortError(f"{path} is a GGUF file: `effort run` or `effort convert` takes it")
        if path.suffix != ".json":
            raise EffortError(f"{path} is not a bucket index: give its folder or its index file")
        return sources.locate(path.parent, revision), path.name
    is_name = not path.exists() and not sources.is_repository(model)
    found = cache.find(model, revision) if is_name else None
    folder = Folder(found) if found else sources.locate(model, revision)
    if kinds := kinds_in(folder):
        return folder, filenames.index_name(kinds[0])
    weights = [name for name in folder.names if name.endswith(WEIGHT_ENDINGS)]
    if weights and all(map(filenames.is_bucket_file, weights)):
        raise _unfinished(folder)
    return folder, None


def _unfinished(folder: Folder) -> EffortError:
    return EffortError(f"{folder.label} is incomplete: run the conversion again to finish it")


def find_index(model: PathLike, revision: str | None = None) -> tuple[Folder, str]:
    """As `locate`, where only bucket files will do. So a source stands for its cached model."""
    found = cache.find(model, revision)
    folder, index = locate(found) if found else locate(model, revision)
    if index:
        return folder, index
    if any(map(filenames.is_bucket_file, folder.names)):
        raise _unfinished(folder)
    raise EffortError(f"{folder.label} holds no bucket files: `effort convert` makes them")


def open_store(
    model: PathLike, revision: str | None = None, verify: bool = True, small_files: bool = True
) -> Store:
    """Open the bucket files that a path or a name stands for.

    With `verify`, the index and the `small_files` are checked now, and each tensor when it is read.
    """
    return open_index(*find_index(model, revision), verify, small_files)


def open_index(folder: Folder, name: str, verify: bool = True, small_files: bool = True) -> Store:
    index_path = folder.fetch(name)
    index = read_index(index_path, verify)
    if verify and small_files:
        seal.check_files(folder, index["metadata"].get("files", {}))
    present = folder.names | {name.removesuffix(".new") for name in folder.names}
    names = sources.shard_names(index_path, index, present)
    folder.fetch_all(names)
    shards, guards = {}, {}
    for shard in names:
        record = index["metadata"]["shards"].get(shard, {})
        checksum = record.get("checksum")
        shards[shard] = tensorfile.read_header(current_shard(folder.fetch(shard), checksum))
        if verify and checksum and shards[shard].metadata.get("checksum") != checksum:
            raise EffortError(f"{folder.path / shard} is damaged, or is from another conversion")
        guards[shard] = Guard(shards[shard], record if verify else {})
    tensors = {}
    for tensor, shard in index["weight_map"].items():
        if tensor not in shards[shard].tensors:
            raise EffortError(f"{folder.path / shard} lacks {tensor}, which the index puts there")
        tensors[tensor] = guards[shard].tensor(tensor) if verify else shards[shard].tensors[tensor]
    store = Store(folder, index_path, index["metadata"], shards, tensors)
    _check_structure(store)
    return store


def _check_structure(store: Store) -> None:
    """Check every tensor's shape against the config, since kernels trust them."""
    expected = {s.name: Spec(s.dtype, s.shape) for s in store.slots if not s.bucketed}
    for slot, fmt in store.formats.items():
        fmt.check_shape(slot.shape[0], slot.shape[1], slot.name)
        expected |= {f"{slot.name}.{part}": s for part, s in fmt.specs(*slot.shape).items()}
        if slot.in_attention and f"{slot.name}.core" in store.tensors:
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


def _describe(spec: Spec) -> str:
    return f"{tensorfile.DTYPE_NAMES[spec.dtype]} {list(spec.shape)}"
