"""Reading a `Decoder` from a loaded model's modules. What it does not know, it refuses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import RotatingKVCache, make_prompt_cache
from mlx_lm.tuner.lora import LoRALinear, LoRASwitchLinear

from effort.backends.cpu.layers import LANES
from effort.backends.cpu.layers.attention import HeadShape
from effort.backends.cpu.layers.functions import LOWEST
from effort.backends.cpu.layers.rows import DENSE_LANES, DENSE_STEP
from effort.families.config import is_generic
from effort.runtime.cpu.decoder import (
    Attention,
    Branch,
    Decoder,
    FeedForward,
    Linear,
    Mixture,
    Norm,
    Positions,
)
from effort.runtime.model.embeddings import Embeddings
from effort.runtime.model.layers import BucketLinear
from effort.runtime.model.lora import refuse_gradient
from effort.runtime.model.rope import GrowingAttention, Rope
from effort.runtime.model.styles import STYLES, WRAPPERS, Style


class NoProgram(Exception):
    """Why a model has to take mlx-lm's graph."""


class _Parts:
    """A module's children and arrays. Each must be taken, so that none is passed over."""

    def __init__(self, module: Any) -> None:
        self._left = {k: v for k, v in module.items() if isinstance(v, nn.Module | mx.array)}

    def take(self, *names: str | None) -> Any:
        """The first of these that the module has, or None."""
        return next((self._left.pop(name) for name in names if name in self._left), None)

    def take_all(self, *names: str) -> list[Any]:
        return [self._left.pop(name) for name in names if name in self._left]

    def finish(self) -> None:
        for name in self._left:
            raise NoProgram(f"the CPU's program has no step for its {name}")


def _setting(module: Any, *names: str) -> Any:
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)


def _family(module: Any) -> str:
    return type(module).__module__.rpartition(".")[2]


def _padded(values: Any, axes: int) -> np.ndarray:
    """In fp32, with its last `axes` axes in whole vectors."""
    array = np.array(mx.asarray(values).astype(mx.float32))
    sizes = [0] * (array.ndim - axes) + [-size % DENSE_LANES for size in array.shape[-axes:]]
    return np.ascontiguousarray(np.pad(array, [(0, size) for size in sizes]))


def _whole_vectors(width: int, lanes: int = LANES) -> None:
    if width % lanes:
        raise NoProgram(f"the CPU's program needs widths that are multiples of {lanes}")


def _linear(module: Any) -> Linear:
    if isinstance(module, LoRALinear | LoRASwitchLinear):
        refuse_gradient(module.lora_b)
        down, up = module.lora_a, module.lora_b * module.scale
        down, up = (each[None] if each.ndim == 2 else each.swapaxes(1, 2) for each in (down, up))
        _whole_vectors(down.shape[1], DENSE_STEP)
        return _linear(module.linear)._replace(adapter=(_padded(down, 1), _padded(up, 2)))
    weights: Any
    if isinstance(module, BucketLinear):
        weights, shape = module.projection, module.projection.shape
    elif type(module) is nn.Linear:
        weights, shape = _padded(module.weight.T[None], 1), module.weight.shape
        _whole_vectors(shape[1], DENSE_STEP)
    else:
        raise NoProgram(f"the CPU's program has no step for a {type(module).__name__}")
    bias = module.get("bias", module.get("biases_by_expert"))
    return Linear(
        shape[-2], shape[-1], weights, None if bias is None else _padded(mx.atleast_2d(bias), 1)
    )


def _norm(module: Any, width: int, style: Style) -> Norm:
    """Its weights span the row or one head, or have an axis for the heads."""
    if "weight" not in module or not any(
        kind in type(module).__name__ for kind in ("RMS", "Layer")
    ):
        raise NoProgram(f"the CPU's program has no step for a {type(module).__name__}")
    weights, biases = np.asarray(module.weight) + np.float32(style.norm_offset), None
    if "Layer" in type(module).__name__:
        biases = np.resize(np.asarray(module.get("bias", mx.zeros(1))), width)
    return Norm(weights.shape[-1], np.resize(weights, width), biases, float(module.eps))


