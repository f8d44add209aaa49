"""Read, encode and write, overlapped, with one matrix in each stage.

While a matrix is encoded the next is read and the last is written, and a fourth thread waits
for finished shards to reach the disk.
"""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from effort.backends import Encoder
from effort.checkpoint import Checkpoint
from effort.errors import NonFiniteError
from effort.families import layout
from effort.families.layout import Slot
from effort.io.arrays import F16, Allocate, Tensors, to_float32
from effort.io.tensorfile import Digest, Writer
from effort.pipeline.arena import Arena
from effort.pipeline.plan import PIECE_BYTES, Output, StoredPart, pieces
from effort.pipeline.spool import Spool, SpooledBands

STAGES = ("read", "compute", "write", "flush")
UNFLUSHED_LAYERS = 2  # how far the work may run ahead of the disk


@dataclass
class Layer:
    """A layer to convert, the shards that it becomes, and the seconds that each stage took."""

    number: int
    shards: list[tuple[Output, Path]]
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(STAGES, 0.0))
    fingerprint: Digest = field(default_factory=Digest)
    writers: list[Writer] = field(default_factory=list)
    heads: dict[Path, SpooledBands] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(target.shard_size(self.number) for target, _ in self.shards)

    @contextlib.contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[stage] += time.perf_counter() - start


def convert_layers(
    checkpoint: Checkpoint,
    layers: list[Layer],
    encoder: Encoder,
    advanced: Callable[[int], None],
    finished: Callable[[Layer], None],
) -> None:
    """`advanced` hears of the source bytes written out, `finished` of each layer in its place."""
    steps = [(layer, piece) for layer in layers for piece in pieces(checkpoint, layer.number)]
    if not steps:
        return
    sources = [Arena(max(piece.nbytes for _, piece in steps)) for _ in range(2)]
    results = [Arena(max(_result_size(*step) for step in steps)) for _ in range(2)]

    def read(step: int) -> np.ndarray:
        layer, piece = steps[step]
        with layer.timing("read"):
            return piece.read(sources[step % 2].reset(), layer.fingerprint)

    def write(layer: Layer, piece: StoredPart, encoded: list[Tensors]) -> None:
        _write(layer, encoded)
        advanced(piece.nbytes)

    def flush(layer: Layer, written: list[Future[None]]) -> None:
        for future in written:
            future.result()
        with layer.timing("flush"):
            for writer in layer.writers:
                writer.metadata["source"] = layer.fingerprint.hexdigest()
                writer.commit()
        finished(layer)

    writes: deque[Future[None]] = deque()
    of_layer: list[Future[None]] = []
    flushes: deque[Future[None]] = deque()
    try:
        with (
            ThreadPoolExecutor(1) as flusher,
            ThreadPoolExecutor(1) as writer,
            ThreadPoolExecutor(1) as reader,
        ):
            reading = reader.submit(read, 0)
            for step, (layer, piece) in enumerate(steps):
                weights = reading.result()
                following = steps[step + 1][0] if step + 1 < len(steps) else None
                if following:
                    reading = reader.submit(read, step + 1)
                _drain(writes, 1)  # frees the arena of two steps ago
                encoded = _encode(encoder, layer, piece, weights, results[step % 2].reset())
                writes.append(writer.submit(write, layer, piece, encoded))
                of_layer.append(writes[-1])
                if following is not layer:
                    _drain(flushes, UNFLUSHED_LAYERS - 1)
                    flushes.append(flusher.submit(flush, layer, of_layer))
                    of_layer = []
            _drain(writes, 0)
            _drain(flushes, 0)
    finally:
        for layer in layers:
            for unfinished in layer.writers:
                unfinished.discard()


def _drain(futures: deque[Future[None]], keep: int) -> None:
    while len(futures) > keep:
        futures.popleft().result()


def _result_size(layer: Layer, piece: StoredPart) -> int:
    if not piece.slot.bucketed:
        return PIECE_BYTES
    return sum(s.nbytes for t, _ in layer.shards for s in t.slot_specs(piece.slot).values())


def _encode(
    encoder: Encoder, layer: Layer, piece: StoredPart, weights: np.ndarray, arena: Arena
) -> list[Tensors]:
    """The piece's tensors, for each of the layer's shards."""
    slot, copy, encoded = piece.slot, None, []
    try:
        with layer.timing("compute"):
            for target, path in layer.shards:
                parts = encoder.encode(weights, target.format, arena) if slot.bucketed else {}
                tensors = {f"{slot.name}.{part}": array for part, array in parts.items()}
                if name := target.dense_name(slot):
                    copy = dense(encoder, slot, weights, arena) if copy is None else copy
                    tensors[name] = copy
                if piece.in_head and (fmt := target.format.for_head()):
                    if path not in layer.heads:
                        layer.heads[path] = SpooledBands(encoder, fmt, slot.shape, path.parent)
                    parts = layer.heads[path].add(weights)
                    tensors |= {f"{layout.HEAD_MATRIX}.{p}": array for p, array in parts.items()}
                encoded.append(tensors)
    except NonFiniteError:
        raise NonFiniteError(piece.weight.source_name) from None
    return encoded


def dense(
    encoder: Encoder, slot: Slot, weights: np.ndarray, arena: Allocate = np.empty
) -> np.ndarray:
    """A tensor that is not bucketed, as it is stored."""
    if slot.dtype == F16:
        return encoder.to_half(weights.reshape(-1, *weights.shape[1:][-1:]), arena)
    if np.isnan(to_float32(weights)).any():
        raise NonFiniteError
    kept = arena(weights.shape, weights.dtype)  # the source's memory is used again sooner
    kept[...] = weights
    return kept


def _write(layer: Layer, encoded: list[Tensors]) -> None:
    with layer.timing("write"):
        for target, path in layer.shards[len(layer.writers) :]:
            specs = target.specs(layer.number)
            layer.writers.append(Writer(path, specs, target.shard_metadata(), target.ranked))
        for writer, tensors in zip(layer.writers, encoded, strict=True):
            for name, array in tensors.items():
                for piece in array.pieces() if isinstance(array, Spool) else [array]:
                    writer.append(name, piece)
