"""What a conversion will write, known from the config before any weight is read."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from effort import store
from effort.checkpoint import Checkpoint
from effort.checkpoint.weights import Weight
from effort.errors import EffortError
from effort.families import layout
from effort.families.config import FAMILIES, Config
from effort.families.layout import Slot
from effort.formats import Format
from effort.io import tensorfile
from effort.io.arrays import Allocate, Spec
from effort.io.progress import Progress
from effort.io.tensorfile import BLANK_DIGEST, Digest, Header

PIECE_BYTES = 16 << 20  # dense tables, such as the embeddings, go through in pieces of this size


@dataclass(frozen=True)
class Output:
    """One format's files in the output folder."""

    folder: Path
    config: Config
    format: Format
    core: bool

    @property
    def index_path(self) -> Path:
        return self.folder / store.index_name(self.format.name)

    @property
    def layers(self) -> range:
        return range(self.config["num_hidden_layers"])

    @property
    def settings(self) -> dict[str, Any]:
        return self.format.settings() | {
            "core": self.core,
            "encoder_revision": self.format.revision,
        }

    @property
    def bits(self) -> float:
        """Per weight of the layers' matrices."""
        slots = layout.matrices(self.config)
        size = sum(spec.nbytes for s in slots for spec in self.format.specs(*s.shape).values())
        return 8 * size / max(sum(math.prod(slot.shape) for slot in slots), 1)

    def shard_path(self, layer: int) -> Path:
        return self.folder / store.shard_name(self.format.name, layer, len(self.layers))

    def slots(self, layer: int) -> list[Slot]:
        """What the layer's shard holds."""
        found = layout.layer_slots(self.config, layer)
        return layout.with_head_matrix(found) if self.format.for_head() else found

    def format_of(self, slot: Slot) -> Format:
        return (slot.name == layout.HEAD_MATRIX and self.format.for_head()) or self.format

    @property
    def matrices(self) -> dict[Slot, Format]:
        return {s: self.format_of(s) for n in self.layers for s in self.slots(n) if s.bucketed}

    @functools.cached_property
    def ranked(self) -> dict[str, int]:
        return store.ranked(self.matrices)

    def dense_name(self, slot: Slot) -> str | None:
        """The name of a source slot's dense tensor, if it gets one."""
        if slot.bucketed:
            return f"{slot.name}.core" if self.core and slot.in_attention else None
        return None if slot.name == layout.HEAD and self.format.for_head() else slot.name

    def slot_specs(self, slot: Slot) -> dict[str, Spec]:
        parts = self.format_of(slot).specs(*slot.shape) if slot.bucketed else {}
        specs = {f"{slot.name}.{part}": spec for part, spec in parts.items()}
        if name := self.dense_name(slot):
            specs[name] = Spec(slot.dtype, slot.shape)
        return specs

    def specs(self, layer: int) -> dict[str, Spec]:
        return {n: spec for slot in self.slots(layer) for n, spec in self.slot_specs(slot).items()}

    def shard_metadata(self, source: str = BLANK_DIGEST) -> dict[str, str]:
        """What a shard was made from and how: enough to judge it with no index."""
        return store.shard_metadata(self.config, self.format.version, source, self.settings)

    def has_metadata(self, found: Mapping[str, str]) -> bool:
        blanks = {"checksum": BLANK_DIGEST, "source": BLANK_DIGEST}
        return (
            found.keys() >= blanks.keys() and {**found, **blanks} == self.shard_metadata() | blanks
        )

    def expects(self, header: Header, layer: int) -> bool:
        """Whether a shard's header is as this conversion would write it."""
        specs = {name: tensor.spec for name, tensor in header.tensors.items()}
        return self.has_metadata(header.metadata) and specs == self.specs(layer)

    def matrices_in(self, shards: Mapping[int, Header]) -> dict[Slot, Format]:
        """As the finished shards have them."""
        return self.matrices

    def shard_size(self, layer: int) -> int:
        return tensorfile.file_size(self.specs(layer), self.shard_metadata())


def check_shapes(checkpoint: Checkpoint, target: Output) -> None:
    if target.config["model_type"] not in FAMILIES and not target.format.any_family:
        raise EffortError(
            f"a {target.config['model_type']} converts only with --planes: {target.format.name} is "
            f"for {', '.join(FAMILIES)}"
        )
    for slot, fmt in target.matrices.items():
        weight = checkpoint.weights.get(slot.name)
        fmt.check_shape(
            slot.shape[0], slot.shape[1], weight.source_name if weight else slot.hf_name
        )


def warn_of_wasted_bits(checkpoint: Checkpoint, bits: float, progress: Progress) -> None:
    if (precision := checkpoint.precision) and bits > precision.bits:
        progress.warn(
            f"the output has {bits:.2f} bits per weight, and the source only {precision.bits:.2f}: "
            "more bits keep closer to the source, but bring back nothing that it has lost"
        )


class StoredPart(NamedTuple):
    """What is read at once: a matrix, a vector, or some rows of a dense table."""

    slot: Slot
    weight: Weight
    in_head: bool = False  # whether the logits come from it

    @property
    def nbytes(self) -> int:
        return self.weight.tensor.spec.nbytes

    def read(self, allocate: Allocate, fingerprint: Digest) -> Any:
        fingerprint.update(self.weight.tensor.spec.dtype.str.encode())
        return self.weight.read(allocate, fingerprint)


def pieces(checkpoint: Checkpoint, layer: int) -> Iterator[StoredPart]:
    slots = layout.layer_slots(checkpoint.config, layer)
    head = layout.head_source(slots)
    for slot in slots:
        weight = checkpoint.weights[slot.name]
        if len(slot.shape) > 1 and not slot.bucketed:
            rows = max(PIECE_BYTES // (2 * math.prod(slot.shape[1:])), 1)
            for start in range(0, slot.shape[0], rows):
                yield StoredPart(slot, weight.rows(start, start + rows), slot is head)
        else:
            yield StoredPart(slot, weight)
