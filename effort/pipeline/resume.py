"""Judging what an output folder already holds: whose it is, and which shards can stay."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from effort import store
from effort.checkpoint import Checkpoint, discovery
from effort.errors import EffortError
from effort.io import files, tensorfile
from effort.io.tensorfile import BLANK_DIGEST, Digest, Header
from effort.models import config as configs
from effort.models import filenames
from effort.models.layout import shape_digest
from effort.pipeline.arena import Arena
from effort.pipeline.plan import Target, pieces

Fingerprints = Callable[[int], str]
_ELSEWHERE = "choose another folder with --out"


def fingerprints(checkpoint: Checkpoint) -> Fingerprints:
    """A layer's source content, hashed when first asked for. Names, sizes and dates can lie."""
    arena = Arena(max(weight.tensor.spec.nbytes for weight in checkpoint.weights.values()))

    @functools.cache
    def fingerprint(layer: int) -> str:
        digest = Digest()
        for piece in pieces(checkpoint, layer):
            piece.read(arena.reset(), digest)
        return digest.hexdigest()

    return fingerprint


def shares_source(folder: Path, checkpoint: Checkpoint) -> bool:
    return folder.exists() and folder.samefile(checkpoint.folder.path)


def check_owner(checkpoint: Checkpoint, targets: Sequence[Target], force: bool) -> None:
    """Refuse a folder that holds another model, as far as names and headers can tell."""
    folder, shapes = targets[0].folder, shape_digest(checkpoint.config)
    if not folder.exists():
        return
    names = files.file_names(folder)
    shared = shares_source(folder, checkpoint)
    if not shared and (others := discovery.weight_files(names)):
        raise EffortError(f"{folder} holds another model's {others[0]}: {_ELSEWHERE}")

    replaceable = tuple(filenames.shard_prefix(t.format.name) for t in targets) if force else ()
    shards = [
        n for n in sorted(names) if filenames.is_bucket_file(n) and n.endswith(".safetensors")
    ]
    for name in shards:
        header = _header(folder / name)
        foreign = header and header.metadata.get("shapes", shapes) != shapes
        if foreign and not name.startswith(replaceable):
            raise EffortError(f"{folder} holds another model ({name}): {_ELSEWHERE}")

    if not shared and not shards and "config.json" in names:
        with contextlib.suppress(EffortError):
            path = folder / "config.json"
            if shape_digest(configs.complete(files.read_json(path), str(path))) == shapes:
                return
        raise EffortError(f"{folder} holds a config.json of something else: {_ELSEWHERE}")


def check_other_formats(
    targets: Sequence[Target], layers: Sequence[int], fingerprint: Fingerprints
) -> None:
    """The formats in a folder share a config and a tokenizer, so they must share their weights."""
    target = targets[0]
    for kind in sorted(set(filenames.kinds()) - {t.format.name for t in targets}):
        path = target.folder / store.index_name(kind)
        if path.exists():
            old = store.read_index(path)["metadata"]
            if old["config"] != target.config or _other_weights(old, kind, layers, fingerprint):
                raise EffortError(
                    f"{target.folder} holds {kind} files of another model, or of other weights: "
                    f"replace them too with --force, or {_ELSEWHERE}"
                )


@dataclass(frozen=True)
class Survey:
    """`old` is the metadata of the finished conversion that is there, if there is one."""

    target: Target
    kept: dict[int, Path]
    old: dict[str, Any] | None
    replacing: bool

    def destination(self, layer: int) -> Path:
        path = self.target.shard_path(layer)
        return store.staged(path) if self.replacing else path


def survey(target: Target, layers: Sequence[int], fingerprint: Fingerprints, force: bool) -> Survey:
    old, difference = None, None
    if target.index_path.exists():
        try:
            old = store.read_index(target.index_path)["metadata"]
            difference = _difference(old, target, layers, fingerprint)
        except EffortError as error:
            difference = f"an index that cannot be used ({error})"
    if difference and not force:
        raise EffortError(
            f"{target.folder} holds a finished {target.format.name} conversion with {difference}: "
            f"replace it with --force, or {_ELSEWHERE}"
        )
    if difference and layers != target.layers:
        raise EffortError(f"--layers cannot replace a finished conversion: {_ELSEWHERE}")
    kept = {}
    for layer in layers:
        for header in _candidates(target, layer):
            if header.metadata["source"] == fingerprint(layer) and not header.fails_checksum():
                kept[layer] = header.path
                break
    return Survey(target, kept, old, difference is not None)


def least_bytes_to_write(target: Target, layers: Sequence[int]) -> int:
    """Supposing that every shard with the right header stays, and leftovers go."""
    missing = [layer for layer in layers if not _candidates(target, layer)]
    paths = [
        path for n in missing for path in (target.shard_path(n), store.staged(target.shard_path(n)))
    ]
    freed = sum(left.stat().st_size for path in paths for left in files.leftovers(path))
    return max(sum(map(target.shard_size, missing)) - freed, 0)


def _header(path: Path) -> Header | None:
    with contextlib.suppress(EffortError, FileNotFoundError):
        return tensorfile.read_header(path)
    return None


def _candidates(target: Target, layer: int) -> list[Header]:
    """The layer's shards on disk whose headers are as this conversion would write them."""
    path = target.shard_path(layer)
    blanks = {"checksum": BLANK_DIGEST, "source": BLANK_DIGEST}
    return [
        header
        for header in map(_header, (path, store.staged(path)))
        if header
        and header.metadata.keys() >= blanks.keys()
        and header.metadata | blanks == target.shard_metadata() | blanks
        and {name: t.spec for name, t in header.tensors.items()} == target.specs(layer)
    ]


def _difference(
    old: dict[str, Any], target: Target, layers: Sequence[int], fingerprint: Fingerprints
) -> str | None:
    if old["config"] != target.config:
        return "another model's config"
    if old["settings"] != target.settings:
        return "other settings"
    if _other_weights(old, target.format.name, layers, fingerprint):
        return "other weights"
    return None


def _other_weights(
    old: dict[str, Any], kind: str, layers: Sequence[int], fingerprint: Fingerprints
) -> bool:
    count = old["config"]["num_hidden_layers"]
    recorded = {n: old["shards"].get(store.shard_name(kind, n, count), {}) for n in layers}
    return any("source" in r and r["source"] != fingerprint(n) for n, r in recorded.items())
