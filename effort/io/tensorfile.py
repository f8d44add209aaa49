"""safetensors files, read in pieces into the caller's memory and written as a stream."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors
import xxhash

from effort.errors import EffortError
from effort.io import files
from effort.io.arrays import BF16, U8, Allocate, Shape, Spec
from effort.io.sums import Hash, Summer, Sums

MAX_HEADER_BYTES = 64 << 20
CHUNK = 256 << 10  # small enough to be hashed while it is still in the cache

Digest = xxhash.xxh3_128
BLANK_DIGEST = "0" * 32
INDEX = "model.safetensors.index.json"

_NUMPY_TYPES = {
    "BOOL": "?", "U8": "u1", "I8": "i1", "U16": "<u2", "I16": "<i2", "U32": "<u4", "I32": "<i4",
    "U64": "<u8", "I64": "<i8", "F16": "<f2", "F32": "<f4", "F64": "<f8", "C64": "<c8",
}  # fmt: skip
_FP8_TYPES = ("F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ")
DTYPES: dict[str, np.dtype] = {
    **{name: np.dtype(code) for name, code in _NUMPY_TYPES.items()},
    **{name: np.dtype([(name, "V1")]) for name in _FP8_TYPES},  # copied, never computed with
    "BF16": BF16,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


@dataclass(frozen=True)
class Stored:
    """A C-ordered tensor at a known place in a file."""

    path: Path
    offset: int
    spec: Spec

    def rows(self, start: int, stop: int) -> Self:
        dtype, (count, *rest) = self.spec
        skipped = Spec(dtype, (start, *rest)).nbytes
        kept = Spec(dtype, (min(stop, count) - start, *rest))
        return replace(self, offset=self.offset + skipped, spec=kept)

    def reshaped(self, shape: Shape) -> Self:
        return replace(self, spec=Spec(self.spec.dtype, shape))

    def read(self, allocate: Allocate = np.empty, digest: Hash | None = None) -> np.ndarray:
        array = allocate(self.spec.shape, self.spec.dtype)
        target = as_bytes(array).data
        chunks = (target[start : start + CHUNK] for start in range(0, len(target), CHUNK))
        self._fill(chunks, () if digest is None else (digest,))
        return array

    def write(self, array: np.ndarray) -> None:
        """Overwrite the tensor, in a file that `reserve` has made."""
        if (array.dtype, array.shape) != self.spec:
            raise ValueError(f"{array.dtype}{list(array.shape)} does not fit {self.spec}")
        with files.naming_errors(self.path), self.path.open("r+b") as file:
            file.seek(self.offset)
            file.write(as_bytes(array).data)

    def scan(self, *digests: Hash) -> None:
        """Hash the bytes without keeping them."""
        buffer = memoryview(bytearray(CHUNK))
        self._fill((buffer[:left] for left in range(self.spec.nbytes, 0, -CHUNK)), digests)

    def _fill(self, chunks: Iterable[memoryview], digests: Sequence[Hash]) -> None:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for chunk in chunks:
                if file.readinto(chunk) != len(chunk):
                    raise EffortError(f"{self.path} was cut short while it was being read")
                for digest in digests:
                    digest.update(chunk)


@dataclass(frozen=True)
class Header:
    path: Path
    tensors: dict[str, Stored]
    metadata: dict[str, str]
    raw: bytes
    sums: Sums = field(default_factory=dict)  # known only once the data has been hashed

    @property
    def specs(self) -> dict[str, Spec]:
        return {name: tensor.spec for name, tensor in self.tensors.items()}

    def fails_checksum(self, *others: Hash) -> bool:
        """Whether the file has a checksum, and its bytes now give another. It reads them all."""
        if "checksum" not in self.metadata:
            return False
        digest, size = Digest(), sum(tensor.spec.nbytes for tensor in self.tensors.values())
        Stored(self.path, len(self.raw), Spec(U8, (size,))).scan(digest, *others)
        stored = self.metadata["checksum"]
        digest.update(self.raw.replace(stored.encode(), BLANK_DIGEST.encode(), 1))
        return digest.hexdigest() != stored

    def summed(self, ranks: Mapping[str, int]) -> Header | None:
        """With its tensors' sums, or None if the file fails its checksum."""
        summer = Summer(self.specs, ranks)
        return None if self.fails_checksum(summer) else replace(self, sums=summer.sums)


def spec_of(path: Path, name: str, dtype: str, shape: list[int]) -> Spec:
    if dtype not in DTYPES:
        raise EffortError(f"{name} in {path} has the unsupported type {dtype}")
    return Spec(DTYPES[dtype], tuple(shape))


