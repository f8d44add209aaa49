"""An MLX folder, as stock mlx-lm loads it: laid out first, and then filled a matrix at a time."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from effort.checkpoint import Checkpoint
from effort.families import companions, layout
from effort.families.layout import Slot
from effort.io import files, tensorfile
from effort.io.arrays import Spec, Tensors, cast
from effort.io.folders import Folder
from effort.io.tensorfile import DTYPES, Stored
from effort.quantize.codebooks import Unit
from effort.text import tokenizer_files
from effort.writers.mlx_graph import GROUPS, PARTS, StockModel

SHARD_BYTES = 8 << 30  # at the largest type; a shard of 4.5 bits has half of it
_TYPE = re.compile(r"Q([234568])G(32|64|128)")
# `tokenizer.json` has all of these. Given tekken's, transformers would pass over the template.
_REPEATED = ("vocab.json", "merges.txt", "tekken.json", *companions.VERSIONED)
_METADATA = {"format": "mlx"}

Setting = tuple[int, int]  # bits, and the size of a group


class MlxFolder:
    """A `Container` whose types are such as "Q4G64": 4 bits, in groups of 64 inputs.

    `scale_type`, "BF16" or "F16", is the type that mlx-lm will compute in. `notes` has what a
    person should know of how mlx-lm runs this model.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._weights = dict(checkpoint.weights)
        self._model = StockModel(checkpoint.config, checkpoint.folder.label)
        self._tokenizer = _tokenizer_files(checkpoint.folder)
        self._places: dict[Slot, dict[str, Stored]] = {}
        self.scale_type = "F16" if checkpoint.dtype == "f16" else "BF16"
        self.notes = self._model.notes
        self._packed = {
            name.removesuffix(".weight"): parameter
            for name, parameter in self._model.parameters.items()
            if parameter.is_quantized
        }
        self.units = [Unit(path, each.slots) for path, each in self._packed.items() if each.slots]
        self._largest = self._settings({unit.name: "Q8G32" for unit in self.units})
        self._shard_of = self._partition()
        self.fixed_bytes = self._most_fixed_bytes()

    def create(self, folder: Path, types: Mapping[str, str]) -> Path:
        settings = self._settings(types)
        places: dict[str, Stored] = {}
        folder.mkdir(parents=True, exist_ok=True)
        shards = self._shards(settings)
        for name, specs in shards.items():
            places |= tensorfile.reserve(folder / name, specs, _METADATA)
        for name, parameter in self._model.parameters.items():
            path = name.removesuffix(".weight")
            for number, slot in enumerate(parameter.slots):
                if path in self._packed:
                    self._places[slot] = {p: _one_of(places[f"{path}.{p}"], number) for p in PARTS}
                else:
                    stacked = parameter.shape != slot.shape
                    self._copy(slot, _one_of(places[name], number) if stacked else places[name])
        for name, data in self._small_files(settings, shards).items():
            (folder / name).parent.mkdir(exist_ok=True)
            files.write_atomically(folder / name, data)
        return folder

    def put(self, slot: Slot, packed: Tensors) -> None:
        """`packed` has `weight` as uint32, and the bits of `scales` and `biases` as uint16."""
        for part, place in self._places[slot].items():
            place.write(packed[part].view(place.spec.dtype))

    def _settings(self, types: Mapping[str, str]) -> dict[str, Setting]:
        """By module. One that the class loads and never runs is zeros, in the smallest type."""
        found = {}
        for path, parameter in self._packed.items():
            groups = [group for group in GROUPS if parameter.shape[-1] % group == 0]
            given = _TYPE.fullmatch(types[path] if parameter.slots else f"Q2G{groups[-1]}")
            if not given or int(given[2]) not in groups:
                raise ValueError(f"{path} cannot have the type {types[path]}")
            found[path] = int(given[1]), int(given[2])
        return found

    def _parts(self, path: str, settings: Mapping[str, Setting]) -> dict[str, Spec]:
        (bits, group), (*rows, columns) = settings[path], self._packed[path].shape
        scales = Spec(DTYPES[self.scale_type], (*rows, columns // group))
        codes = Spec(DTYPES["U32"], (*rows, columns * bits // 32))
        return dict(zip(PARTS, (codes, scales, scales), strict=True))

    def _specs(self, name: str, settings: Mapping[str, Setting]) -> dict[str, Spec]:
        """The tensors that store a parameter."""
        if (path := name.removesuffix(".weight")) in self._packed:
            return {f"{path}.{part}": spec for part, spec in self._parts(path, settings).items()}
        parameter, dtype = self._model.parameters[name], DTYPES[self.scale_type]
        if self._model.keeps_type(name) and parameter.slots:
            source = self._weights.get(parameter.slots[0].name)
            dtype = source.tensor.spec.dtype if source else DTYPES["F32"]
        return {name: Spec(dtype, parameter.shape)}

    def _partition(self) -> dict[str, str]:
        """Each parameter's shard. It is the same for all types, so the headers have a bound."""
        numbers, count, size = {}, 1, 0
        for name in self._model.parameters:
            added = sum(spec.nbytes for spec in self._specs(name, self._largest).values())
            if size and size + added > SHARD_BYTES:
                count, size = count + 1, 0
            numbers[name], size = count, size + added
        pattern = "model-{:05}-of-{:05}.safetensors" if count > 1 else "model.safetensors"
        return {name: pattern.format(number, count) for name, number in numbers.items()}

    def _shards(self, settings: Mapping[str, Setting]) -> dict[str, dict[str, Spec]]:
        shards: dict[str, dict[str, Spec]] = {}
        for name, shard in self._shard_of.items():
            shards.setdefault(shard, {}).update(self._specs(name, settings))
        # The widest types come first, so that every tensor is aligned.
        return {
            shard: dict(sorted(specs.items(), key=lambda item: -item[1].dtype.itemsize))
            for shard, specs in shards.items()
        }

    def _small_files(
        self, settings: Mapping[str, Setting], shards: Mapping[str, Mapping[str, Spec]]
    ) -> dict[str, bytes]:
        dtype = "bfloat16" if self.scale_type == "BF16" else "float16"
        config = self._model.config | {"dtype": dtype, "torch_dtype": dtype}
        if settings:
            weights: Counter[Setting] = Counter()
            for path, setting in settings.items():
                weights[setting] += math.prod(self._packed[path].shape)
            quantization = _entry(max(weights, key=weights.__getitem__)) | {"mode": "affine"}
            quantization |= {path: _entry(setting) for path, setting in settings.items()}
            config |= {"quantization": quantization, "quantization_config": quantization}
        return self._tokenizer | {
            tensorfile.INDEX: files.json_bytes(tensorfile.index_of(shards)),
            "config.json": files.json_bytes(config),
        }

    def _most_fixed_bytes(self) -> int:
        """Headers are longest at the largest type, and the config where groups have 3 digits."""
        shards = self._shards(self._largest)
        headers = sum(len(tensorfile.plain_header(specs, _METADATA)) for specs in shards.values())
        small = self._small_files(dict.fromkeys(self._packed, (8, 128)), shards)
        units = {unit.name: self._parts(unit.name, self._largest) for unit in self.units}
        return headers + sum(map(len, small.values())) + _data_bytes(shards) - _data_bytes(units)

    def _copy(self, slot: Slot, place: Stored) -> None:
        name = slot.name
        if name == layout.HEAD_MATRIX:
            name = layout.HEAD if layout.HEAD in self._weights else layout.EMBEDDINGS
        weight, done = self._weights[name], 0
        flat = place.reshaped((math.prod(place.spec.shape),))
        for values in weight.in_order().scan():
            values = cast(values.reshape(-1), place.spec.dtype, weight.source_name)
            flat.rows(done, done + len(values)).write(values)
            done += len(values)


def _tokenizer_files(folder: Folder) -> dict[str, bytes]:
    """With the chat templates and the generation settings."""
    written = tokenizer_files.read(folder).with_template()
    if name := companions.sentencepiece_name(folder):
        written.setdefault("tokenizer.model", written[name])
    repeated = _REPEATED if "tokenizer.json" in written else ()
    return {name: data for name, data in written.items() if name not in repeated}


def _entry(setting: Setting) -> dict[str, object]:
    return {"bits": setting[0], "group_size": setting[1]}


def _data_bytes(groups: Mapping[str, Mapping[str, Spec]]) -> int:
    return sum(spec.nbytes for specs in groups.values() for spec in specs.values())


def _one_of(stack: Stored, number: int) -> Stored:
    """An expert's matrix. A plain matrix is a stack of one."""
    matrix = stack.spec.shape[-2:]
    count = math.prod(stack.spec.shape[:-2])
    return stack.reshaped((count, *matrix)).rows(number, number + 1).reshaped(matrix)
