"""The error of decoded weights against their source, and figures by layer for plots."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from effort.backends.cpu.decoder import decode
from effort.checkpoint import Checkpoint, open_checkpoint
from effort.families import identity, layout
from effort.families.layout import Slot
from effort.io import sources
from effort.io.arrays import to_float32
from effort.io.folders import PathLike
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


def source_of(store: Store, model: PathLike) -> Checkpoint:
    checkpoint = open_checkpoint(sources.locate(model))
    if found := identity.difference(store.config, checkpoint.config, keys=()):
        raise identity.different(store.folder.label, str(model), found)
    return checkpoint.fetched()


def decoding_errors(store: Store, source: Checkpoint, ranks: int | None = None) -> list[Error]:
    errors, head = [], layout.head_source(layout.slots(source.config))
    for slot in store.formats:
        original = head if head and slot.name == layout.HEAD_MATRIX else slot
        decoded, weights = decode(store.matrix(slot, ranks)), source.weights[original.name].read()
        lost = total = 0.0
        for start in range(0, len(weights), _BLOCK):
            block = to_float32(weights[start : start + _BLOCK])
            lost += np.square(block - decoded[start : start + _BLOCK]).sum(dtype=np.float64)
            total += np.square(block).sum(dtype=np.float64)
        errors.append(Error(slot, lost, total))
    return errors


def estimated_errors(store: Store, ranks: int | None = None) -> list[Error]:
    """Estimate the errors with no source, from the format's step sizes and the ranks left out."""
    errors = []
    for slot, fmt in store.formats.items():
        matrix = store.matrix(slot)
        decoded = decode(matrix)
        total = _squares(decoded)
        lost = fmt.estimated_loss(matrix.tensors, total)
        if store.ranks_to_load(slot, ranks) < fmt.stored_ranks:
            decoded -= decode(store.matrix(slot, ranks))
            lost += _squares(decoded)
        errors.append(Error(slot, lost, total))
    return errors


def _squares(values: np.ndarray) -> float:
    return float(np.einsum("ij,ij->i", values, values).sum(dtype=np.float64))


def _role(slot: Slot) -> str:
    """A matrix's name without its layer and expert, such as `attention.wq`."""
    return re.sub(r"^.*?\.\d+\.|\.experts\.\d+", "", slot.name)


def by_layer(errors: Sequence[Error]) -> dict[str, list[float]]:
    """Each role's relative error in each layer."""
    return {role: np.sqrt(ratios).tolist() for role, ratios in _ratios(errors).items()}


def bits_by_layer(store: Store, ranks: int | None = None) -> dict[str, list[float]]:
    """Each role's bits per weight in each layer."""
    return _ratios([(s, 8 * store.nbytes([s], ranks), math.prod(s.shape)) for s in store.formats])


def _ratios(amounts: Sequence[tuple[Slot, float, float]]) -> dict[str, list[float]]:
    """One amount over the other, by role and layer, with experts pooled. NaN where there is none.

    The head belongs to no layer, so it is the same in all.
    """
    layers = range(1 + max(slot.layer for slot, *_ in amounts))
    sums: dict[str, dict[int, np.ndarray]] = defaultdict(lambda: defaultdict(lambda: np.zeros(2)))
    for slot, *pair in amounts:
        for layer in layers if slot.name == layout.HEAD_MATRIX else [slot.layer]:
            sums[_role(slot)][layer] += pair
    return {
        role: [found[n][0] / (found[n][1] or 1) if n in found else math.nan for n in layers]
        for role, found in sums.items()
    }


def magnitude_by_rank(store: Store, ranks: int | None = None) -> dict[str, list[float]]:
    """What each rank adds to a weight, on average, for each role and format."""
    sizes = defaultdict(list)
    for slot, fmt in store.formats.items():
        matrix = store.matrix(slot, ranks)
        by_rank = fmt.magnitude_by_rank(matrix.tensors, matrix.inputs)
        sizes[f"{_role(slot)}, {fmt.name}"].append(by_rank)
    return {
        name: [float(np.nanmean(rank)) for rank in zip_longest(*found, fillvalue=math.nan)]
        for name, found in sizes.items()
    }
