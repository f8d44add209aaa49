"""A GGUF file's tensors, with the names and values that they had before llama.cpp's converter."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from effort.checkpoint.deferred import Deferred
from effort.checkpoint.gguf.architectures import Lineage
from effort.checkpoint.gguf.header import TensorInfo
from effort.checkpoint.quantized.tensor import Quantized
from effort.checkpoint.weights import Tensor, Weight
from effort.errors import EffortError
from effort.families.values import Config
from effort.io.arrays import BF16, F16, F32, Spec
from effort.io.tensorfile import Stored

_PLAIN = {Type.F32: F32, Type.F16: F16, Type.BF16: BF16}
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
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
    listed: Mapping[str, TensorInfo], lineage: Lineage, config: Config
) -> tuple[dict[str, Weight], list[str]]:
    """By Hugging Face's names, and a note of what was left out."""
    found = {}
    for name, info in listed.items():
        if name.startswith(_OTHER_SENSES):
            continue
        tensor: Tensor = tensor_of(name, info)
        module = name.split(".")[-2] if "." in name else name
        if lineage.norms_have_one_added and name.endswith("norm.weight"):
            tensor = Deferred.of(tensor) - 1
        if module == "ffn_gate_inp_shexp" and len(info.shape) == 1:
            tensor = tensor.reshaped((1, *info.shape))
        heads = config[_ROTATED[module]] if lineage.pairs_neighbours and module in _ROTATED else 0
        weight = Weight(name, tensor, heads)
        if found.setdefault(_renamed(name, lineage.modules), weight) is not weight:
            raise EffortError(f"{name} is in the file under two names")
    return found, ["left out the vision and audio parts"] if len(found) < len(listed) else []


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
