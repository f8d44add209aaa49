"""How well bucket files stand for their source."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from effort.checkpoint import Checkpoint, open_checkpoint
from effort.io import sources
from effort.io.arrays import to_float32
from effort.models import layout
from effort.models.layout import Slot
from effort.store import Store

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
    """With no source, from the width of the format's cells."""
    from effort.backends.cpu.decoder import decode

    errors = []
    for slot in layout.matrices(store.config):
        matrix = store.matrix(slot)
        total = float(np.square(decode(matrix)).sum(dtype=np.float64))
        errors.append(Error(slot, matrix.format.estimated_loss(matrix.tensors, total), total))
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
        matrix = store.matrix(slot)
        ranks = matrix.format.magnitude_by_rank(matrix.tensors, matrix.inputs)
        means[f"{_role(slot)}, {store.format(slot).name}"].append(ranks)
    return {name: np.mean(found, axis=0).tolist() for name, found in means.items()}
