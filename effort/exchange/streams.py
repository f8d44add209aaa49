"""Tensors that are described now and read in pieces later, and writing them as shards."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from effort.checkpoint.pickles import Pickled
from effort.exchange.destination import Destination
from effort.io import files, tensorfile
from effort.io.arrays import BF16, F16, F32, Shape, Spec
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


def plain_index(headers: Mapping[str, Header]) -> tuple[str, bytes]:
    index = tensorfile.index_of({name: header.specs for name, header in headers.items()})
    return tensorfile.INDEX, files.json_bytes(index)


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
