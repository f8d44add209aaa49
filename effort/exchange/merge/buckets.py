"""Merging bucket folders: a matrix moves with all of its tensors, so the result runs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from effort import store
from effort.errors import EffortError
from effort.exchange import streams
from effort.exchange.destination import Destination
from effort.exchange.merge import matching
from effort.families import companions, filenames, identity, layout
from effort.families.layout import Slot
from effort.formats import Format
from effort.io import files
from effort.io.arrays import Tensors
from effort.io.progress import Progress
from effort.io.tensorfile import Header, Stored
from effort.store import Store, seal

WEIGHTS = filenames.ANY
_HEADS = (layout.HEAD, layout.HEAD_MATRIX)


def merge(
    base: Store,
    takes: Sequence[tuple[str, Store]],
    drops: Sequence[str],
    out: Destination,
    progress: Progress,
    ranks: int | None = None,
) -> None:
    config = base.config
    progress.say(f"base: {base.folder.label}, its {base.kind} buckets")
    owners = _choose_owners(base, takes, progress)
    dropped = _dropped(drops, owners)
    matrices = {slot: _cut(owner, slot, ranks) for slot, owner in owners.items() if slot.bucketed}
    if ranks and not any(fmt.with_ranks(1) for fmt in matrices.values()):
        raise EffortError("--ranks applies to Planes and Fitted, and the result has neither")
    formats = {fmt.name for fmt in matrices.values()}
    kind = formats.pop() if len(formats) == 1 else filenames.MIXED
    version, ranked = max(fmt.version for fmt in matrices.values()), store.ranked(matrices)

    count = config["num_hidden_layers"]
    shards = {}
    for layer in range(count):
        own = {slot: owner for slot, owner in owners.items() if slot.layer == layer}
        tensors = {
            name: stream
            for slot, owner in own.items()
            for name, stream in _streams(owner, slot, ranks).items()
            if name not in dropped
        }
        # The fingerprint still holds only if every part is known to come from those weights.
        origin, *others = {_fingerprint(owner, slot) for slot, owner in own.items()}
        metadata = store.shard_metadata(config, version, None if others else origin)
        shards[store.shard_name(kind, layer, count)] = streams.Shard(tensors, metadata, ranked)

    small = companions.read(base.folder) | {seal.CONFIG: files.json_bytes(config)}

    def index(headers: Mapping[str, Header]) -> tuple[str, bytes]:
        settings = {"format": kind, "merged": True}
        record = {"config": config, "settings": settings, "source": base.metadata["source"]}
        beside = {name: seal.record(name, data, written=True) for name, data in small.items()}
        return store.index_name(kind), store.index_bytes(headers, matrices, record, beside)

    streams.write_folder(out, shards, small, progress, WEIGHTS, index)


def _choose_owners(
    base: Store, takes: Sequence[tuple[str, Store]], progress: Progress
) -> dict[Slot, Store]:
    """The result's slots in order, each with the folder that it comes from.

    The head is one thing, whether it is dense, a matrix, or the embeddings of a tied model.
    """
    owners, head_owner = {slot.name: base for slot in base.slots}, base
    for pattern, other in takes:
        _check_same_model(base, other)
        taken = _matching(pattern, other)
        owners |= dict.fromkeys(taken, other)
        head_owner = head_owner if taken.isdisjoint(_HEADS) else other
        progress.say(
            f"take: {len(taken)} weights from {other.folder.label}, its {other.kind} buckets"
        )
    return {s: head_owner if s.name in _HEADS else owners[s.name] for s in head_owner.slots}


def _matching(pattern: str, other: Store) -> set[str]:
    """The names of the slots that the pattern takes."""
    named = dict.fromkeys(_HEADS, layout.HEAD) if layout.head_source(other.slots) else {}
    named |= {name: s.name for s in other.slots for name in (*_tensors(other, s), s.name)}
    matched = {named[name] for name in matching(pattern, named, other.folder.label)}
    return matched | {s.name for s in other.slots if s.name.removesuffix(".bias") in matched}


def _cut(owner: Store, slot: Slot, ranks: int | None) -> Format:
    """The matrix's format, once it has only these ranks."""
    fmt = owner.formats[slot]
    return fmt.with_ranks(owner.ranks_to_load(slot, ranks)) or fmt


def _tensors(owner: Store, slot: Slot) -> dict[str, Stored]:
    """By their full names."""
    if not slot.bucketed:
        return {slot.name: owner.tensors[slot.name]}
    found = {f"{slot.name}.{part}": tensor for part, tensor in owner.parts(slot).items()}
    return found | {name: owner.tensors[name] for name in _copies([slot]) if name in owner.tensors}


def _streams(owner: Store, slot: Slot, ranks: int | None) -> dict[str, streams.Stream]:
    """A slot's tensors. A matrix that loses ranks is encoded again from those that it keeps."""
    found = {
        name: streams.Stream(tensor.spec, partial(streams.flat_pieces, tensor))
        for name, tensor in _tensors(owner, slot).items()
    }
    if not slot.bucketed or _cut(owner, slot, ranks).settings() == owner.formats[slot].settings():
        return found
    made: Tensors = {}

    def pieces(part: str) -> Iterator[np.ndarray]:
        if part not in made:
            matrix = owner.matrix(slot, ranks)
            made.update(matrix.format.stored_with_ranks(matrix.tensors, matrix.ranks))
        yield made.pop(part)

    specs = _cut(owner, slot, ranks).specs(*slot.shape).items()
    return found | {f"{slot.name}.{p}": streams.Stream(s, partial(pieces, p)) for p, s in specs}


def _copies(slots: Iterable[Slot]) -> set[str]:
    return {f"{slot.name}.core" for slot in slots if slot.bucketed and slot.in_attention}


def _dropped(drops: Sequence[str], owners: Mapping[Slot, Store]) -> set[str]:
    names = [name for slot, owner in owners.items() for name in _tensors(owner, slot)]
    dropped = {name for pattern in drops for name in matching(pattern, names, "the result")}
    if needed := dropped - _copies(owners):
        raise EffortError(
            f"the model cannot run without {min(needed)}: only the dense attention copies, "
            "'layers.*.core', can be dropped from bucket files"
        )
    return dropped


def _fingerprint(owner: Store, slot: Slot) -> str | None:
    """The converter's hash of the checkpoint's weights, for the layer that has this slot."""
    path = next(iter(_tensors(owner, slot).values())).path
    return next(h.metadata.get("source") for h in owner.shards.values() if h.path == path)


def _check_same_model(base: Store, other: Store) -> None:
    labels = base.folder.label, other.folder.label
    if found := identity.difference(base.config, other.config, identity.DEFINING):
        raise identity.different(*labels, found)
    shared = set(other.slots)
    for layer, slot in {slot.layer: slot for slot in base.slots if slot in shared}.items():
        if len({_fingerprint(base, slot), _fingerprint(other, slot)} - {None}) > 1:
            raise identity.different(*labels, f"layer {layer} was converted from other weights")