def read_header(path: Path) -> Header:
    """The tensors of a file whose header is sound and whose length agrees with it."""
    files.refuse_lfs_pointer(path)
    with path.open("rb") as file:
        prefix = file.read(8)
        length = int.from_bytes(prefix, "little")
        if length > MAX_HEADER_BYTES:
            limit = files.size_text(MAX_HEADER_BYTES)
            raise EffortError(f"{path} is damaged, or its header is past the limit of {limit}")
        raw = prefix + file.read(length)
    try:
        with safetensors.safe_open(path, "numpy"):
            entries = json.loads(raw[8:])
    except (safetensors.SafetensorError, ValueError) as error:
        raise EffortError(f"{path} is cut short or damaged: {error}") from None
    metadata = entries.pop("__metadata__", None) or {}
    tensors = {
        name: Stored(
            path, len(raw) + e["data_offsets"][0], spec_of(path, name, e["dtype"], e["shape"])
        )
        for name, e in entries.items()
    }
    return Header(path, tensors, metadata, raw)


def index_of(shards: Mapping[str, Mapping[str, Spec]]) -> dict[str, Any]:
    """Hugging Face's index of these files' tensors."""
    total = sum(spec.nbytes for specs in shards.values() for spec in specs.values())
    weight_map = {tensor: name for name, specs in shards.items() for tensor in specs}
    return {"metadata": {"total_size": total}, "weight_map": weight_map}


def header_bytes(specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> bytes:
    """With room for a checksum."""
    return plain_header(specs, {"checksum": BLANK_DIGEST, **metadata})


def plain_header(specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> bytes:
    entries: dict[str, object] = {"__metadata__": dict(metadata)}
    offset = 0
    for name, spec in specs.items():
        dtype, span = DTYPE_NAMES[spec.dtype], [offset, offset + spec.nbytes]
        entries[name] = {"dtype": dtype, "shape": spec.shape, "data_offsets": span}
        offset += spec.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)  # a reader that maps the file gets aligned data
    return len(text).to_bytes(8, "little") + text


def file_size(specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> int:
    return len(header_bytes(specs, metadata)) + sum(spec.nbytes for spec in specs.values())


def reserve(
    path: Path, specs: Mapping[str, Spec], metadata: Mapping[str, str]
) -> dict[str, Stored]:
    """Make a sparse file of zeros, whose tensors are then written in any order.

    A file that has this very header already keeps its data.
    """
    header, places = plain_header(specs, metadata), {}
    end = len(header)
    for name, spec in specs.items():
        places[name], end = Stored(path, end, spec), end + spec.nbytes
    with files.naming_errors(path), path.open("a+b") as file:
        file.seek(0)
        if file.read(len(header)) != header:
            file.truncate(0)
            file.write(header)
        file.truncate(end)
    return places


class Writer(files.AtomicFile):
    """Takes the tensors of `specs` in order, whole or in pieces.

    The header gets a checksum: XXH3-128 of the data and then of the header, its own digits zero.
    Given `ranks`, as for `Summer`, each tensor gets its sums too.
    """

    def __init__(
        self,
        path: Path,
        specs: Mapping[str, Spec],
        metadata: Mapping[str, str],
        ranks: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__(path)
        self.metadata = dict(metadata)  # a value may change before the commit, but not its length
        self.checksum = ""
        self._specs = specs
        self._due = [(name, spec.nbytes) for name, spec in specs.items() if spec.nbytes][::-1]
        self._digest = Digest()
        self._summer = None if ranks is None else Summer(specs, ranks)
        self.write(header_bytes(specs, metadata))

    def append(self, name: str, array: np.ndarray) -> None:
        data = as_bytes(array).data
        if not len(data):
            return
        expected, left = self._due.pop()
        if name != expected or len(data) > left or array.dtype != self._specs[name].dtype:
            raise ValueError(f"{name} does not fit the {left} bytes that {expected} lacks")
        if left > len(data):
            self._due.append((name, left - len(data)))
        for start in range(0, len(data), 8 * CHUNK):
            chunk = data[start : start + 8 * CHUNK]
            self._digest.update(chunk)
            if self._summer:
                self._summer.update(chunk)
            self.write(chunk)

    def commit(self) -> None:
        try:
            if self._due:
                raise ValueError(f"{self._due[-1][0]} was not written")
            self._digest.update(header_bytes(self._specs, self.metadata))
            self.checksum = self._digest.hexdigest()
            with files.naming_errors(self.path):
                self.file.seek(0)
            self.write(header_bytes(self._specs, {**self.metadata, "checksum": self.checksum}))
            super().commit()
        finally:
            self.discard()

    def header(self) -> Header:
        """Of the committed file."""
        return replace(read_header(self.path), sums=self._summer.sums if self._summer else {})
