"""Reading a source checkpoint: checked from its headers, then read a tensor at a time."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from effort.checkpoint import discovery, names, pickles
from effort.checkpoint.names import Weight
from effort.checkpoint.pickles import Pickled
from effort.errors import EffortError
from effort.io import files
from effort.io.folders import Folder
from effort.io.tensorfile import Stored
from effort.models import config as configs
from effort.models import layout

_HEAD_SAMPLE_ROWS = 256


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
        return sorted({self.weights[slot.name].tensor.path.name for slot in wanted})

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
    read_config = configs.from_params if mistral_layout else configs.complete
    config = read_config(files.read_json(path), str(path))
    if any(not n.endswith(".safetensors") and folder.download_size(n) for n in found.shards):
        return Checkpoint(folder, found.shards, config, {}, [])

    weights, vision = names.match(config, list_tensors(folder, found.shards), mistral_layout)
    notes = [f"left out the vision parts: {', '.join(vision)}"] if vision else []
    if config["tie_word_embeddings"] and layout.HEAD in weights:
        if _same_table(folder, weights[layout.HEAD], weights[layout.EMBEDDINGS]):
            del weights[layout.HEAD]
        else:
            config["tie_word_embeddings"] = False
    return Checkpoint(folder, found.shards, config, weights, notes)


def list_tensors(folder: Folder, shards: list[str]) -> dict[str, Stored | Pickled]:
    """The tensors of safetensors or pickled shards, under their own names."""
    tensors: dict[str, Stored | Pickled] = {}
    for shard in shards:
        safe = shard.endswith(".safetensors")
        listed = folder.tensors(shard) if safe else pickles.read_tensors(folder.fetch(shard))
        for name, tensor in listed.items():
            if tensors.setdefault(name, tensor) is not tensor:
                raise EffortError(f"{name} is in both {tensors[name].path.name} and {shard}")
    return tensors


def _same_table(folder: Folder, head: Weight, embeddings: Weight) -> bool:
    """As in transformers, a stored head that differs is used, whatever the config says.

    Training moves every row of a head, so the first rows tell. Until both are here, it counts
    as different.
    """
    pair = head, embeddings
    if any(folder.download_size(weight.tensor.path.name) for weight in pair):
        return False
    return len({weight.rows(0, _HEAD_SAMPLE_ROWS).read().tobytes() for weight in pair}) == 1
