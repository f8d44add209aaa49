"""The header of a GGUF file to be written: its keys, and the list of its tensors."""

from __future__ import annotations

import io
import math
from collections.abc import Mapping
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType

from effort.checkpoint.gguf import architectures, tensors
from effort.checkpoint.gguf.keys import Keys
from effort.checkpoint.gguf.tensors import Target
from effort.errors import EffortError
from effort.families import layout
from effort.families.config import FAMILIES, SLIDING, Config, windows
from effort.families.generic import manifest
from effort.io.arrays import F32
from effort.io.folders import Folder
from effort.io.progress import Progress
from effort.writers.card import Provenance
from effort.writers.gguf import tokenizer

ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT
# llama.cpp's names for whole files, with the bits per weight that its recipes usually come to.
_FILE_TYPES = {
    "Q2_K": 3.0, "Q3_K_S": 3.5, "Q3_K_M": 3.9, "IQ4_XS": 4.3, "Q4_K_S": 4.6, "Q4_K_M": 4.85,
    "Q5_K_S": 5.5, "Q5_K_M": 5.7, "Q6_K": 6.6, "Q8_0": 8.5, "F16": 16, "F32": 32,
}  # fmt: skip
_VALUE_TYPES = {
    int: GGUFValueType.UINT32, float: GGUFValueType.FLOAT32, bool: GGUFValueType.BOOL,
    str: GGUFValueType.STRING, list: GGUFValueType.ARRAY,
}  # fmt: skip
# What reading a file gives in another form than the source's config has.
_RESPELLED = ("model_type", "rope_parameters", "max_position_embeddings")


def is_unit(target: Target) -> bool:
    """Whether it takes a type of its own. Norms, routers and tiny matrices are always F32."""
    return target.slots[0].bucketed or target.slots[0].name in (layout.EMBEDDINGS, layout.HEAD)


def size_of(target: Target, kind: str) -> int:
    shape = gguf.quant_shape_to_byte_shape(target.shape, gguf.GGMLQuantizationType[kind])
    return math.prod(shape)


def padded(size: int) -> int:
    return size + -size % ALIGNMENT


class Header:
    """Making one reads no weights, and refuses a model that llama.cpp would not run as it is."""

    def __init__(
        self, folder: Folder, config: Config, source: Provenance, progress: Progress
    ) -> None:
        family = config["model_type"]
        if family not in architectures.WRITTEN:
            raise EffortError(
                f"GGUF cannot be written for the model type {family}, only for "
                f"{', '.join(architectures.WRITTEN)}: use `effort convert --format mlx`"
            )
        self._kind = architectures.WRITTEN[family]
        architecture = architectures.ARCHITECTURES[self._kind]
        settings, window = _settings(config)
        keys, self._factors = architectures.keys_for(architecture, settings)
        self.targets = tensors.targets(layout.slots(config), architecture, settings)

        names = {target.name for target in self.targets}
        as_run = architectures.config(
            architecture, Keys(keys, "", "the config"), config["vocab_size"], names, self._factors
        )
        for name, value in () if family in FAMILIES else as_run.items():
            if name not in _RESPELLED and settings.get(name, value) != value:
                raise EffortError(
                    f"GGUF cannot express {family} with {name} {settings[name]!r:.60}: "
                    f"llama.cpp would take {value!r:.60}. Use `effort convert --format mlx`"
                )
        context = keys["context_length"]
        if window and window < context and "layer_types" not in as_run:
            progress.warn(
                f"llama.cpp has no sliding_window for this model, so the file's context is the "
                f"window's {window} tokens, not {context}"
            )
            keys["context_length"] = window

        writer = gguf.GGUFWriter(None, self._kind)
        _add_provenance(writer, source)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in keys.items():
            value = value.tolist() if isinstance(value, np.ndarray) else value
            writer.add_key_value(f"{self._kind}.{key}", value, _VALUE_TYPES[type(value)])
        tokenizer.add_to(writer, folder, config, source.name, progress)
        self._keys = writer.kv_data[0]

    def nearest_type(self, types: Mapping[str, str]) -> str:
        """The name of llama.cpp's recipe whose size is nearest to that of these units."""
        units = [target for target in self.targets if target.name in types]
        weights = sum(math.prod(target.shape) for target in units)
        bits = 8 * sum(size_of(target, types[target.name]) for target in units) / (weights or 1)
        return min(_FILE_TYPES, key=lambda name: abs(_FILE_TYPES[name] - bits))

    def encode(self, types: Mapping[str, str], file_type: str | None = None) -> bytes:
        """All that comes before the data of `targets`, each of which is F32 unless in `types`.

        Its length is the same for any types.
        """
        writer = gguf.GGUFWriter(None, self._kind)
        writer.kv_data = [dict(self._keys)]
        name = file_type or self.nearest_type(types)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if name == "F32" else f"MOSTLY_{name}"])
        for name, values in self._factors.items():
            writer.add_tensor_info(name, values.shape, F32, 4 * len(values))
        for target in self.targets:
            kind = types.get(target.name, "F32")
            size = size_of(target, kind)
            writer.add_tensor_info(
                target.name, target.shape, F32, size, gguf.GGMLQuantizationType[kind]
            )

        # GGUFWriter would open the output itself, and takes only whole tensors.
        buffer: Any = io.BytesIO()
        writer.fout, writer.state = [buffer], gguf.WriterState.EMPTY
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
        except (OverflowError, UnicodeEncodeError) as error:
            raise EffortError(
                f"GGUF cannot hold a value of the config or tokenizer: {error}"
            ) from None
        writer.write_ti_data_to_file()
        writer.write_padding(buffer, buffer.tell())
        for values in self._factors.values():
            buffer.write(values.astype(F32).tobytes())
            writer.write_padding(buffer, buffer.tell())
        return buffer.getvalue()


def _add_provenance(writer: gguf.GGUFWriter, source: Provenance) -> None:
    stated = {
        "license": source.license,
        "license.name": source.license_name,
        "license.link": source.license_link,
    }
    if source.base_model:
        url = f"https://huggingface.co/{source.base_model}"
        owner, _, name = source.base_model.partition("/")
        writer.add_base_model_count(1)
        stated |= {"base_model.0.name": name, "base_model.0.organization": owner}
        stated |= {"base_model.0.repo_url": url, "source.repo_url": url}
    for key, text in stated.items():
        writer.add_string(f"general.{key}", text)  # which leaves out what is None


def _settings(config: Config) -> tuple[Config, int | None]:
    """The language model's settings with their defaults, and its sliding window if it has one."""
    if config["model_type"] in FAMILIES:
        return config, max(filter(None, windows(config)), default=None)
    tied = {"tie_word_embeddings": config["tie_word_embeddings"]}
    settings = manifest.of(config)["arguments"] | tied
    slides = SLIDING in (settings.get("layer_types") or [SLIDING])
    return settings, settings.get("sliding_window") if slides else None
