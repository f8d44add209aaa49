"""Merging plain safetensors folders, bit for bit and whatever the model."""

import fnmatch
import re
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from effort.checkpoint import list_tensors
from effort.checkpoint.pickles import Pickled
from effort.errors import EffortError
from effort.exchange import streams
from effort.exchange.destination import Destination
from effort.exchange.merge import ktransformers, matching
from effort.families import companions, identity
from effort.families.config import Config
from effort.io import files, sources
from effort.io.folders import Folder
from effort.io.progress import Progress
from effort.io.tensorfile import INDEX, Stored

_LAYER = re.compile(r"(?:^|\.)(?:layers|blk)\.([0-9]{1,9})\.")
_NUMBERED = re.compile(r"model-[0-9]{5}-of-([0-9]{5})\.safetensors")
_CONFIGS = ("config.json", "params.json")

Tensors = dict[str, Stored | Pickled]


class Plain(NamedTuple):
    folder: Folder
    config: Config
    tensors: Tensors
    experts: bool = False  # a KTransformers folder


def open_plain(folder: Folder) -> Plain:
    config = companions.read_json(folder, "config.json")
    if ktransformers.holds_experts(folder.path):
        return Plain(folder, config, dict(ktransformers.read(folder.path)), experts=True)
    shards = _shards(folder)
    folder.fetch_all(shards)
    return Plain(folder, config, list_tensors(folder, shards))


def _shards(folder: Folder) -> list[str]:
    """Hugging Face's names where they are used, which leaves out `consolidated` and copies."""
    if "model.safetensors" in folder.names:
        return ["model.safetensors"]
    if INDEX in folder.names:
        path = folder.fetch(INDEX)
        return sources.shard_names(path, files.read_json(path), folder.names)
    numbered = list(filter(None, map(_NUMBERED.fullmatch, sorted(folder.names))))
    if numbered and len(numbered) < int(numbered[0][1]):
        raise EffortError(f"{folder.label} has {len(numbered)} of its {int(numbered[0][1])} shards")
    shards = [m[0] for m in numbered] or sorted(fnmatch.filter(folder.names, "*.safetensors"))
    if not shards:
        raise EffortError(f"{folder.label} holds no safetensors files")
    return shards


def _layer(name: str) -> int | None:
    match = _LAYER.search(name)
    return int(match[1]) if match else None


def merge(
    base: Plain,
    takes: Sequence[tuple[str, Plain]],
    drops: Sequence[str],
    out: Destination,
    progress: Progress,
) -> None:
    if base.experts:
        raise EffortError(f"{base.folder.label} holds only experts: give it to --take, not --base")
    progress.say(f"base: {base.folder.label}, plain safetensors")
    tensors = dict(base.tensors)
    for pattern, other in takes:
        names = matching(pattern, other.tensors, other.folder.label)
        _check_same_model(base, other, names)
        if other.experts:  # a layer's experts move together
            layers = set(map(_layer, names))
            names = [name for name in other.tensors if _layer(name) in layers]
            tensors = {
                n: t for n, t in tensors.items() if "_exps." not in n or _layer(n) not in layers
            }
        tensors |= {name: other.tensors[name] for name in names}
        progress.say(f"take: {len(names)} tensors from {other.folder.label}")
    for name in {n for pattern in drops for n in matching(pattern, tensors, "the result")}:
        del tensors[name]
    for pattern, other in takes:
        # Such as FP8's scales, beside weights that are now BF16.
        kept = [n for n in fnmatch.filter(tensors, pattern) if tensors[n] is base.tensors.get(n)]
        if kept and not other.experts:
            progress.warn(
                f"{other.folder.label} lacks {len(kept)} tensors that match '{pattern}', such as "
                f"{kept[0]}: the base's are kept, unless you --drop them"
            )

    small = companions.read(base.folder)
    for name in base.folder.names.intersection(_CONFIGS):
        small[name] = files.read_text(base.folder.fetch(name)).encode()
    streams.write_folder(out, _by_layer(tensors), small, progress)


def _check_same_model(base: Plain, other: Plain, taken: Sequence[str]) -> None:
    labels = base.folder.label, other.folder.label
    if found := identity.stated_difference(base.config, other.config):
        raise identity.different(*labels, found)
    if extra := {n for n in map(_layer, taken) if n is not None} - set(map(_layer, base.tensors)):
        raise identity.different(*labels, f"only the second has layer {min(extra)}")
    for name in sorted(base.tensors.keys() & other.tensors.keys()):
        ours, theirs = base.tensors[name].spec, other.tensors[name].spec
        packed = {ours.dtype.kind, theirs.dtype.kind} & {"i", "u"}
        if ours.shape != theirs.shape and not packed:  # integers can hold several weights each
            raise identity.different(*labels, f"{name} is {[*ours.shape]} and {[*theirs.shape]}")


def _by_layer(tensors: Tensors) -> dict[str, streams.Shard]:
    layers = sorted({layer for layer in map(_layer, tensors) if layer is not None})
    if not layers:
        raise EffortError("the result has no layers: no name has `layers.N.` or `blk.N.` in it")
    shards = {layer: streams.Shard({}, {"format": "pt"}) for layer in (None, *layers)}
    # The widest types first, so that every tensor is aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].spec.dtype.itemsize):
        stream = streams.Stream(tensor.spec, partial(streams.flat_pieces, tensor))
        shards[_layer(name)].tensors[name] = stream
    return {
        f"model-{number:05}-of-{len(layers):05}.safetensors": shard
        for number, shard in enumerate(shards.values())
        if shard.tensors
    }
