"""A GGUF file's header: its keys, and where each tensor lies.

The gguf package's reader needs the whole file, believes every count in it, and takes seconds over a
large vocabulary. This one needs only the first bytes, which the Hub can send.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from effort.errors import EffortError
from effort.io import files
from effort.io.arrays import U8, Shape, Spec
from effort.io.folders import GGUF_MAGIC, Folder
from effort.io.tensorfile import MAX_HEADER_BYTES, Stored

_MOST_ENTRIES = 1 << 16  # keys, or tensors
_MOST_TEXTS = 1 << 22  # in all the arrays together
_FIRST_READ = 256 << 10
_NUMBERS = {
    GGUFValueType[name]: np.dtype(code)
    for name, code in {
        "UINT8": "u1", "INT8": "i1", "UINT16": "<u2", "INT16": "<i2", "UINT32": "<u4",
        "INT32": "<i4", "UINT64": "<u8", "INT64": "<i8", "FLOAT32": "<f4", "FLOAT64": "<f8",
        "BOOL": "?",
    }.items()
}  # fmt: skip


class TensorInfo(NamedTuple):
    kind: GGMLQuantizationType
    shape: Shape  # in NumPy's order
    blocks: Stored  # a block's bytes in each row


@dataclass(frozen=True)
class Contents:
    """An array of numbers is NumPy's, and one of texts is a list."""

    keys: dict[str, Any]
    tensors: dict[str, TensorInfo]


class _Cursor:
    """Asks for more of the file as it goes, up to the limit."""

    def __init__(self, read: Callable[[int, int], bytes], size: int, label: str) -> None:
        self._read, self._size, self.label = read, size, label
        self._data, self.place, self._texts = b"", 0, 0

    def damaged(self, what: str) -> EffortError:
        return EffortError(f"{self.label} is damaged: {what}")

    def take(self, count: int) -> bytes:
        start, self.place = self.place, self.place + count
        if self.place > len(self._data):
            self._extend()
        return self._data[start : self.place]

    def _extend(self) -> None:
        if self.place > MAX_HEADER_BYTES:
            limit = files.size_text(MAX_HEADER_BYTES)
            raise EffortError(
                f"{self.label} is damaged, or its header is past the limit of {limit}"
            )
        if self.place <= self._size:
            wanted = max(self.place, 4 * len(self._data), _FIRST_READ)
            self._data += self._read(len(self._data), min(wanted, self._size, MAX_HEADER_BYTES))
        if self.place > len(self._data):
            raise EffortError(f"{self.label} is cut short or damaged: it ends inside its header")

    def whole(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def text(self) -> str:
        try:
            return self.take(self.whole(8)).decode()
        except UnicodeDecodeError:
            raise self.damaged("a text in its header is not UTF-8") from None

    def value(self) -> Any:
        kind = self.whole(4)
        if kind == GGUFValueType.STRING:
            return self.text()
        if kind != GGUFValueType.ARRAY:
            number = self._numbers(kind, 1)[0]
            # An fp32 goes by its shortest decimal, so that 1e-5 is again 1e-5.
            return float(str(number)) if number.dtype.kind == "f" else number.item()
        kind, count = self.whole(4), self.whole(8)
        if kind != GGUFValueType.STRING:
            return self._numbers(kind, count)
        self._texts += count
        if self._texts > _MOST_TEXTS:
            raise self.damaged(f"its header lists {self._texts} texts, past {_MOST_TEXTS}")
        return [self.text() for _ in range(count)]

    def _numbers(self, kind: Any, count: int) -> np.ndarray:
        if kind not in _NUMBERS:
            raise self.damaged(f"a key has the unsupported type {kind}")
        return np.frombuffer(self.take(count * _NUMBERS[kind].itemsize), _NUMBERS[kind])


def read(folder: Folder, name: str) -> Contents:
    """Of a file whose header is sound, and which is long enough for its tensors."""
    path = folder.path / name
    if not (size := folder.download_size(name)):
        files.refuse_lfs_pointer(path)
        size = path.stat().st_size
    cursor = _Cursor(lambda start, stop: folder.read_range(name, start, stop), size, str(path))
    if cursor.take(4) != GGUF_MAGIC:
        raise EffortError(f"{path} is not a GGUF file")
    version, tensor_count, key_count = struct.unpack("<IQQ", cursor.take(20))
    if version not in (2, 3):
        kind = "big-endian" if version and not version & 0xFFFF else f"version {version}"
        raise EffortError(f"{path} is {kind} GGUF, and only little-endian 2 and 3 are supported")
    if max(tensor_count, key_count) > _MOST_ENTRIES:
        raise cursor.damaged(f"it lists {tensor_count} tensors and {key_count} keys")
    keys = dict((cursor.text(), cursor.value()) for _ in range(key_count))  # noqa: C402
    listed = dict(_tensor(cursor) for _ in range(tensor_count))
    if (len(keys), len(listed)) != (key_count, tensor_count):
        raise cursor.damaged("a key or a tensor is listed twice")

    alignment = keys.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise cursor.damaged(f"its alignment is {alignment!r:.60}")
    start, end, tensors = cursor.place + -cursor.place % alignment, 0, {}
    for tensor, (offset, kind, shape) in listed.items():
        values, length = GGML_QUANT_SIZES[kind]
        if offset != end + -end % alignment:  # as llama.cpp, which packs them in order
            raise cursor.damaged(f"{tensor:.100} does not start where the tensor before it ends")
        blocks = Stored(path, start + offset, Spec(U8, (math.prod(shape) // values, length)))
        tensors[tensor], end = TensorInfo(kind, shape, blocks), offset + blocks.spec.nbytes
    if tensors and start + end > size:
        raise EffortError(f"{path} is cut short: it has {size} bytes of {start + end}")
    return Contents(keys, tensors)


def _tensor(cursor: _Cursor) -> tuple[str, tuple[int, GGMLQuantizationType, Shape]]:
    name, axes = cursor.text(), cursor.whole(4)
    if not 1 <= axes <= 4:
        raise cursor.damaged(f"{name:.100} has {axes} axes")
    shape = tuple(cursor.whole(8) for _ in range(axes))[::-1]
    number, offset = cursor.whole(4), cursor.whole(8)
    if number not in GGML_QUANT_SIZES:
        raise EffortError(f"{name:.100} in {cursor.label} has the unsupported GGML type {number}")
    kind = GGMLQuantizationType(number)
    if not all(shape) or shape[-1] % GGML_QUANT_SIZES[kind][0]:
        raise cursor.damaged(f"{name:.100} is {kind.name} and has shape {list(shape)}")
    return name, (offset, kind, shape)
