"""A model's dense weights, whether they lie in bucket files or in a checkpoint."""

from collections.abc import Iterator

import numpy as np

from effort import store
from effort.checkpoint import Checkpoint, open_checkpoint
from effort.errors import EffortError, NonFiniteError
from effort.exchange import streams
from effort.families import layout
from effort.families.layout import Slot
from effort.formats import Matrix
from effort.io.arrays import F32, cast
from effort.io.folders import Folder
from effort.io.progress import Progress
from effort.writers.card import Provenance, provenance


class Buckets:
    """The decoded weights of a bucket folder."""

    def __init__(self, opened: store.Store, ranks: int | None = None) -> None:
        self._store, self._ranks = opened, ranks
        self.folder, self.config = opened.folder, opened.config
        self.source = _recorded_provenance(opened)
        recorded = opened.metadata["source"].get("dtype")
        self.dtype = recorded if recorded in ("f16", "f32") else "bf16"  # which cannot overflow

    def pieces(self, slot: Slot, dtype: np.dtype) -> Iterator[np.ndarray]:
        """Whole rows in Hugging Face's order; q and k come in one piece."""
        if slot.name == layout.HEAD:
            slot = self._store.head or slot
        if slot.bucketed:
            pieces = _bands(self._store.matrix(slot, self._ranks), _spans(slot))
        else:
            pieces = (self._store.tensors[slot.name].rows(*span).read() for span in _spans(slot))
        for piece in pieces:
            yield _cast(piece, dtype, slot.name)


class Dense:
    """The weights of a checkpoint."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._weights = checkpoint.weights
        self.folder, self.config = checkpoint.folder, checkpoint.config
        self.source, self.dtype = provenance(checkpoint), checkpoint.dtype

    def pieces(self, slot: Slot, dtype: np.dtype) -> Iterator[np.ndarray]:
        weight = self._weights[slot.name]
        for span in _spans(slot):
            yield _cast(weight.rows(*span).read(), dtype, weight.source_name)


Model = Buckets | Dense


def _recorded_provenance(opened: store.Store) -> Provenance:
    """What the index knows of the source. With no name there, the folder's own stands in."""
    record = {k: v for k, v in opened.metadata["source"].items() if isinstance(v, str)}
    base = record.get("base_model") or record.get("repository")
    name = record.get("name") or (base or opened.folder.model_name).rpartition("/")[2]
    name = name.encode(errors="replace").decode()
    return Provenance(name, base, *map(record.get, Provenance._fields[2:]))


def _cast(piece: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    try:
        return cast(piece, dtype, name)
    except NonFiniteError as error:
        cast(piece, F32, name)  # which refuses what no type could hold
        raise EffortError(f"{error}: add --dtype f32") from None


def _bands(matrix: Matrix, spans: Iterator[tuple[int, int]]) -> Iterator[np.ndarray]:
    """Copies, since a view in the caller's hands would keep the whole matrix alive."""
    from effort.backends.cpu.decoder import decode

    size, whole = matrix.format.size, None
    for start, stop in spans:
        # Only the buckets that hold the band, since a dense head can take gigabytes.
        if band := matrix.band(start - start % size, stop):
            yield decode(band)[start % size :].copy()
        else:
            whole = decode(matrix) if whole is None else whole
            yield whole[start:stop].copy()


def _spans(slot: Slot) -> Iterator[tuple[int, int]]:
    if slot.rope_heads:
        return iter([(0, slot.shape[0])])
    return streams.spans(slot.shape)


def open_model(folder: Folder, index: str | None, ranks: int | None, progress: Progress) -> Model:
    if index is not None:
        opened = store.open_index(folder, index)
        cut = f", up to {ranks} ranks" if ranks else ""
        progress.say(f"source: {folder.label}, its {opened.kind} buckets{cut}")
        if any(each.calibrated for each in opened.formats.values()):
            progress.warn(
                "quantizing an exported fit again is worse than quantizing its source: for a "
                "small model in another runtime, use `effort convert --format mlx` or `gguf`"
            )
            if opened.head and opened.config["tie_word_embeddings"]:
                progress.warn(
                    "the export stays tied: its head is the dense embeddings, and not the fitted "
                    "head that `effort evaluate` measured"
                )
        return Buckets(opened, ranks)
    checkpoint = open_checkpoint(folder)
    progress.say(f"source: {folder.label}, a checkpoint")
    for note in checkpoint.notes:
        progress.say(note)
    return Dense(checkpoint.fetched())
