"""A GGUF file's tensors with a checkpoint's names and values, and a checkpoint's with GGUF's."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from effort.checkpoint.gguf.architectures.base import Architecture, Order
from effort.checkpoint.gguf.header import TensorInfo
from effort.checkpoint.lazy import LazyTensor
from effort.checkpoint.quantized.tensor import Quantized
from effort.checkpoint.weights import Listed, Tensor, Weight
from effort.errors import EffortError
from effort.families import layout
from effort.families.layout import Slot
from effort.families.values import Config
from effort.io.arrays import BF16, F16, F32, Shape, Spec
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
_JOINED = {
    "attn_qkv_gate.weight": ("attn_qkv.weight", "attn_gate.weight"),
    "ssm_beta_alpha.weight": ("ssm_beta.weight", "ssm_alpha.weight"),
}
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
    listed: Mapping[str, TensorInfo], architecture: Architecture, config: Config, blocks: int
) -> Listed:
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
            parts = _restored(rest, tensor, architecture, config)
        except (ValueError, IndexError):
            shape = list(info.shape)
            raise EffortError(f"{name:.100} has shape {shape}, unlike the file's keys") from None
        for part, restored in parts.items():
            weight = Weight(name, restored, _rotated_heads(part, architecture, config))
            key = _renamed(prefix + part, architecture.modules)
            if found.setdefault(key, weight) is not weight:
                raise EffortError(f"{name} is in the file under two names")
    return found, sorted(notes)


def _rotated_heads(name: str, architecture: Architecture, config: Config) -> int:
    key = _ROTATED.get(name.partition(".")[0]) if architecture.pairs_neighbours else None
    return config[key] if key else 0


def _restored(
    name: str, tensor: Tensor, architecture: Architecture, config: Config
) -> Mapping[str, Tensor]:
    """The inverse of `Target.convert`. `name` is without its layer, as are the results'."""
    shape, lazy = tensor.spec.shape, LazyTensor.of(tensor)
    if name == "ffn_gate_up_exps.weight":
        halves = lazy.split(2, axis=1)
        return dict(zip(("ffn_gate_exps.weight", "ffn_up_exps.weight"), halves, strict=True))
    if name in _JOINED and (first := architecture.order(_JOINED[name][0], config)):
        parts = zip(_JOINED[name], lazy.split([len(first.indices)]), strict=True)
        return {n: _restored(n, part, architecture, config)[n] for n, part in parts}
    if order := architecture.order(name, config):
        if shape[order.axis] != len(order.indices):
            raise ValueError
        back = np.argsort(order.indices)
        tensor = lazy = LazyTensor(lazy.spec, (lazy,), lambda x: x.take(back, order.axis))
    if name == "ffn_gate_inp_shexp.weight" and len(shape) == 1:
        tensor = tensor.reshaped((1, *shape))
    elif name == "ssm_conv1d.weight":  # by this shape, mlx-lm knows that the norms have one added
        tensor = lazy[..., None]
    elif name == "ssm_a":
        tensor = LazyTensor(Spec(F32, shape), (lazy.as_float32(),), _log_of_minus)
    elif architecture.norms_have_one_added and name.endswith("norm.weight"):
        tensor = lazy - 1
    return {name: tensor}


def _log_of_minus(values: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):  # what is not finite is refused when it is stored
        return np.log(-values)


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


@dataclass(frozen=True)
class Target:
    """A tensor of a GGUF file to be written: one slot, or a stack with a slot for each expert."""

    name: str
    slots: tuple[Slot, ...]
    shape: Shape
    order: Order | None = None
    adds_one: bool = False

    def convert(self, values: np.ndarray) -> np.ndarray:
        """A slot's values as llama.cpp wants them. With an `order` of rows, give it all rows."""
        if self.order:
            values = values.take(self.order.indices, self.order.axis)
        if self.name.endswith(".ssm_a"):
            return -np.exp(values)
        return values + 1 if self.adds_one else values


def targets(slots: list[Slot], architecture: Architecture, config: Config) -> list[Target]:
    """The tensors that hold these slots."""
    grouped: dict[str, list[Slot]] = {}
    modules = {theirs: ours for ours, theirs in architecture.modules.items()}
    for slot in slots:
        if slot.name.endswith(".bias") and not architecture.biases:
            family = config["model_type"]
            raise EffortError(f"GGUF cannot express {family} with the bias {slot.hf_name}")
        grouped.setdefault(_gguf_name(slot, modules), []).append(slot)
    found = []
    for name, group in grouped.items():
        rest, shape = re.sub(r"^blk\.[0-9]+\.", "", name), group[0].shape
        order = architecture.order(rest, config)
        if heads := _rotated_heads(rest, architecture, config):
            order = Order(0, np.arange(shape[0]).reshape(heads, 2, -1).swapaxes(1, 2).ravel())
        if "_exps." in name and group[0].bucketed:
            shape = (len(group), *shape)
        elif rest in ("ffn_gate_inp_shexp.weight", "ssm_conv1d.weight"):
            shape = shape[1:] if "shexp" in rest else shape[:2]
        adds_one = architecture.norms_have_one_added and name.endswith("norm.weight")
        found.append(Target(name, tuple(group), shape, order, adds_one))
    return found


def _gguf_name(slot: Slot, modules: Mapping[str, str]) -> str:
    """The inverse of `_renamed`. `modules` has llama.cpp's names, by the checkpoint's."""
    if slot.name in (layout.EMBEDDINGS, layout.HEAD):
        return "output.weight" if slot.name == layout.HEAD else "token_embd.weight"
    name = slot.hf_name.removeprefix("language_model.")
    if name == "model.norm.weight":
        return "output_norm.weight"
    if slot.bucketed:
        name = re.sub(r"\.experts\.[0-9]+", "", name.removesuffix(".weight")) + ".weight"
    rest = name.removeprefix(f"model.layers.{slot.layer}.")
    module, _, ending = rest.rpartition(".")
    mixtral = {f"block_sparse_moe.{w}": f"ffn_{role}_exps" for role, w in _MIXTRAL_NAMES.items()}
    known = {**modules, **mixtral, "block_sparse_moe.gate": "ffn_gate_inp"}
    if rest not in known and module not in known:
        raise EffortError(f"GGUF has no name for {slot.hf_name}")
    return f"blk.{slot.layer}.{known.get(rest) or f'{known[module]}.{ending}'}"