class _Reader:
    def __init__(self, style: Style, args: Any) -> None:
        self._style, self._args, self.positions = style, args, list[Positions]()

    def branches(self, block: Any, window: int | None) -> list[Branch]:
        parts, names = _Parts(block), self._style.norms
        attention = self._attention(parts.take("self_attn", "attn"), window)
        feeding = parts.take("mlp", "block_sparse_moe")
        mixture = "switch_mlp" in feeding or "experts" in feeding
        feed_forward = self._mixture(feeding) if mixture else self._feed_forward(feeding)
        beside = getattr(block, "use_parallel_residual", names[0] and names[0] == names[2])
        width = attention.output.outputs
        norms = [
            None if m is None else _norm(m, width, self._style) for m in map(parts.take, names)
        ]
        parts.finish()
        return [
            Branch(norms[0], attention, norms[1]),
            Branch(norms[2], feed_forward, norms[3], bool(beside)),
        ]

    def _attention(self, module: Any, window: int | None) -> Attention:
        parts = _Parts(module)
        inputs = tuple(
            map(_linear, parts.take_all("q_proj", "k_proj", "v_proj", "qkv_proj", "c_attn"))
        )
        output = _linear(parts.take("o_proj", "c_proj"))
        heads = _setting(module, "n_heads", "num_attention_heads", "num_heads", "n_head")
        size, kv_width = (
            output.inputs // heads,
            (sum(e.outputs for e in inputs) - output.inputs) // 2,
        )
        _whole_vectors(size)
        norms = zip(parts.take_all("q_norm", "k_norm"), (output.inputs, kv_width), strict=False)
        sinks = parts.take("sinks")
        positions = self._positions(module, parts.take("rope"), size)
        parts.finish()
        if positions not in self.positions:
            self.positions.append(positions)
        return Attention(
            inputs,
            output,
            heads,
            kv_width // size,
            tuple(_norm(norm, width, self._style) for norm, width in norms),
            self.positions.index(positions),
            window,
            float(self._style.score_cap(self._args)),
            np.full(heads, LOWEST, np.float32) if sinks is None else np.array(sinks),
        )

    def _positions(self, module: Any, rope: Any, size: int) -> Positions:
        scale = float(_setting(module, "scale", "sm_scale") or size**-0.5)
        growth = (module.beta, module.period) if isinstance(module, GrowingAttention) else None
        if rope is None or type(rope).__name__ == "NoPE" or not self._style.uses_rope(module):
            return Positions(HeadShape(size), None, scale, growth)
        if not isinstance(rope, Rope):
            raise NoProgram(f"the CPU's program has no step for a {type(rope).__name__}")
        return Positions(HeadShape(size, rope.dims, rope.traditional), rope.rotation, scale, growth)

    def _feed_forward(self, module: Any) -> FeedForward:
        parts = _Parts(module)
        inputs = tuple(map(_linear, parts.take_all("gate_proj", "up_proj", "gate_up_proj", "c_fc")))
        output = _linear(parts.take("down_proj", "c_proj"))
        if inputs[0].outputs > output.inputs:  # the gates are followed by their values
            _whole_vectors(output.inputs)
        parts.take("activation")  # which the style names
        parts.finish()
        return FeedForward(inputs, output, self._style.activation)

    def _mixture(self, module: Any) -> Mixture:
        parts = _Parts(module)
        router, experts = parts.take("gate", "router"), parts.take("switch_mlp", "experts")
        shared = parts.take_all("shared_expert", "shared_expert_gate")
        parts.finish()
        return Mixture(
            _linear(router.get("layer", router)),
            self._args.num_experts_per_tok
            if "layer" in router
            else _setting(module, "top_k", "num_experts_per_tok"),
            self._style.softmax_of_all(self._args),
            self._feed_forward(experts),
            (self._feed_forward(shared[0]), _linear(shared[1])) if shared else None,
        )


def _windows(model: Any, body: Any) -> list[int | None]:
    found = []
    for block, cache in zip(model.layers, make_prompt_cache(model), strict=True):
        own = body.sliding_window if getattr(block, "use_sliding", False) else None
        own = cache.max_size if isinstance(cache, RotatingKVCache) else own
        found.append(getattr(block, "imposed_window", None) or own)
    return found


def _head(language_model: Any, table: Any) -> Callable[[Any], Any]:
    head = language_model.get("lm_head", table.get("head"))
    if isinstance(head, BucketLinear | Embeddings):
        return head
    if head is None and isinstance(table, Embeddings):
        return table.as_linear
    # An adapter's products are MLX's, which rounds by the count of rows.
    adapted = table.as_linear if head is None else head
    return lambda x: mx.concatenate([adapted(mx.array(row[None])) for row in x])


def read(model: Any) -> Decoder:
    top, family = (
        (model.graph, _family(model.graph)) if is_generic(model.config) else (model, "llama")
    )
    if family in WRAPPERS:
        top, family = top.language_model, _family(top.language_model)
    if family not in STYLES:
        raise NoProgram(f"the CPU's program does not know the layers of {model.model_type}")
    style, body, reader = STYLES[family], top.model, _Reader(STYLES[family], top.args)
    parts = _Parts(body)
    table, learned, norm = (
        parts.take(*n) for n in (("embed_tokens", "wte"), ("wpe",), ("norm", "ln_f"))
    )
    parts.finish()
    branches = [
        branch
        for block, window in zip(model.layers, _windows(model, body), strict=True)
        for branch in reader.branches(block, window)
    ]
    width, scale = norm.weight.size, np.float32(style.embedding_scale(top.args))
    _whole_vectors(width)

    def embed(tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
        values = np.asarray(table(mx.array(tokens))) * scale
        return values if learned is None else values + np.asarray(learned(mx.array(positions)))

    return Decoder(
        width,
        embed,
        branches,
        float(style.residual_scale(top.args)),
        reader.positions,
        _norm(norm, width, style),
        _head(top, table),
        style.logit_scale(top.args),
        style.logit_cap(top.args),
    )
