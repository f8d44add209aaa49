"""A decoder block in NumPy, for machines without a GPU.

There MLX's own attention runs on an unoptimised BLAS, and every hand-over between its thread and
the kernels' is a wait. The modules, the weights and the KV cache stay mlx-lm's.
"""

from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models import llama, qwen3

from effort.families.config import FAMILIES
from effort.runtime.model.layers import BucketLinear, on_gpu

_ATTENTIONS = (llama.Attention, qwen3.Attention)


class Rotations:
    """The cosines and sines of the positions in hand, worked out once for all the layers."""

    def __init__(self) -> None:
        self._key: tuple[object, ...] = ()

    def get(self, rope: Any, offset: Any, shape: tuple[int, ...]) -> np.ndarray:
        batch, _, length, size = shape
        key = (batch, length, np.asarray(offset).tolist())
        if key != self._key:
            # mlx-lm knows every kind of scaling, so it turns the unit vectors.
            units = np.zeros((batch, 1, length, size), np.float32)
            units[..., : size // 2] = 1
            self._key, self._turned = key, np.array(rope(mx.array(units), offset=offset))
        return self._turned


def _rotate(x: np.ndarray, turned: np.ndarray) -> np.ndarray:
    half = x.shape[-1] // 2
    a, b, cos, sin = x[..., :half], x[..., half:], turned[..., :half], turned[..., half:]
    return np.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


def _norm(module: Any, x: np.ndarray) -> np.ndarray:
    mean_square = np.einsum("...i,...i->...", x, x)[..., None] / x.shape[-1]
    return x / np.sqrt(mean_square + module.eps) * np.asarray(module.weight)


def _attend(q: np.ndarray, k: np.ndarray, v: np.ndarray, mask: Any) -> np.ndarray:
    """`q` is `[batch, heads, length, size]`, already scaled; `k` and `v` may have fewer heads."""
    batch, heads, length, size = q.shape
    scores = q.reshape(batch, k.shape[1], -1, size) @ k.swapaxes(-1, -2)
    if mask is not None:
        seen = k.shape[2]
        causal = isinstance(mask, str)
        allowed = np.tri(length, seen, seen - length, bool) if causal else np.asarray(mask)
        np.copyto(scores.reshape(batch, heads, length, seen), -1e30, where=~allowed)
    scores -= scores.max(axis=-1, keepdims=True)
    np.exp(scores, out=scores)
    return (scores @ v / scores.sum(axis=-1, keepdims=True)).reshape(q.shape)


def accelerate(model: Any) -> None:
    """On the CPU, give the blocks that are Llama's own their faster forms."""
    if on_gpu() or model.config["model_type"] not in FAMILIES:
        return
    rotations = Rotations()
    for block in model.layers:
        if type(block) is llama.TransformerBlock and type(block.self_attn) in _ATTENTIONS:
            block.__class__, block._rotations = HostBlock, rotations

    from effort.runtime.cpu import fused

    fused.fuse(model.model)


class HostBlock(llama.TransformerBlock):
    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        # A quantized cache needs mlx-lm's attention, and an adapter's layers need MLX's arrays.
        linears = [*self.self_attn.items(), *self.mlp.items()]
        adapted = any(type(m) is not BucketLinear for name, m in linears if name.endswith("_proj"))
        if adapted or hasattr(cache, "bits"):
            return super().__call__(x, mask, cache)
        h = np.asarray(x)
        h = h + self._attention(_norm(self.input_layernorm, h), mask, cache)
        return mx.array(h + self._feed_forward(_norm(self.post_attention_layernorm, h)))

    def _attention(self, x: np.ndarray, mask: Any, cache: Any) -> np.ndarray:
        module = self.self_attn
        shape = (*x.shape[:2], -1, self.args.head_dim)
        q, k, v = (module[f"{name}_proj"](x).reshape(shape).swapaxes(1, 2) for name in "qkv")
        if "q_norm" in module:
            q, k = _norm(module.q_norm, q), _norm(module.k_norm, k)
        turned = self._rotations.get(module.rope, 0 if cache is None else cache.offset, q.shape)
        q, k = _rotate(q, turned), _rotate(k, turned)
        if cache is not None:
            held = cache.update_and_fetch(mx.array(k), mx.array(v))
            mx.eval(held)
            k, v = map(np.asarray, held)
        mixed = _attend(q * module.scale, k, v, mask)
        return module.o_proj(mixed.swapaxes(1, 2).reshape(*x.shape[:2], -1))

    def _feed_forward(self, x: np.ndarray) -> np.ndarray:
        if "switch_mlp" in self.mlp:
            return np.asarray(self.mlp(mx.array(x)))
        gate = self.mlp.gate_proj(x)
        sigmoid = 0.5 + 0.5 * np.tanh(0.5 * gate)  # in a form that cannot overflow
        return self.mlp.down_proj(gate * sigmoid * self.mlp.up_proj(x))
