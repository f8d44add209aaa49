"""Reading a source checkpoint: checked from its headers, then read a tensor at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from effort.checkpoint import discovery, names, pickles, precision, quantized, sifting
from effort.checkpoint.pickles import Pickled
from effort.checkpoint.precision import Precision
from effort.checkpoint.weights import Weight, are_tied, same_values
from effort.errors import EffortError
from effort.families import config as configs
from effort.families import layout, settings
from effort.io import files, gguf_names
from effort.io.arrays import F16, F32
from effort.io.folders import Folder
from effort.io.tensorfile import Stored
from effort.io.terminal import warn

Listed = tuple[dict[str, Weight], list[str]]  # weights by their plain names, and notes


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
        size = self.download_size(layers)
        if not size:
            self._warn_of_empty_matrices(layers)
            return self
        files.check_room((self.folder.path, size))
        for name in self._needed(layers):
            self.folder.fetch(name)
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
                f"unfinished download: {gguf_names.listing(empty)}. Unless the model is meant to "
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
        if _unlisted(folder, found.shards):
            return None
        tensors = list_tensors(folder, found.shards)
        return sifting.sift(quantization.decoded(tensors) if quantization else tensors)

    if found.config == "params.json" or configs.is_built_in(raw):
        mistral_layout = found.config == "params.json"
        checkpoint = _open_built_in(folder, found.shards, raw, str(path), listed, mistral_layout)
    else:
        checkpoint = _open_generic(folder, found.shards, raw, str(path), listed)
    if "adapter_config.json" in folder.names:
        checkpoint.notes.append("left out the LoRA adapter beside the weights: merge it to use it")
    return _with_precision(checkpoint, quantization.container) if quantization else checkpoint


def _open_gguf(folder: Folder, shards: list[str]) -> Checkpoint:
    from effort.checkpoint import gguf  # whose library takes a while to import

    opened, where = gguf.open_files(folder, shards), str(folder.path / shards[0])
    open_family = _open_built_in if configs.is_built_in(opened.raw_config) else _open_generic
    listed = opened.weights, opened.notes
    checkpoint = open_family(opened.folder, shards, opened.raw_config, where, lambda: listed)
    return _with_precision(checkpoint, "GGUF")


def _with_precision(checkpoint: Checkpoint, container: str) -> Checkpoint:
    matrices = (checkpoint.weights.get(slot.name) for slot in layout.matrices(checkpoint.config))
    found = precision.measure(container, filter(None, matrices))
    if found is None:
        return checkpoint
    note = f"the source is quantized ({found}): the result can be no better than it"
    return replace(checkpoint, precision=found, notes=[*checkpoint.notes, note])


def _open_built_in(
    folder: Folder,
    shards: list[str],
    raw: configs.Config,
    where: str,
    list_weights: Callable[[], Listed | None],
    mistral_layout: bool = False,
) -> Checkpoint:
    config = (configs.from_params if mistral_layout else configs.complete)(raw, where)
    settings.check({} if mistral_layout else raw, config, where)
    if (listed := list_weights()) is None:
        return Checkpoint(folder, shards, config, {}, [])
    given, notes = listed
    weights = names.match(config, given, mistral_layout)
    if config["tie_word_embeddings"] and layout.HEAD in weights:
        here = functools.partial(_here, folder)
        if are_tied(weights[layout.HEAD], weights[layout.EMBEDDINGS], here):
            del weights[layout.HEAD]
        else:
            config["tie_word_embeddings"] = False
    return Checkpoint(folder, shards, config, weights, notes)


def _open_generic(
    folder: Folder,
    shards: list[str],
    raw: configs.Config,
    where: str,
    list_weights: Callable[[], Listed | None],
) -> Checkpoint:
    from effort.checkpoint import generic  # with mlx-lm, which is slow to import
    from effort.families.generic import blueprint

    drawn = blueprint.draw(raw, where)
    if (listed := list_weights()) is None:
        return Checkpoint(folder, shards, generic.unread(drawn, where), {}, [])
    given, notes = listed
    given = {name: weight.in_order() for name, weight in given.items()}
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
