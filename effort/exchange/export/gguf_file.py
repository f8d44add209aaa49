"""A GGUF file for llama.cpp. The gguf package makes the header; the data is streamed after it."""

import io
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from effort.errors import EffortError
from effort.exchange import streams
from effort.exchange.destination import Destination
from effort.exchange.export import gguf_rope, gguf_tokenizer
from effort.exchange.model import Model
from effort.families import layout
from effort.families.config import Config, expert_count, windows
from effort.families.layout import Slot
from effort.io.arrays import F16, F32, U8, Spec
from effort.io.progress import Progress


class Architecture(NamedTuple):
    """What llama.cpp's graph for a family does, and has a place for."""

    kind: gguf.MODEL_ARCH
    pairs_neighbours: bool = False  # in rope; the others pair a head's halves, as transformers does
    scalings: tuple[str, ...] = ("linear", "yarn")
    biases: bool = True
    any_head_size: bool = True


_LLAMA = Architecture(
    gguf.MODEL_ARCH.LLAMA, pairs_neighbours=True, scalings=("linear", "yarn", "llama3")
)
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "ministral": _LLAMA,
    "ministral3": _LLAMA._replace(kind=gguf.MODEL_ARCH.MISTRAL3),
    "mixtral": _LLAMA,
    "qwen2": Architecture(gguf.MODEL_ARCH.QWEN2, any_head_size=False),
    "qwen3": Architecture(gguf.MODEL_ARCH.QWEN3, biases=False),
}
_TYPES = {
    "f16": (Type.F16, gguf.LlamaFileType.MOSTLY_F16),
    "f32": (Type.F32, gguf.LlamaFileType.ALL_F32),
    "q8_0": (Type.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
_Q8_0_BLOCK = gguf.GGML_QUANT_SIZES[Type.Q8_0][0]
_Q8_0_LIMIT = 127 * 65504  # a block's scale is a half


def export(model: Model, dtype: str, out: Destination, progress: Progress) -> None:
    config = model.config
    architecture = _architecture(config)
    wanted, file_type = _TYPES[dtype]
    writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[architecture.kind])
    writer.add_name(model.folder.model_name.encode(errors="replace").decode())
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_dimensions(writer, config, progress)
    divisors = gguf_rope.add_to(writer, config, architecture.scalings)
    gguf_tokenizer.add_to(writer, model.folder, config, progress)

    count = config["num_hidden_layers"]
    parts: dict[str, list[streams.Stream]] = {f"layer {n + 1}/{count}": [] for n in range(count)}

    def add(part: list[streams.Stream], name: str, kind: Type, data: streams.Stream) -> None:
        writer.add_tensor_info(name, data.spec.shape, U8, data.spec.nbytes, kind)
        part += [data, streams.literal(bytes(-data.spec.nbytes % writer.data_alignment))]

    names, narrow = gguf.get_tensor_name_map(architecture.kind, count), []
    for layer, part in enumerate(parts.values()):
        if layer == 0 and divisors is not None:
            add(part, "rope_freqs.weight", Type.F32, streams.literal(divisors.tobytes()))
        for name, slots in _tensors(config, layer, names).items():
            shape = (len(slots), *slots[0].shape) if "_exps." in name else slots[0].shape
            kind = Type.F32 if len(shape) == 1 or "gate_inp" in name else wanted
            if kind == Type.Q8_0 and shape[-1] % _Q8_0_BLOCK:
                kind = Type.F16
                narrow.append(name)
            spec = Spec(U8, gguf.quant_shape_to_byte_shape(shape, kind))
            pieces = partial(_pieces, model, slots, kind, architecture.pairs_neighbours)
            add(part, name, kind, streams.Stream(spec, pieces))
    if narrow:
        progress.warn(
            f"{len(narrow)} tensors stay f16, such as {narrow[0]}: "
            f"q8_0 needs rows that are a multiple of {_Q8_0_BLOCK} long"
        )
    streams.write_file(out, _header(writer), parts, progress)


def _architecture(config: Config) -> Architecture:
    family = config["model_type"]
    if family not in ARCHITECTURES:
        raise EffortError(f"GGUF export does not know the model type {family}")
    architecture = ARCHITECTURES[family]
    biases = [slot for slot in layout.layer_slots(config, 0) if slot.name.endswith(".bias")]
    if biases and not architecture.biases:
        raise EffortError(f"GGUF cannot express {family} with the bias {biases[0].hf_name}")
    usual = config["head_dim"] * config["num_attention_heads"] == config["hidden_size"]
    if not usual and not architecture.any_head_size:
        raise EffortError(f"GGUF cannot express {family} with a head_dim other than size / heads")
    return architecture


def _add_dimensions(writer: gguf.GGUFWriter, config: Config, progress: Progress) -> None:
    context = config["max_position_embeddings"]
    window = min(size or context for size in windows(config))
    if window < context:
        progress.warn(
            f"llama.cpp has no sliding_window for this model, so the file's context is the "
            f"window's {window} tokens, not {context}"
        )
        context = window
    writer.add_context_length(context)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if experts := expert_count(config):
        writer.add_expert_count(experts)
        writer.add_expert_used_count(config["num_experts_per_tok"])


def _tensors(config: Config, layer: int, names: gguf.TensorNameMap) -> dict[str, list[Slot]]:
    """llama.cpp's names, each with its slot, or with the slots of the experts that it stacks."""
    tensors: dict[str, list[Slot]] = {}
    for slot in layout.layer_slots(config, layer):
        stacked = re.sub(r"\.experts\.[0-9]+\.", ".experts.", slot.hf_name)
        name = names.get_name(stacked, (".weight", ".bias"))
        if name is None:
            raise EffortError(f"GGUF has no name for {slot.hf_name}")
        tensors.setdefault(name, []).append(slot)
    return tensors


def _pieces(model: Model, slots: list[Slot], kind: Type, permute: bool) -> Iterator[np.ndarray]:
    for slot in slots:
        for piece in model.pieces(slot, F16 if kind == Type.F16 else F32):
            if permute and slot.rope_heads:
                halves = piece.reshape(slot.rope_heads, 2, -1, *piece.shape[1:])
                piece = halves.swapaxes(1, 2).reshape(piece.shape)
            if kind != Type.Q8_0:
                yield piece
            elif max(piece.max(), -piece.min()) > _Q8_0_LIMIT:
                raise EffortError(
                    f"{slot.hf_name} holds a value past q8_0's {_Q8_0_LIMIT}: use --dtype f32"
                )
            else:
                with np.errstate(all="ignore"):  # 1 / scale overflows where the scale rounds to 0
                    quantized = gguf.quantize(piece, kind)
                yield quantized


def _header(writer: gguf.GGUFWriter) -> bytes:
    """GGUFWriter would open the output itself, and takes only whole tensors."""
    buffer: Any = io.BytesIO()
    writer.fout, writer.state = [buffer], gguf.WriterState.EMPTY
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
    except (OverflowError, UnicodeEncodeError) as error:
        raise EffortError(f"GGUF cannot hold a value of the config or tokenizer: {error}") from None
    writer.write_ti_data_to_file()
    writer.write_padding(buffer, buffer.tell())
    return buffer.getvalue()
