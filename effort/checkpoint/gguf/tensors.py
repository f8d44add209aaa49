"""A GGUF file's tensors, with the names and values that they had before llama.cpp's converter."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from effort.checkpoint.deferred import Deferred
from effort.checkpoint.gguf.architectures.lineage import Lineage
from effort.checkpoint.gguf.header import TensorInfo
from effort.checkpoint.quantized.tensor import Quantized
from effort.checkpoint.weights import Tensor, Weight
from effort.errors import EffortError
from effort.families.values import Config
from effort.io.arrays import BF16, F16, F32, Spec
from effort.io.tensorfile import Stored

_PLAIN = {Type.F32: F32, Type.F16: F16, Type.BF16: BF16}
_OUTER = {
    "token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}  # fmt: skip
_IN_LAYER = re.compile(r"blk\.([0-9]{1,9})\.(.*)")
_ONE_EXPERT = re.compile(r"ffn_(gate|down|up)\.([0-9]{1,9})")  # as Mixtral's first files have them
_MIXTRAL_NAMES = {"gate": "w1", "down": "w2", "up": "w3"}
_ROTATED = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}
_OTHER_SENSES = ("v.", "a.", "mm.")


@dataclass(frozen=True)
class GgmlBlocks:
    kind: Type
    blocks: Stored
    columns: int

    @property
    def name(self) -> str:
        return self.kind.name

    @property
    def parts(self) -> tuple[Stored, ...]:
        return (self.blocks,)

    def decode(self, first_row: int, out: np.ndarray) -> None:
        from effort.backends.cpu.unpacking import codebooks, ggml

        in_row = self.columns // gguf.GGML_QUANT_SIZES[self.kind][0]
        blocks = self.blocks.rows(first_row * in_row, (first_row + len(out)) * in_row).read()
        if self.name in ggml.TYPES:
            ggml.decode(self.name, blocks, out)
        elif self.name in codebooks.TYPES:
            library = getattr(gguf.quants, self.name)
            library.init_grid()
            codebooks.decode(self.name, blocks, np.ascontiguousarray(library.grid), out)
        else:
            with np.errstate(all="ignore"):  # the encoder refuses what is not finite
                out[...] = gguf.dequantize(blocks, self.kind).reshape(out.shape)


def tensor_of(name: str, info: TensorInfo) -> Stored | Quantized:
    if info.kind in _PLAIN:
        return replace(info.blocks, spec=Spec(_PLAIN[info.kind], info.shape))
    try:
        gguf.dequantize(np.zeros(info.blocks.spec.shape[1], np.uint8), info.kind)
    except NotImplementedError:
        raise EffortError(f"{name:.100} has the unsupported GGML type {info.kind.name}") from None
    return Quantized.of(GgmlBlocks(info.kind, info.blocks, info.shape[-1]), info.shape)


def weights(
    listed: Mapping[str, TensorInfo], lineage: Lineage, config: Config, blocks: int
) -> tuple[dict[str, Weight], list[str]]:
    """By Hugging Face's names, and notes of what was left out.

    Of the file's `blocks`, those past the model's layers only draft tokens.
    """
    found: dict[str, Weight] = {}
    notes = set()
    for name, info in listed.items():
        layer = _IN_LAYER.fullmatch(name)
        if name.startswith(_OTHER_SENSES):
            notes.add("left out the vision and audio parts")
            continue
        if layer and config["num_hidden_layers"] <= int(layer[1]) < blocks:
            notes.add("left out the layers that draft further tokens")
            continue
        tensor = tensor_of(name, info)
        prefix, rest = (f"blk.{layer[1]}.", layer[2]) if layer else ("", name)
        try:
            parts = _restored(rest, tensor, lineage, config)
        except (ValueError, IndexError):
            shape = list(info.shape)
            raise EffortError(f"{name:.100} has shape {shape}, unlike the file's keys") from None
        for part, restored in parts.items():
            rotated = _ROTATED.get(part.partition(".")[0]) if lineage.pairs_neighbours else None
            weight = Weight(name, restored, config[rotated] if rotated else 0)
            if found.setdefault(_renamed(prefix + part, lineage.modules), weight) is not weight:
                raise EffortError(f"{name} is in the file under two names")
    return found, sorted(notes)


def _restored(name: str, tensor: Tensor, lineage: Lineage, config: Config) -> Mapping[str, Tensor]:
    """`name` is without its layer, as are the results'."""
    shape = tensor.spec.shape
    if name == "ffn_gate_up_exps.weight":
        halves = Deferred.of(tensor).split(2, axis=1)
        return dict(zip(("ffn_gate_exps.weight", "ffn_up_exps.weight"), halves, strict=True))
    if name == "ffn_gate_inp_shexp.weight" and len(shape) == 1:
        return {name: tensor.reshaped((1, *shape))}
    if lineage.norms_have_one_added and name.endswith("norm.weight") and "ssm" not in name:
        return {name: Deferred.of(tensor) - 1}
    return lineage.restore(name, Deferred.of(tensor), config) if lineage.restore else {name: tensor}


def _renamed(name: str, modules: Mapping[str, str]) -> str:
    layer = _IN_LAYER.fullmatch(name)
    prefix, rest = (f"model.layers.{layer[1]}.", layer[2]) if layer else ("", name)
    known = modules if layer else _OUTER
    module, _, ending = rest.rpartition(".")
    if rest in known:
        return prefix + known[rest]
    if module in known:
        return f"{prefix}{known[module]}.{ending}"
    if layer and (expert := _ONE_EXPERT.fullmatch(module)):
        return f"{prefix}mlp.experts.{expert[2]}.{_MIXTRAL_NAMES[expert[1]]}.{ending}"
    raise EffortError(f"the bucket format has no place for the tensor {name:.100}")
