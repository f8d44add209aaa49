"""Reading a source checkpoint: checked from its headers, then read a tensor at a time."""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import dataclass

from effort.checkpoint import discovery, names, pickles, sifting
from effort.checkpoint.pickles import Pickled
from effort.checkpoint.weights import Weight, are_tied, same_values
from effort.errors import EffortError
from effort.families import config as configs
from effort.families import layout, settings
from effort.io import files
from effort.io.folders import Folder
from effort.io.tensorfile import Stored


@dataclass(frozen=True)
class Checkpoint:
    """`weights` is by slot name. It is empty while pickles are still on the Hub."""

    folder: Folder
    shards: list[str]
    config: configs.Config
    weights: dict[str, Weight]
    notes: list[str]

    def _needed(self, layers: Collection[int] | None) -> list[str]:
        if not self.weights:
            return self.shards
        wanted = [s for s in layout.slots(self.config) if layers is None or s.layer in layers]
        return sorted({name for slot in wanted for name in self.weights[slot.name].files})

    def download_size(self, layers: Collection[int] | None = None) -> int:
        return sum(map(self.folder.download_size, self._needed(layers)))

    def fetched(self, layers: Collection[int] | None = None) -> Checkpoint:
        """The checkpoint with these layers' files, or all, on this machine."""
        size = self.download_size(layers)
        if not size:
            return self
        files.check_room((self.folder.path, size))
        for name in self._needed(layers):
            self.folder.fetch(name)
        return open_checkpoint(self.folder)


def open_checkpoint(folder: Folder) -> Checkpoint:
    """Check that every tensor is there, of the right shape and type, and has a place."""
    found = discovery.discover(folder)
    path = folder.fetch(found.config)
    mistral_layout = found.config == "params.json"
    raw, where = files.read_json(path), str(path)
    if mistral_layout or configs.is_built_in(raw):
        checkpoint = _open_built_in(folder, found.shards, raw, where, mistral_layout)
    else:
        checkpoint = _open_generic(folder, found.shards, raw, where)
    if "adapter_config.json" in folder.names:
        checkpoint.notes.append("left out the LoRA adapter beside the weights: merge it to use it")
    return checkpoint


def _open_built_in(
    folder: Folder, shards: list[str], raw: configs.Config, where: str, mistral_layout: bool
) -> Checkpoint:
    config = (configs.from_params if mistral_layout else configs.complete)(raw, where)
    settings.check({} if mistral_layout else raw, config, where)
    if _unlisted(folder, shards):
        return Checkpoint(folder, shards, config, {}, [])
    given, notes = sifting.sift(list_tensors(folder, shards))
    weights = names.match(config, given, mistral_layout)
    if config["tie_word_embeddings"] and layout.HEAD in weights:
        here = functools.partial(_here, folder)
        if are_tied(weights[layout.HEAD], weights[layout.EMBEDDINGS], here):
            del weights[layout.HEAD]
        else:
            config["tie_word_embeddings"] = False
    return Checkpoint(folder, shards, config, weights, notes)


def _open_generic(folder: Folder, shards: list[str], raw: configs.Config, where: str) -> Checkpoint:
    from effort.checkpoint import generic  # with mlx-lm, which is slow to import
    from effort.families.generic import blueprint

    configs.refuse_quantized(raw, where)
    drawn = blueprint.draw(raw, where)
    if _unlisted(folder, shards):
        return Checkpoint(folder, shards, generic.unread(drawn, where), {}, [])
    given, notes = sifting.sift(list_tensors(folder, shards))
    matched = generic.match(drawn, given, functools.partial(_here, folder), where)
    return Checkpoint(folder, shards, matched.config, matched.weights, notes + matched.notes)


def _unlisted(folder: Folder, shards: list[str]) -> bool:
    """A pickle on the Hub has no header to read ahead of the download."""
    return any(not name.endswith(".safetensors") and folder.download_size(name) for name in shards)


def list_tensors(folder: Folder, shards: list[str]) -> dict[str, Stored | Pickled]:
    """The tensors of safetensors or pickled shards, under their own names.

    One that is in two shards must have the same values in both.
    """
    tensors: dict[str, Stored | Pickled] = {}
    for shard in shards:
        safe = shard.endswith(".safetensors")
        listed = folder.tensors(shard) if safe else pickles.read_tensors(folder.fetch(shard))
        for name, tensor in listed.items():
            if (first := tensors.setdefault(name, tensor)) is tensor:
                continue
            folder.fetch(first.path.name), folder.fetch(shard)
            if not same_values(Weight(name, first), Weight(name, tensor)):
                raise EffortError(f"{name} is in both {first.path.name} and {shard}, and differs")
    return tensors


def _here(folder: Folder, *weights: Weight) -> bool:
    return not any(folder.download_size(name) for weight in weights for name in weight.files)
