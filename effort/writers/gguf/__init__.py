"""A GGUF file that stock llama.cpp runs, laid out first and then filled in place."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from effort.checkpoint import Checkpoint
from effort.checkpoint.gguf.architectures.base import Order
from effort.checkpoint.gguf.tensors import Target
from effort.errors import EffortError
from effort.families import layout
from effort.families.layout import Slot
from effort.io import files
from effort.io.arrays import F32, U8, Spec, Tensors, cast
from effort.io.progress import Progress
from effort.io.tensorfile import Stored, as_bytes
from effort.quantize.codebooks import Unit
from effort.writers.card import provenance
from effort.writers.gguf.header import ALIGNMENT, Header, is_unit, padded, size_of


class GgufFile:
    """The `Container` of one GGUF file. Types have GGML's names, such as Q4_K.

    Without a `file_name`, the file is named after the model and its nearest type.
    """

    def __init__(
        self, checkpoint: Checkpoint, file_name: str | None = None, progress: Progress | None = None
    ) -> None:
        self._weights, self._file_name = checkpoint.weights, file_name
        source = provenance(checkpoint)
        self._model_name = source.name
        self._header = Header(checkpoint.folder, checkpoint.config, source, progress or Progress())
        head = layout.head_source(layout.layer_slots(checkpoint.config, 0))
        self.units = [_unit(each, head) for each in self._header.targets if is_unit(each)]
        self.fixed_bytes = len(self._header.encode({})) + sum(
            ALIGNMENT - 1 if is_unit(each) else padded(size_of(each, "F32"))
            for each in self._header.targets
        )
        self._places: dict[str, tuple[Stored, Order | None]] = {}  # by slot

    def file_name(self, types: Mapping[str, str]) -> str:
        return self._file_name or f"{self._model_name}-{self._header.nearest_type(types)}.gguf"

    def create(self, folder: Path, types: Mapping[str, str]) -> Path:
        path = folder / self.file_name(types)
        header, slots = self._header.encode(types), {unit.name: unit.slots for unit in self.units}
        folder.mkdir(parents=True, exist_ok=True)
        path.touch()
        with files.naming_errors(path), path.open("r+b") as file:
            if not header.startswith(file.read(len(header))):
                raise EffortError(f"{path} was begun with other settings: delete it")
            file.seek(0)
            offset = file.write(header)
            for target in self._header.targets:
                size = size_of(target, types[target.name] if is_unit(target) else "F32")
                for number, slot in enumerate(slots.get(target.name, ())):
                    spec = Spec(U8, (slot.shape[0], size // len(target.slots) // slot.shape[0]))
                    place = Stored(path, offset + number * spec.nbytes, spec)
                    self._places[slot.name] = place, target.order
                if not is_unit(target):
                    file.seek(offset)
                    weight = self._weights[target.slots[0].name]
                    values = cast(weight.read(), F32, weight.source_name)
                    file.write(as_bytes(target.convert(values)).data)
                offset += padded(size)
            file.truncate(offset)
        return path

    def put(self, slot: Slot, packed: Tensors) -> None:
        (place, order), blocks = self._places[slot.name], packed["blocks"].view(U8)
        place.write(blocks[order.indices] if order and order.axis == 0 else blocks)


def _unit(target: Target, head: Slot | None) -> Unit:
    slots = layout.with_head_matrix([head])[-1:] if head in target.slots else target.slots
    columns = target.order.indices if target.order and target.order.axis == 1 else None
    return Unit(target.name, tuple(slots), columns)
