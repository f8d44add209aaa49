"""Judging what an output folder already holds: whose it is, and which shards can stay."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from effort import store
from effort.checkpoint import Checkpoint, discovery
from effort.errors import EffortError
from effort.families import config as configs
from effort.families import filenames, identity
from effort.io import commit, files, tensorfile
from effort.io.folders import Folder
from effort.io.tensorfile import Digest, Header
from effort.pipeline.arena import Arena
from effort.pipeline.plan import Output, pieces
from effort.store.checks import DamagedError

Fingerprints = Callable[[int], str]
FIT_METHOD = 3  # raised whenever a fit would give other bytes, so that no two are mixed
_SETTINGS = "other settings"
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


def whole_source(checkpoint: Checkpoint, fingerprint: Fingerprints) -> str:
    """A checksum of the config and all the weights: a fitted layer depends on every one."""
    layers = map(fingerprint, range(checkpoint.config["num_hidden_layers"]))
    return Digest(files.json_bytes(checkpoint.config) + "".join(layers).encode()).hexdigest()


class Calibration(NamedTuple):
    checksum: str  # of the tokens
    tokens: int

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "calibration": self.checksum,
            "calibration_tokens": self.tokens,
            "method": FIT_METHOD,
        }


def is_other_fit(
    place: Path, theirs: Mapping[str, Any], ours: Mapping[str, Any], force: bool
) -> bool:
    """Whether an unfinished fit's settings differ from ours, which is refused unless `force`."""
    ways = {
        "method": "by another release of effort",
        "format": f"into {theirs.get('format')}",
        "budget": f"to {theirs.get('bits')} bits",
        "calibration": "of another calibration text",
        "model": "of other weights, or of another config",
    }
    found = [way for key, way in ways.items() if ours.get(key) not in (None, theirs.get(key))]
    if found and not force:
        raise EffortError(
            f"{place} holds an unfinished fit {found[0]}: "
            "finish it as it was begun, start again with --force, or choose another --out"
        )
    return bool(found)


def shares_source(folder: Path, checkpoint: Checkpoint) -> bool:
    return folder.exists() and folder.samefile(checkpoint.folder.path)


def check_owner(checkpoint: Checkpoint, targets: Sequence[Output], force: bool) -> None:
    """Refuse a folder that holds another model, as far as names and headers can tell."""
    folder, shapes = targets[0].folder, identity.shape_digest(checkpoint.config)
    if not folder.exists():
        return
    found = Folder(folder)
    names, shared = found.names, shares_source(folder, checkpoint)
    if not shared and (others := discovery.weight_files(names)):
        raise EffortError(f"{folder} holds another model's {others[0]}: {_ELSEWHERE}")

    replaceable = tuple(filenames.shard_prefix(t.format.name) for t in targets) if force else ()
    shards = [
        n for n in sorted(names) if filenames.is_bucket_file(n) and n.endswith(".safetensors")
    ]
    for name in shards:
        header = None if name.startswith(replaceable) else _header(found.fetch(name))
        if header and header.metadata.get("shapes", shapes) != shapes and _is_sound(header):
            raise EffortError(f"{folder} holds another model ({name}): {_ELSEWHERE}")

    if not shared and not shards and "config.json" in names:
        with contextlib.suppress(EffortError):
            path = folder / "config.json"
            config = configs.complete(files.read_json(path), str(path))
            if not identity.difference(config, checkpoint.config, keys=()):
                return
        raise EffortError(f"{folder} holds a config.json of something else: {_ELSEWHERE}")


def check_other_formats(
    targets: Sequence[Output], layers: Sequence[int], fingerprint: Fingerprints
) -> None:
    """The formats in a folder share a config and a tokenizer, so they must share their weights."""
    target = targets[0]
    for kind in sorted(set(filenames.kinds()) - {t.format.name for t in targets}):
        if (target.folder / store.index_name(kind)).exists() and (
            difference := _compare(target, kind, layers, fingerprint)[1]
        ):
            raise EffortError(
                f"{target.folder} holds {kind} files with {difference}, and its formats must share "
                f"one model: delete {filenames.shard_prefix(kind)}* and "
                f"{store.index_name(kind)} there, or {_ELSEWHERE}"
            )


