"""How well bucket files stand for their source."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from effort.checkpoint import Checkpoint, open_checkpoint
from effort.formats import Q8
from effort.io import sources
from effort.io.arrays import to_float32
from effort.models import layout
from effort.models.layout import Slot
from effort.store import Store

# An FP16 weight's four lowest bits are noise: over the binades, about this share of it.
_POSITION_NOISE = 0.0047
_BLOCK = 256


class Error(NamedTuple):
    """Sums of squares: of a matrix's errors, and of its weights."""

    slot: Slot
    lost: float
    total: float

    @property
    def relative(self) -> float:
        return pooled([self])


def pooled(errors: Iterable[Error]) -> float:
    lost, total = np.sum([(error.lost, error.total) for error in errors], axis=0)
    return math.sqrt(lost / total) if total else math.sqrt(lost)


def source_of(store: Store, model: str) -> Checkpoint:
    checkpoint = open_checkpoint(sources.locate(model))
    layout.check_same_model(store.config, checkpoint.config, store.folder.label, model)
    return checkpoint.fetched()


def decoding_errors(store: Store, source: Checkpoint) -> list[Error]:
    from effort.backends.cpu.decoder import decode

    errors = []
    for slot in layout.matrices(store.config):
        decoded, weights = decode(store.matrix(slot)), source.weights[slot.name].read()
        lost = total = 0.0
        for start in range(0, len(weights), _BLOCK):
            block = to_float32(weights[start : start + _BLOCK])
            lost += np.square(block - decoded[start : start + _BLOCK]).sum(dtype=np.float64)
            total += np.square(block).sum(dtype=np.float64)
        errors.append(Error(slot, lost, total))
    return errors


def estimated_errors(store: Store) -> list[Error]:
    """With no source: a Q8 weight lies anywhere in its cell, an error of step / sqrt(12)."""
    from effort.backends.cpu.decoder import decode

    errors = []
    for slot in layout.matrices(store.config):
        matrix = store.matrix(slot)
        total = float(np.square(decode(matrix)).sum(dtype=np.float64))
        lost = total * _POSITION_NOISE**2
        if isinstance(matrix.format, Q8):
            steps = matrix.tensors["bucket.stats"][:, 1].astype(np.float64)
            n, pairs = matrix.outputs // Q8.size, matrix.format.outlier_count(matrix.outputs)
            lost = float(np.square(steps).sum()) / 12 * max(n - pairs, 1)
        errors.append(Error(slot, lost, total))
    return errors


def _role(slot: Slot) -> str:
    return slot.name.rpartition(".")[2]


def by_layer(errors: Iterable[Error]) -> dict[str, list[float]]:
    """For each of the seven projections, its error in each layer, pooled over the experts."""
    groups: dict[str, dict[int, list[Error]]] = defaultdict(lambda: defaultdict(list))
    for error in errors:
        groups[_role(error.slot)][error.slot.layer].append(error)
    return {role: list(map(pooled, layers.values())) for role, layers in groups.items()}


def magnitude_by_rank(store: Store) -> dict[str, list[float]]:
    means = defaultdict(list)
    for slot in layout.matrices(store.config):
        stats = store.parts(slot)["bucket.stats"].read()
        ranks = stats[:, 3].reshape(-1, slot.shape[1]).mean(axis=1, dtype=np.float64)
        means[f"{_role(slot)}, {store.format(slot).name}"].append(ranks)
    return {name: np.mean(found, axis=0).tolist() for name, found in means.items()}
