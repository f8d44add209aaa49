"""The last step: the small files, and the index that makes shards a conversion.

A replacement waits under staged names until its index is written. Before that one rename the
old conversion is whole; after it readers find the new shards under either name.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from effort import store
from effort.errors import EffortError
from effort.io import files, tensorfile
from effort.models import companions, filenames
from effort.pipeline.plan import Target
from effort.pipeline.resume import Survey


def recover(targets: Sequence[Target], layers: range) -> None:
    """Finish the renames of a killed run that had committed, and drop what it had half written."""
    small = [targets[0].folder / name for name in (*companions.NAMES, "config.json")]
    committed = [path for target in targets for path in _committed_but_staged(target)]
    for path in small + committed if committed else ():
        with contextlib.suppress(FileNotFoundError):
            store.staged(path).replace(path)
    ours = [path for t in targets for path in (t.index_path, *map(t.shard_path, layers))]
    for path in small + ours:
        for leftover in files.leftovers(path) + files.leftovers(store.staged(path)):
            leftover.unlink()


def _committed_but_staged(target: Target) -> list[Path]:
    staged = target.folder.glob(f"{filenames.shard_prefix(target.format.name)}*.new")
    with contextlib.suppress(EffortError, FileNotFoundError):
        records = store.read_index(target.index_path)["metadata"]["shards"]
        return [
            path
            for path in (found.with_suffix("") for found in staged)
            if store.current_shard(path, records.get(path.name, {}).get("checksum")) != path
        ]
    return []


def publish(survey: Survey, source: dict[str, Any], small: dict[str, bytes], renew: bool) -> Path:
    """Write the index. Of the `small` files, only missing ones are written unless `renew`."""
    target = survey.target
    moves = {}
    for name, data in small.items():
        path = target.folder / name
        if not path.exists() or (renew and path.read_bytes() != data):
            place = store.staged(path) if survey.replacing else path
            files.write_atomically(place, data)
            moves[path] = place

    shards = {}
    for layer in target.layers:
        path = target.shard_path(layer)
        moves[path] = survey.kept.get(layer, survey.destination(layer))
        shards[path.name] = tensorfile.read_header(moves[path])
    recorded = {n: r.get("checksum") for n, r in survey.old["shards"].items()} if survey.old else {}
    if survey.replacing or recorded != {n: h.metadata["checksum"] for n, h in shards.items()}:
        metadata = {"config": target.config, "settings": target.settings, "source": source}
        files.write_atomically(
            target.index_path, store.index_bytes(shards, target.matrices, metadata)
        )

    for path, place in moves.items():
        if place != path:
            place.replace(path)
    if survey.replacing:
        _remove_replaced(target, set(shards), small)
    return target.index_path


def _remove_replaced(target: Target, shards: set[str], small: dict[str, bytes]) -> None:
    """An old `tokenizer.json` would be taken in place of a new `tokenizer.model`."""
    new_tokenizer = not small.keys().isdisjoint(companions.TOKENIZERS)
    for name in files.file_names(target.folder) - shards - small.keys():
        old_shard = name.startswith(filenames.shard_prefix(target.format.name)) and name.endswith(
            (".safetensors", ".safetensors.new")
        )
        if old_shard or (new_tokenizer and name in companions.NAMES):
            (target.folder / name).unlink()