def check_settings(target: Output) -> None:
    """Refuse a finished conversion with other settings, which needs no weight to be read."""
    if target.index_path.exists() and _compare(target, target.format.name, (), str)[1] == _SETTINGS:
        raise _finished(target, _SETTINGS)


def _finished(target: Output, difference: str) -> EffortError:
    return EffortError(
        f"{target.folder} holds a finished {target.format.name} conversion with {difference}: "
        f"replace it with --force, or {_ELSEWHERE}"
    )


@dataclass(frozen=True)
class Survey:
    """`old` is the index of the finished conversion that is there, if it stays.

    `shards` has those that can be kept, by layer, and gains the others as they are written.
    """

    target: Output
    shards: dict[int, Header]
    old: dict[str, Any] | None
    replacing: bool

    def destination(self, layer: int) -> Path:
        path = self.target.shard_path(layer)
        return commit.staged(path) if self.replacing else path


def survey(target: Output, layers: Sequence[int], fingerprint: Fingerprints, force: bool) -> Survey:
    old, difference = None, None
    if target.index_path.exists():
        old, difference = _compare(target, target.format.name, layers, fingerprint)
    if difference and not force:
        raise _finished(target, difference)
    if difference and layers != target.layers:
        raise EffortError(f"--layers cannot replace a finished conversion: {_ELSEWHERE}")
    kept = {}
    for layer in layers:
        for header in _candidates(target, layer):
            same_source = header.metadata["source"] == fingerprint(layer)
            if same_source and (sound := header.summed(target.ranked)):
                kept[layer] = sound
                break
    return Survey(target, kept, None if difference else old, difference is not None)


def least_bytes_to_write(target: Output, layers: Sequence[int]) -> int:
    """Supposing that every shard with the right header stays, and leftovers go."""
    missing = [layer for layer in layers if not _candidates(target, layer)]
    paths = [path for layer in missing for path in _places(target, layer)]
    freed = sum(left.stat().st_size for path in paths for left in files.leftovers(path))
    return max(sum(map(target.shard_size, missing)) - freed, 0)


def _places(target: Output, layer: int) -> tuple[Path, Path]:
    return target.shard_path(layer), commit.staged(target.shard_path(layer))


def _is_sound(header: Header) -> bool:
    """A damaged header says nothing about whose shard it is."""
    return not header.fails_checksum()


def _header(path: Path) -> Header | None:
    with contextlib.suppress(EffortError, FileNotFoundError):
        return tensorfile.read_header(path)
    return None


def _candidates(target: Output, layer: int) -> list[Header]:
    """The layer's shards on disk whose headers are as this conversion would write them."""
    headers = filter(None, map(_header, _places(target, layer)))
    return [header for header in headers if target.expects(header, layer)]


def _compare(
    target: Output, kind: str, layers: Sequence[int], fingerprint: Fingerprints
) -> tuple[dict[str, Any] | None, str | None]:
    """The folder's index of this kind, and how its model differs, in words."""
    names = {layer: store.shard_name(kind, layer, len(target.layers)) for layer in layers}
    same_kind = kind == target.format.name

    def other_weights(layer: int, record: Mapping[str, Any]) -> bool:
        return "source" in record and record["source"] != fingerprint(layer)

    try:
        index = store.read_index(target.folder / store.index_name(kind))
    except DamagedError:  # the shards still tell what they were made from, and how
        settings = target.shard_metadata()["settings"]
        for layer, name in names.items():
            if header := _header(target.folder / name):
                other_settings = same_kind and header.metadata.get("settings") != settings
                if (other_settings or other_weights(layer, header.metadata)) and _is_sound(header):
                    return None, _SETTINGS if other_settings else "other weights"
        return None, None
    except EffortError as error:
        return None, f"an index that cannot be used ({error})"
    old = index["metadata"]
    if found := identity.difference(old["config"], target.config):
        return index, f"another model's config ({found})"
    if same_kind and old["settings"] != target.settings:
        return index, _SETTINGS
    if any(other_weights(layer, old["shards"].get(name, {})) for layer, name in names.items()):
        return index, "other weights"
    return index, None
