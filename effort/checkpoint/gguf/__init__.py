"""A model in llama.cpp's GGUF format, whole or split, with all that it needs taken from inside."""

from __future__ import annotations

import functools
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from effort.checkpoint.gguf import architectures, header, rope, small_files, tensors
from effort.checkpoint.gguf.header import Contents
from effort.checkpoint.gguf.keys import Keys
from effort.checkpoint.weights import Listed
from effort.errors import EffortError
from effort.families.values import Config
from effort.io.arrays import to_float32
from effort.io.folders import Folder
from effort.io.tensorfile import Stored


class Unpacked(Folder):
    """The GGUF files, and beside them the small files that were inside."""

    def __init__(self, source: Folder, shards: list[str], contents: Mapping[str, bytes]) -> None:
        super().__init__(source.path)
        self.source, self._contents = source, contents
        self.label = source.label
        self.repository, self.revision = source.repository, source.revision
        self.names, self.gguf_parts = {*shards, *contents}, shards

    @functools.cached_property
    def _scratch(self) -> Path:
        scratch = Path(tempfile.mkdtemp(prefix="effort-"))
        weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
        for name, data in self._contents.items():
            (scratch / name).write_bytes(data)
        return scratch

    def fetch(self, name: str) -> Path:
        return self._scratch / name if name in self._contents else self.source.fetch(name)

    def download_size(self, name: str) -> int:
        return 0 if name in self._contents else self.source.download_size(name)


def open_files(folder: Folder, shards: list[str]) -> tuple[Unpacked, Config, Listed]:
    """The folder with the small files, the config, and the weights by Hugging Face's names."""
    folder = folder.source if isinstance(folder, Unpacked) else folder
    where = str(folder.path / shards[0])
    whole = _joined(folder, shards)
    general = Keys(whole.keys, "general.", where)
    if general.get("type", str, "model") != "model":
        raise general.refusal("type", "only a language model converts, with any adapter merged")
    for key in (key for key in whole.keys if "hadamard" in key.split(".")[:2]):
        raise EffortError(f"{where} has {key:.100}: rotated weights are not supported")
    name = general.get("architecture", str)
    architecture = architectures.named(name, where)
    listed = dict(whole.tensors)
    if "token_embd.weight" not in listed:
        raise EffortError(f"{where} has no token_embd.weight")
    factors = {n: _small_tensor(folder, n, listed.pop(n)) for n in rope.TENSORS if n in listed}
    rows = listed["token_embd.weight"].shape[0]
    keys = Keys(whole.keys, f"{name}.", where)
    raw = architectures.config(architecture, keys, rows, listed, factors)
    weights = tensors.weights(listed, architecture, raw, keys.get("block_count", int))
    contents, token_ids = small_files.read(whole.keys, where)
    return Unpacked(folder, shards, contents), raw | token_ids, weights


def _joined(folder: Folder, shards: list[str]) -> Contents:
    """The first part of a split file has the keys, and each has some of the tensors."""
    parts = [header.read(folder, shard) for shard in shards]
    joined = {name: info for part in parts for name, info in part.tensors.items()}
    splits = [
        Keys(p.keys, "split.", str(folder.path / s)) for s, p in zip(shards, parts, strict=True)
    ]
    for number, split in enumerate(splits):
        place = split.get("no", int, 0), split.get("count", int, 1) or 1
        if place != (number, len(shards)):
            raise EffortError(
                f"{split.where} is part {place[0] + 1} of {place[1]}, but is named as part "
                f"{number + 1} of {len(shards)}: keep the names that the parts were given"
            )
    count = sum(len(each.tensors) for each in parts)
    for split in splits:
        if not len(joined) == count == split.get("tensors.count", int, count):
            raise EffortError(f"{split.where} and the other parts are not of the same file")
    return Contents(parts[0].keys, joined)


def _small_tensor(folder: Folder, name: str, info: header.TensorInfo) -> np.ndarray:
    """The config needs it before the file is downloaded."""
    tensor = tensors.tensor_of(name, info)
    if not isinstance(tensor, Stored) or tensor.spec.nbytes > 1 << 16:
        raise EffortError(f"{folder.label}: {name} is not a short list of floats")
    data = folder.read_range(tensor.path.name, tensor.offset, tensor.offset + tensor.spec.nbytes)
    return to_float32(np.frombuffer(data, tensor.spec.dtype))
