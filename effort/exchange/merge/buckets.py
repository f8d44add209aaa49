"""Merging bucket folders: a matrix moves with all of its tensors, so the result runs."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from effort import store
from effort.errors import EffortError
from effort.exchange import streams
from effort.exchange.destination import Destination
from effort.exchange.merge import rules
from effort.io import files
from effort.io.progress import Progress
from effort.io.tensorfile import Header, Stored
from effort.models import companions, filenames, layout
from effort.models.layout import Slot, shape_digest
from effort.store import Store

WEIGHTS = filenames.ANY


def merge(
    base: Store,
    takes: Sequence[tuple[str, Store]],
    drops: Sequence[str],
    out: Destination,
    progress: Progress,
) -> None:
    config, slots = base.config, base.slots
    progress.say(f"base: {base.folder.label}, its {base.kind} buckets")
    owners = dict.fromkeys(slots, base)
    for pattern, other in takes:
        _check_same_model(base, other)
        taken = _matching_slots(pattern, other, [s for s in other.slots if s in owners])
        owners |= dict.fromkeys(taken, other)
        progress.say(
            f"take: {len(taken)} weights from {other.folder.label}, its {other.kind} buckets"
        )
    dropped = _dropped(drops, owners)

    matrices = {slot: owners[slot].format(slot) for slot in slots if slot.bucketed}
    formats = {fmt.name for fmt in matrices.values()}
    kind = formats.pop() if len(formats) == 1 else filenames.MIXED
    version = max(fmt.version for fmt in matrices.values())
    unchecked = {h.path: h for s in (base, *(o for _, o in takes)) for h in s.shards.values()}
    count = config["num_hidden_layers"]
    shards = {}
    for layer in range(count):
        layer_slots = [slot for slot in slots if slot.layer == layer]
        tensors = {
            name: streams.Stream(tensor.spec, partial(_checked_pieces, tensor, unchecked))
            for slot in layer_slots
            for name, tensor in _tensors(owners[slot], slot).items()
            if name not in dropped
        }
        metadata = {"format_version": str(version), "shapes": shape_digest(config)}
        # The fingerprint still holds only if every part is known to come from those weights.
        origins = {_fingerprint(owners[slot], layer) for slot in layer_slots}
        if len(origins) == 1 and (origin := origins.pop()):
            metadata["source"] = origin
        shards[store.shard_name(kind, layer, count)] = streams.Shard(tensors, metadata)

    def index(headers: Mapping[str, Header]) -> tuple[str, bytes]:
        settings = {"format": kind, "merged": True}
        record = {"config": config, "settings": settings, "source": base.metadata["source"]}
        return store.index_name(kind), store.index_bytes(headers, matrices, record)

    small = companions.read(base.folder) | {"config.json": files.json_bytes(config)}
    streams.write_folder(out, shards, small, progress, WEIGHTS, index)


def _tensors(owner: Store, slot: Slot) -> dict[str, Stored]:
    parts = (*owner.parts(slot), "core") if slot in owner.formats else ()
    names = [f"{slot.name}.{part}" for part in parts] if slot.bucketed else [slot.name]
    return {name: owner.tensors[name] for name in names if name in owner.tensors}


def _matching_slots(pattern: str, other: Store, slots: Sequence[Slot]) -> list[Slot]:
    named = {name: slot.name for slot in slots for name in (*_tensors(other, slot), slot.name)}
    matched = {named[name] for name in rules.matching(pattern, named, other.folder.label)}
    return [slot for slot in slots if {slot.name, slot.name.removesuffix(".bias")} & matched]


def _dropped(drops: Sequence[str], owners: Mapping[Slot, Store]) -> set[str]:
    names = [name for slot, owner in owners.items() for name in _tensors(owner, slot)]
    dropped = {name for pattern in drops for name in rules.matching(pattern, names, "the result")}
    if needed := dropped - {f"{slot.name}.core" for slot in owners if slot.bucketed}:
        raise EffortError(
            f"the model cannot run without {min(needed)}: only the dense attention copies, "
            "'layers.*.core', can be dropped from bucket files"
        )
    return dropped


def _fingerprint(owner: Store, layer: int) -> str | None:
    """The converter's hash of the checkpoint's weights for this layer."""
    path = owner.tensors[f"layers.{layer}.attention_norm"].path
    return next(h.metadata.get("source") for h in owner.shards.values() if h.path == path)


def _check_same_model(base: Store, other: Store) -> None:
    labels = base.folder.label, other.folder.label
    rules.check_configs(labels[0], base.config, labels[1], other.config)
    if layout.slots(base.config) != layout.slots(other.config):
        raise rules.different(*labels, "they do not have the same tensors")
    for layer in range(base.config["num_hidden_layers"]):
        if len({_fingerprint(base, layer), _fingerprint(other, layer)} - {None}) > 1:
            raise rules.different(*labels, f"layer {layer} was converted from other weights")


def _checked_pieces(tensor: Stored, unchecked: dict[Path, Header]) -> Iterator[np.ndarray]:
    if header := unchecked.pop(tensor.path, None):
        streams.check_shard(header)
    return streams.flat_pieces(tensor)
