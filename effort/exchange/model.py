"""A model's dense weights, whether they lie in bucket files or in a checkpoint."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from effort import store
from effort.checkpoint import Checkpoint, discovery, open_checkpoint
from effort.exchange import streams
from effort.io import sources
from effort.io.folders import Folder
from effort.io.progress import Progress
from effort.models import filenames, layout
from effort.models.layout import Slot


class Buckets:
    def __init__(self, opened: store.Store) -> None:
        self._store = opened
        self._unchecked = {header.path: header for header in opened.shards.values()}
        self.folder, self.config = opened.folder, opened.config

    def pieces(self, slot: Slot, dtype: np.dtype) -> Iterator[np.ndarray]:
        """Whole rows in Hugging Face's order; q and k come in one piece."""
        from effort.backends.cpu.decoder import decode

        if slot.name == layout.HEAD:
            slot = self._store.head or slot
        parts = self._store.parts(slot) if slot.bucketed else {"": self._store.tensors[slot.name]}
        tensor = next(iter(parts.values()))
        if header := self._unchecked.pop(tensor.path, None):
            streams.check_shard(header)
        whole = decode(self._store.matrix(slot)) if slot.bucketed else None
        for start, stop in _spans(slot):
            # A copy, since a view in the caller's hands would keep the whole matrix alive.
            piece = tensor.rows(start, stop).read() if whole is None else whole[start:stop].copy()
            yield streams.cast(piece, dtype, slot.name)


class Dense:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._weights = checkpoint.weights
        self.folder, self.config = checkpoint.folder, checkpoint.config

    def pieces(self, slot: Slot, dtype: np.dtype) -> Iterator[np.ndarray]:
        weight = self._weights[slot.name]
        for span in _spans(slot):
            yield streams.cast(weight.rows(*span).read(), dtype, weight.source_name)


Model = Buckets | Dense


def _spans(slot: Slot) -> Iterator[tuple[int, int]]:
    if slot.rope_heads:
        return iter([(0, slot.shape[0])])
    return streams.spans(slot.shape)


def locate(model: str, revision: str | None = None) -> tuple[Folder, str | None]:
    """The folder, and the bucket index that `model` stands for, if there is one."""
    if Path(model).expanduser().is_file():
        return store.find_index(model, revision)
    folder = sources.locate(model, revision)
    if kinds := store.kinds_in(folder):
        return folder, store.index_name(kinds[0])
    if any(map(filenames.is_bucket_file, folder.names)) and not discovery.weight_files(
        folder.names
    ):
        return store.find_index(model, revision)  # which says that it is unfinished
    return folder, None


def open_model(folder: Folder, index: str | None, progress: Progress) -> Model:
    if index is not None:
        opened = store.open_index(folder, index)
        progress.say(f"source: {folder.label}, its {opened.kind} buckets")
        return Buckets(opened)
    checkpoint = open_checkpoint(folder)
    progress.say(f"source: {folder.label}, a checkpoint")
    for note in checkpoint.notes:
        progress.say(note)
    return Dense(checkpoint.fetched())
