"""Making the fused steps from a loaded model's modules. What it does not know, it refuses."""

from __future__ import annotations

from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import RotatingKVCache, make_prompt_cache

from effort.backends.metal.rotated import RotatedProduct
from effort.families.config import is_generic
from effort.runtime.metal.steps import (
    CannotFuse,
    FusedAttention,
    FusedExperts,
    FusedFeedForward,
    FusedProduct,
    Residual,
    RmsNorm,
    Span,
    UnfusedHead,
)
from effort.runtime.model.layers import BucketLinear
from effort.runtime.model.rope import GrowingAttention
from effort.runtime.model.styles import STYLES, WRAPPERS, Style

_ACTIVATIONS = {"silu": nn.silu, "gelu": nn.gelu, "gelu_tanh": nn.gelu_approx}


class FusedDecoder(NamedTuple):
    embed: Any
    embedding_scale: float
    attentions: list[FusedAttention]
    spans: list[Span]  # one after each attention
    logit_scale: float


def read(model: Any) -> FusedDecoder:
    top = model.graph if is_generic(model.config) else model
    top = top.language_model if _family(top) in WRAPPERS else top
    style = STYLES.get("llama" if top is model else _family(top))
    if (
        style is None
        or style.activation not in _ACTIVATIONS
        or style.norms[0] in (None, style.norms[2])  # not a norm before each step
        or style.score_cap(top.args)
        or style.logit_cap(top.args)
    ):
        raise CannotFuse(f"the Metal route does not know the layers of {model.model_type}")
    reader, body = _StepMaker(style, top.args), _known(top.model, "embed_tokens", "norm")
    attentions, feed_forwards = [], []
    for block, cache in zip(model.layers, make_prompt_cache(model), strict=True):
        window = body.sliding_window if getattr(block, "use_sliding", False) else None
        window = cache.max_size if isinstance(cache, RotatingKVCache) else window
        _known(block, "self_attn", "mlp", "block_sparse_moe", *filter(None, style.norms))
        attentions.append(reader.attention(block, getattr(block, "imposed_window", None) or window))
        feed_forwards.append(reader.feeding(block))
    head = reader.head(top.get("lm_head", body.embed_tokens.get("head")), body.norm)
    outputs, following = [a.output for a in attentions], [*(a.qkv for a in attentions[1:]), head]
    spans = list(map(Span, outputs, feed_forwards, following))
    scales = style.embedding_scale(top.args), style.logit_scale(top.args)
    return FusedDecoder(body.embed_tokens, scales[0], attentions, spans, scales[1])


def _family(module: Any) -> str:
    return type(module).__module__.rpartition(".")[2]


def _known(module: Any, *names: str) -> Any:
    """So that no part of a module is passed over."""
    for name, part in module.items():
        if isinstance(part, nn.Module | mx.array) and name not in names:
            raise CannotFuse(f"the Metal route has no step for its {name}")
    return module


def _setting(module: Any, *names: str) -> Any:
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)


def _without_rope(x: mx.array, offset: Any) -> mx.array:
    return x


class _StepMaker:
    def __init__(self, style: Style, args: Any) -> None:
        self._style, self._args = style, args

    def _norm(self, module: Any, dtype: mx.Dtype = mx.float32) -> RmsNorm:
        if "RMS" not in type(module).__name__:
            raise CannotFuse(f"the Metal route has no step for a {type(module).__name__}")
        weights = (module.weight + self._style.norm_offset).astype(dtype)
        mx.eval(weights)  # the model may run in another thread
        return RmsNorm(weights, float(module.eps))

    def _around(self, block: Any, step: int) -> tuple[RmsNorm, Residual]:
        before, after = self._style.norms[2 * step :][:2]
        scale = float(self._style.residual_scale(self._args))
        return self._norm(block[before]), Residual(
            self._norm(block[after]) if after else None, scale
        )

    def attention(self, block: Any, window: int | None) -> FusedAttention:
        names = "q_proj", "k_proj", "v_proj", "qkv_proj"
        module = _known(block.self_attn, *names, "o_proj", "q_norm", "k_norm", "rope")
        linears, (norm, residual) = (
            [module[n] for n in names if n in module],
            self._around(block, 0),
        )
        dtype = getattr(linears[-1], "dtype", None) or mx.float32
        qkv = FusedProduct(linears, norm, dtype=dtype)
        output = FusedProduct([module.o_proj], residual=residual)
        heads = _setting(module, "n_heads", "num_attention_heads", "num_heads")
        size = module.o_proj.projection.shape[1] // heads
        kv_heads = (sum(each.projection.shape[0] for each in linears) // size - heads) // 2
        head_norms = [self._norm(module[n], dtype) for n in ("q_norm", "k_norm") if n in module]
        if any(each.weights.shape != (size,) for each in head_norms):
            raise CannotFuse("the Metal route has no step for a norm across the heads")
        return FusedAttention(
            qkv, output, heads, kv_heads, size, module.scale, window, head_norms,
            module.rope if self._style.uses_rope(module) else _without_rope,
            module if isinstance(module, GrowingAttention) else None,
        )  # fmt: skip

    def feeding(self, block: Any) -> FusedFeedForward | FusedExperts:
        module = block.get("mlp", block.get("block_sparse_moe"))
        norm, residual = self._around(block, 1)
        if "switch_mlp" not in module:
            return self._feed_forward(module, norm, residual)
        router = _known(module, "switch_mlp", "gate", "router").get("gate", module.get("router"))
        picks = _setting(module, "top_k", "num_experts_per_tok") or router.top_k
        if type(router := router.get("layer", router)) is not nn.Linear:
            raise CannotFuse("an adapter wraps its router, or that is in buckets")
        experts = self._feed_forward(module.switch_mlp, None, None)
        return FusedExperts(
            norm, router, picks, self._style.softmax_of_all(self._args), experts, residual
        )

    def _feed_forward(
        self, module: Any, norm: RmsNorm | None, residual: Residual | None
    ) -> FusedFeedForward:
        names = "gate_proj", "up_proj", "gate_up_proj"
        _known(module, *names, "down_proj", "activation")  # which the style names
        linears = [module[name] for name in names if name in module]
        gated = self._style.activation == "silu" and len(linears) == 2
        return FusedFeedForward(
            FusedProduct(linears, norm, gated),
            FusedProduct([module.down_proj], residual=residual),
            None if gated else _ACTIVATIONS[self._style.activation],
        )

    def head(self, linear: Any, norm: Any) -> FusedProduct | UnfusedHead:
        plain = isinstance(linear, BucketLinear) and "bias" not in linear
        if plain and not isinstance(linear.projection.product, RotatedProduct):
            return UnfusedHead(linear, self._norm(norm))
        return FusedProduct([linear], self._norm(norm))
