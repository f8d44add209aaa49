"""Tensors that are described now and read in pieces later, and writing them as shards."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from effort.checkpoint.pickles import Pickled
from effort.errors import EffortError, NonFiniteError
from effort.exchange.destination import Destination
from effort.io import files, tensorfile
from effort.io.arrays import BF16, F16, F32, INFINITY, U16, Shape, Spec, to_float32
from effort.io.progress import Progress
from effort.io.tensorfile import Header, Stored

PIECE_ELEMENTS = 1 << 22
FLOATS = {"bf16": BF16, "f16": F16, "f32": F32}
PLAIN_WEIGHTS = "model*.safetensors*"


class Stream(NamedTuple):
    spec: Spec
    pieces: Callable[[], Iterable[np.ndarray]]


class Shard(NamedTuple):
    tensors: dict[str, Stream]
    metadata: dict[str, str]
    ranks: Mapping[str, int] | None = None  # given, the tensors get checksums of their own

    @property
    def specs(self) -> dict[str, Spec]:
        return {name: stream.spec for name, stream in self.tensors.items()}

    @property
    def size(self) -> int:
        return tensorfile.file_size(self.specs, self.metadata)


def spans(shape: Shape) -> Iterator[tuple[int, int]]:
    """The rows at which each piece starts and stops."""
    rows = max(PIECE_ELEMENTS // math.prod(shape[1:]), 1)
    return ((start, start + rows) for start in range(0, shape[0], rows))


def flat_pieces(tensor: Stored | Pickled) -> Iterator[np.ndarray]:
    flat = tensor.reshaped((math.prod(tensor.spec.shape),))
    return (flat.rows(*span).read() for span in spans(flat.spec.shape))


def cast(piece: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """A piece as one of `FLOATS`, rounded to the nearest, every value finite."""
    if dtype == BF16:
        bits = cast(piece, F32, name).view(np.uint32)
        rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(U16).view(BF16)
        cast(rounded, F32, name)  # the largest values round to infinity
        return rounded
    with np.errstate(over="ignore", invalid="ignore"):
        result = piece if piece.dtype == dtype else to_float32(piece).astype(dtype, copy=False)
    if dtype == F16 and (result.view(np.uint16) & 0x7FFF).max() >= INFINITY:  # isfinite is slower
        raise NonFiniteError(name)
    if dtype != F16 and not np.isfinite(result).all():
        raise EffortError(f"{name} holds a NaN or an infinity")
    return result


def plain_index(headers: Mapping[str, Header]) -> tuple[str, bytes]:
    total = sum(t.spec.nbytes for header in headers.values() for t in header.tensors.values())
    index = {"metadata": {"total_size": total}, "weight_map": tensorfile.weight_map(headers)}
    return "model.safetensors.index.json", files.json_bytes(index)


def write_folder(
    out: Destination,
    shards: Mapping[str, Shard],
    small: Mapping[str, bytes],
    progress: Progress,
    weights: str = PLAIN_WEIGHTS,
    index: Callable[[Mapping[str, Header]], tuple[str, bytes]] = plain_index,
) -> int:
    """The shards, their index and the `small` files. Returns their size in bytes."""
    total = sum(shard.size for shard in shards.values())
    with out.folder(weights, total + sum(map(len, small.values()))) as folder:
        progress.say(f"output: {len(shards)} shards, {files.size_text(total)}, in {out.path}")
        headers = {}
        with progress.working(total):
            for name, shard in shards.items():
                headers[name] = _write_shard(folder / name, shard, progress)
                progress.layer(name, shard.size, shard.size, {})
        for name, data in (*small.items(), index(headers)):
            files.write_atomically(folder / name, data)
            total += len(data)
    progress.say(f"ready: {out.path}")
    return total


def _write_shard(path: Path, shard: Shard, progress: Progress) -> Header:
    writer = tensorfile.Writer(path, shard.specs, shard.metadata, shard.ranks)
    with writer:
        for name, stream in shard.tensors.items():
            for piece in stream.pieces():
                writer.append(name, piece)
                progress.advance(piece.nbytes)
    return writer.header()


def write_file(
    out: Destination, header: bytes, parts: Mapping[str, list[Stream]], progress: Progress
) -> int:
    """One file: the header, then each part, which gets a line of progress. Returns its size."""
    sizes = {label: sum(s.spec.nbytes for s in streams) for label, streams in parts.items()}
    total = sum(sizes.values())
    with out.file(len(header) + total) as file, progress.working(total):
        progress.say(f"output: {files.size_text(len(header) + total)}, in {out.path}")
        file.write(header)
        for label, streams in parts.items():
            for piece in (piece for stream in streams for piece in stream.pieces()):
                file.write(tensorfile.as_bytes(piece).data)
                progress.advance(piece.nbytes)
            progress.layer(label, sizes[label], sizes[label], {})
    progress.say(f"ready: {out.path}")
    return len(header) + total


def literal(data: bytes) -> Stream:
    array = np.frombuffer(data, np.uint8)
    return Stream(Spec(array.dtype, array.shape), lambda: [array])
