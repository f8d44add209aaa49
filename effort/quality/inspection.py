"""`effort.inspect` and `effort.verify`: what a bucket folder holds, and whether it is intact."""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from effort import store
from effort.errors import EffortError
from effort.families import companions, filenames
from effort.families.config import expert_count
from effort.families.layout import Slot
from effort.io.folders import PathLike
from effort.store import Store, checks, records, seal

_DIMENSIONS = {
    "layers": "num_hidden_layers", "hidden": "hidden_size", "intermediate": "intermediate_size",
    "heads": "num_attention_heads", "kv_heads": "num_key_value_heads", "vocabulary": "vocab_size",
}  # fmt: skip


def inspect(path: PathLike, *, ranks: int | None = None) -> dict[str, Any]:
    """Describe a bucket folder, index, Hub repository or cached model, from its headers alone.

    The result is what `effort inspect --json` prints. With `ranks`, the sizes and bits are those
    of loading only that many. A head that is a matrix is counted apart from the layers.
    """
    opened = store.open_store(path, small_files=False)
    config, metadata = opened.config, opened.metadata
    in_layers = [slot for slot in opened.formats if slot != opened.head]

    def weights(slots: Iterable[Slot]) -> int:
        return sum(math.prod(slot.shape) for slot in slots)

    def bits(slots: Collection[Slot]) -> float:
        return round(8 * opened.nbytes(slots, ranks) / max(weights(slots), 1), 3)

    head = opened.head and {
        "format": opened.format(opened.head).name,
        "ranks": opened.ranks_to_load(opened.head, ranks),
        "bits_per_weight": bits([opened.head]),
    }
    dimensions = {name: config.get(key) for name, key in _DIMENSIONS.items()}
    everything = sum(tensor.spec.nbytes for tensor in opened.tensors.values())
    return {
        "index": opened.index_path.name,
        "format": opened.kind,
        "format_version": metadata["format_version"],
        "effort_version": metadata.get("effort_version"),
        "model": {"type": config["model_type"], **dimensions, "experts": expert_count(config)},
        "source": metadata["source"],
        "settings": metadata["settings"],
        "shards": len(opened.shards),
        "matrices": dict(Counter(fmt.name for fmt in opened.formats.values())),
        "bytes": {
            "files": file_bytes(opened),
            "buckets": opened.nbytes(opened.formats, ranks),
            "dense": everything - opened.nbytes(opened.formats),
        },
        "bucketed_weights": weights(in_layers),
        "bits_per_weight": bits(in_layers),
        "bits_with_head": bits(opened.formats),
        "head": head or {"format": "dense"},
    }


def file_bytes(opened: Store) -> int:
    return sum(header.path.stat().st_size for header in opened.shards.values())


@dataclass(frozen=True)
class Verified:
    """One format's files, which have passed every check."""

    format: str
    shards: int
    checksummed: int  # of the shards
    bytes: int
    unchecked: list[str]  # the index and the small files that have no checksum
    errors: dict[str, float]  # each matrix's relative error from the source, worst first
    error: float | None  # of all the matrices together


def verify(
    path: PathLike,
    model: PathLike | None = None,
    *,
    ranks: int | None = None,
    accept: Collection[PathLike] = (),
) -> list[Verified]:
    """Check every byte of each format in a folder, or of one index. Damage is an `EffortError`.

    With `model`, the source, it also measures the decoding errors, of the first `ranks` if given.
    `accept` first records the tokenizer or template files that the user has changed.
    """
    if ranks is not None and not model:
        raise EffortError("--ranks applies to the decoding errors: add --model")
    folder, name = store.find_index(path)
    if accept:
        if folder.repository:
            raise EffortError(f"{folder.label} is in the Hub's cache: change a copy of it")
        records.accept(folder.path, dict.fromkeys(Path(file).name for file in accept))
        folder, name = store.find_index(path)
    indexes = [name]
    if not str(path).endswith(name):
        indexes = [store.index_name(kind) for kind in store.kinds_in(folder)]
        for kind in filenames.kinds():
            if store.shards_in(folder, kind) and store.index_name(kind) not in indexes:
                raise EffortError(f"the {kind} files in {folder.label} are incomplete: no index")
    return [_verified(store.open_index(folder, index), model, ranks) for index in indexes]


def _verified(opened: Store, model: PathLike | None, ranks: int | None) -> Verified:
    folder = opened.folder
    small = sorted(folder.names.intersection(companions.NAMES))
    for name in small:
        seal.check_readable(folder.fetch(name))
    summed = [header for header in opened.shards.values() if "checksum" in header.metadata]
    if damaged := [header.path.name for header in summed if header.fails_checksum()]:
        raise EffortError(
            f"the checksum of {', '.join(damaged)} in {folder.label} is wrong: {checks.MEND}"
        )
    unchecked = [] if seal.is_sealed(opened.metadata) else [opened.index_path.name]
    unchecked += [name for name in small if name not in opened.metadata.get("files", {})]
    errors, pooled = {}, None
    if model:
        from effort.quality import analysis

        found = analysis.decoding_errors(opened, analysis.source_of(opened, model), ranks)
        errors = {e.slot.name: e.relative for e in sorted(found, key=lambda e: -e.relative)}
        pooled = analysis.pooled(found)
    sizes = len(opened.shards), len(summed), file_bytes(opened)
    return Verified(opened.kind, *sizes, unchecked, errors, pooled)
