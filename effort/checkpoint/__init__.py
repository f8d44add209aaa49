"""Reading a source checkpoint: checked from its headers, then read a tensor at a time."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from effort.checkpoint import discovery, names, pickles, precision, quantized, sifting
from effort.checkpoint.pickles import Pickled
from effort.checkpoint.precision import Precision
from effort.checkpoint.weights import Listed, Weight, are_tied, same_values
from effort.errors import EffortError
from effort.families import config as configs
from effort.families import layout, settings
from effort.io import files
from effort.io.arrays import F16, F32
from effort.io.folders import Folder
from effort.io.tensorfile import Stored
from effort.io.terminal import listing, warn


@dataclass(frozen=True)
class Checkpoint:
    """`weights` is by slot name. It is empty while pickles are still on the Hub."""

    folder: Folder
    shards: list[str]
    config: configs.Config
    weights: dict[str, Weight]
    notes: list[str]
    precision: Precision | None = None  # of a source that is quantized

    @property
    def dtype(self) -> str:
        """The type to compute in: "bf16", unless the matrices are all "f16" or all "f32".

        A quantized model or a GGUF file does not show that it runs in fp16 without overflow.
        """
        matrices = filter(None, (self.weights.get(s.name) for s in layout.matrices(self.config)))
        types = frozenset(source.spec.dtype for weight in matrices for source in weight.sources)
        if self.precision or self.folder.gguf_parts:
            return "bf16"
        return {frozenset([F16]): "f16", frozenset([F32]): "f32"}.get(types, "bf16")

    def _needed(self, layers: Collection[int] | None) -> list[str]:
        if not self.weights:
            return self.shards
        wanted = [s for s in layout.slots(self.config) if layers is None or s.layer in layers]
        return sorted({name for slot in wanted for name in self.weights[slot.name].files})

    def download_size(self, layers: Collection[int] | None = None) -> int:
        return sum(map(self.folder.download_size, self._needed(layers)))

    def fetched(self, layers: Collection[int] | None = None) -> Checkpoint:
        """The checkpoint with these layers' files, or all, here. It warns of empty matrices."""
        if not self.download_size(layers):
            self._warn_of_empty_matrices(layers)
            return self
        self.folder.fetch_all(self._needed(layers))
        return open_checkpoint(self.folder).fetched(layers)

    def _warn_of_empty_matrices(self, layers: Collection[int] | None) -> None:
        """An unfinished download can have its full length. But a sound model can have some too."""
        slots = (s for s in layout.slots(self.config) if layers is None or s.layer in layers)
        tables = layout.EMBEDDINGS, layout.HEAD
        weights = (self.weights[s.name] for s in slots if s.bucketed or s.name in tables)
        distinct = {weight.stored[0]: weight for weight in weights}  # experts can share a tensor
        if empty := [*dict.fromkeys(w.source_name for w in distinct.values() if w.is_empty())]:
            warn(
                f"{self.folder.label} has {len(empty)} matrices that are all zeros, as after an "
                f"unfinished download: {listing(empty)}. Unless the model is meant to "
                "have them, download it again"
            )


def open_checkpoint(folder: Folder) -> Checkpoint:
    """Check that every tensor is there, of the right shape and type, and has a place."""
    found = discovery.discover(folder)
    if found.config is None:
        return _open_gguf(folder, found.shards)
    path = folder.fetch(found.config)
    raw, quantization = quantized.split_config(files.read_json(path), str(path))

    def listed() -> Listed | None:
        if any(not n.endswith(".safetensors") and folder.download_size(n) for n in found.shards):
            return None  # a pickle on the Hub has no header to read ahead of the download
        tensors = list_tensors(folder, found.shards)
        return sifting.sift(quantization.decoded(tensors) if quantization else tensors)

    checkpoint = _open(folder, found.shards, raw, str(path), listed, found.config == "params.json")
    if "adapter_config.json" in folder.names:
        checkpoint.notes.append("left out the LoRA adapter beside the weights: merge it to use it")
    return _with_precision(checkpoint, quantization.container) if quantization else checkpoint


def _open_gguf(folder: Folder, shards: list[str]) -> Checkpoint:
    from effort.checkpoint import gguf  # whose library takes a while to import

    unpacked, raw, listed = gguf.open_files(folder, shards)
    checkpoint = _open(unpacked, shards, raw, str(folder.path / shards[0]), lambda: listed)
    return _with_precision(checkpoint, "GGUF")


def _with_precision(checkpoint: Checkpoint, container: str) -> Checkpoint:
    matrices = (checkpoint.weights.get(slot.name) for slot in layout.matrices(checkpoint.config))
    found = precision.measure(container, filter(None, matrices))
    if found is None:
        return checkpoint
    note = f"the source is quantized ({found}): the result can be no better than it"
    return replace(checkpoint, precision=found, notes=[*checkpoint.notes, note])


def _open(
    folder: Folder,
    shards: list[str],
    raw: configs.Config,
    where: str,
    list_weights: Callable[[], Listed | None],
    mistral_layout: bool = False,
) -> Checkpoint:
    """Check the config first, since listing the weights can take requests to the Hub."""

    def here(*weights: Weight) -> bool:
        return not any(folder.download_size(name) for weight in weights for name in weight.files)

    if mistral_layout or configs.is_built_in(raw):
        config = (configs.from_params if mistral_layout else configs.complete)(raw, where)
        settings.check({} if mistral_layout else raw, config, where)
        if (listed := list_weights()) is None:
            return Checkpoint(folder, shards, config, {}, [])
        given, notes = listed
        weights = names.match(config, given, mistral_layout)
        if config["tie_word_embeddings"] and layout.HEAD in weights:
            if are_tied(weights[layout.HEAD], weights[layout.EMBEDDINGS], here):
                del weights[layout.HEAD]
            else:
                config["tie_word_embeddings"] = False
        return Checkpoint(folder, shards, config, weights, notes)

    from effort.checkpoint import generic  # with mlx-lm, which is slow to import
    from effort.families.generic import blueprint

    drawn = blueprint.draw(raw, where)
    if (listed := list_weights()) is None:
        return Checkpoint(folder, shards, generic.unread(drawn, where), {}, [])
    given, notes = listed
    given = {name: weight.in_order() for name, weight in given.items()}
    config, weights, more_notes = generic.match(drawn, given, here, where)
    return Checkpoint(folder, shards, config, weights, notes + more_notes)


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
