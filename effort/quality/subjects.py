"""Opens the models that `evaluate` is given, and finds the reference that they record."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from effort import store
from effort.checkpoint import Checkpoint, open_checkpoint
from effort.errors import EffortError
from effort.families import identity
from effort.io import files, sources
from effort.io.folders import Folder, PathLike
from effort.quality.inspection import file_bytes
from effort.quantize.divergence import open_model
from effort.store import Store, cache
from effort.writers import card

Origin = tuple[str, str | None]  # a checkpoint's path or Hub name, and its revision

_SHAPE = ("vocab_size", "hidden_size", "num_hidden_layers")


@dataclass(frozen=True)
class Subject:
    """A model to evaluate. `source` is that of a cached model."""

    name: str
    model: Checkpoint | Store
    source: Origin | None = None

    @property
    def format(self) -> str:
        if isinstance(self.model, Store):
            return self.model.kind
        return self.model.precision.name if self.model.precision else "unquantized"

    @property
    def size(self) -> int:
        """The bytes of the files that hold its weights."""
        if isinstance(self.model, Store):
            return file_bytes(self.model)
        return sum(self.model.folder.fetch(name).stat().st_size for name in self.model.shards)


def open_subject(name: PathLike, revision: str | None) -> Subject:
    """A source stands for its cached model, unless it is a quantized file to judge in itself."""
    if cache.find(name, revision):
        opened, source = store.open_store(name, revision), cache.for_source(name, revision).source
        recorded = opened.metadata["source"]
        is_source = files.expand(name).exists() or sources.is_repository(name)
        if not (is_source and "precision" in recorded):
            commit = recorded.get("revision") if sources.is_repository(source) else None
            return Subject(str(name), opened, (source, commit))
    return Subject(str(name), open_model(name, revision))


def open_reference(given: PathLike | None, subjects: Sequence[Subject]) -> Subject:
    """The checkpoint that is given, or else the one that the subjects record."""
    name, revision = (given, None) if given is not None else _common_origin(subjects)
    reference = open_checkpoint(sources.locate(name, revision))
    for subject in subjects:
        configs = subject.model.config, reference.config
        if isinstance(subject.model, Store):
            found = identity.difference(*configs, keys=())
        else:  # another program may have named, fused or left out tensors in its own way
            found = identity.stated_difference(*({key: c[key] for key in _SHAPE} for c in configs))
        if found:
            raise identity.different(subject.name, name, found)
    return Subject(str(name), reference.fetched())


def _common_origin(subjects: Sequence[Subject]) -> Origin:
    origins = list(filter(None, map(_origin, subjects)))
    names = sorted({name.casefold(): name for name, _ in origins}.values())
    if len(names) != 1:
        why = f"the models record {' and '.join(names)}" if names else "no source is recorded"
        raise EffortError(f"--reference is needed, since {why}: give the unquantized checkpoint")
    return origins[0]


def _origin(subject: Subject) -> Origin | None:
    """A file's own word counts only as a name on the Hub, never as a path."""
    model, revision = subject.model, None
    if subject.source:
        return subject.source
    if isinstance(model, Store):
        name, revision = map(model.metadata["source"].get, ("repository", "revision"))
        if "GGUF" in str(model.metadata["source"].get("precision")):
            return None  # the index does not say which of the repository's files it was
    else:
        name = _base_model(model)
    if not sources.is_repository(name):
        return None
    return name, revision if isinstance(revision, str) else None


def _base_model(checkpoint: Checkpoint) -> str:
    """What its model card or its GGUF keys say that it was quantized from."""
    if card.NAME in checkpoint.folder.names:
        checkpoint.folder.fetch(card.NAME)
    local = Folder(checkpoint.folder.path)
    local.repository = None  # or the answer would be its own name on the Hub
    if checkpoint.folder.gguf_parts:
        local.pick_gguf(checkpoint.folder.gguf_parts[0])
    return card.provenance(replace(checkpoint, folder=local)).base_model or ""
