"""The KV cache: how much memory it takes, and holding it in 16 bits where the model allows it."""

import math
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import ArraysCache, CacheList, ChunkedKVCache, KVCache, RotatingKVCache

from effort.families import layout
from effort.families.config import FAMILIES, Config, architecture
from effort.families.generic import tracing
from effort.runtime.model import skeleton

STEP = KVCache.step  # tokens by which a cache grows, and in the longest chunk of a prefill
PROBES = 8
FP16_MAX = float(np.finfo(np.float16).max)
MARGIN = 4  # for rope, which adds pairs and may scale them, and for what the probes miss


class _Part(NamedTuple):
    """Some arrays of a layer's cache."""

    per_token: float
    most_tokens: float = math.inf
    fixed: int = 0  # bytes of a recurrent state


class CacheSize:
    """The memory of one sequence's caches, for any family.

    The model's own code makes the caches, in a lazy pass that computes nothing, so sliding windows,
    shared and latent keys and recurrent states all count as they are.
    """

    def __init__(self, config: Config, fp16_layers: Container[int] = ()) -> None:
        arguments = architecture(config).arguments
        # DeepSeek V4.1 pools groups of tokens, so the pass must end with a whole group.
        tokens = math.lcm(2, *filter(None, arguments.get("compress_ratios") or ()))
        caches = tracing.trace(skeleton.build(config), arguments, [tokens])
        self._parts = [
            part._replace(per_token=part.per_token / 2) if layer in fp16_layers else part
            for layer, cache in enumerate(caches)
            for part in _parts(cache, tokens)
        ]

    def bytes_at(self, length: int) -> int:
        """The most that they take on the way to holding so many tokens."""
        room = math.ceil(length / STEP) * STEP
        return int(sum(p.fixed + p.per_token * min(room, p.most_tokens) for p in self._parts))


def _parts(cache: Any, tokens: int) -> Iterator[_Part]:
    """Of a cache that holds `tokens`. During a prefill, a window holds a chunk besides."""
    if cache is None or not cache.nbytes:
        return
    if isinstance(cache, CacheList):
        yield from (part for each in cache.caches for part in _parts(each, tokens))
    elif isinstance(cache, ArraysCache):
        yield _Part(0, fixed=cache.nbytes)
    elif isinstance(cache, RotatingKVCache):
        yield _Part(cache.nbytes / cache.keys.shape[2], cache.max_size - 1 + STEP)
    elif isinstance(cache, ChunkedKVCache):
        yield _Part(cache.nbytes / cache.keys.shape[2], cache.chunk_size + STEP)
    elif hasattr(cache, "window"):  # DeepSeek V4.1's: a window, and the pooled groups
        yield _Part(cache.window.nbytes / cache.window.shape[1], cache.window_size)
        yield _Part((cache.nbytes - cache.window.nbytes) / tokens)
    else:
        yield _Part(cache.nbytes / cache.keys.shape[2])


def may_narrow(config: Config) -> bool:
    """Whether the cache may be fp16: in the built-in families, but for Qwen2.

    Its keys' biases are so large that fp16 loses the differences between keys. Some of the other
    families, such as Gemma, are known to overflow it.
    """
    return config["model_type"] in FAMILIES and not any(
        slot.name.endswith("wk.bias") for slot in layout.layer_slots(config, 0)
    )


def narrowed_layers(model: Any) -> set[int]:
    halves = (any(isinstance(m, _HalfRope) for m in layer.modules()) for layer in model.layers)
    return {number for number, is_half in enumerate(halves) if is_half}


class _HalfRope(nn.Module):
    """Queries and keys pass through rope last, so this is where they become fp16."""

    def __init__(self, rope: nn.Module) -> None:
        super().__init__()
        self.wide = rope

    def __call__(self, x: mx.array, offset: Any = 0) -> mx.array:
        return self.wide(x, offset).astype(mx.float16)


def _fits_fp16(block: Any) -> mx.array:
    """Whether any input at all leaves the queries, keys and values in range.

    The layer norm gives a vector of length sqrt(in) times its weights. A matmul with random signs
    in its place measures each output's length, and an output is at most sqrt(in) times that.
    """
    attention, weights = block.self_attn, block.input_layernorm.weight
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (PROBES, weights.size))
    x = mx.array(signs.astype(np.float32)) * weights
    arrays = [attention[f"{name}_proj"](x) for name in "qkv"]
    arrays += [attention[name].weight for name in ("q_norm", "k_norm") if name in attention]
    peak = mx.stack([mx.abs(array).max() for array in arrays]).max()
    return peak * (MARGIN * math.sqrt(weights.size)) < FP16_MAX


def narrow(model: Any) -> None:
    """Let attention run in fp16 in each layer where it can. Everything else stays fp32."""
    if not may_narrow(model.config):
        return
    with model.dial.turned(1.0):
        verdicts = mx.stack([_fits_fp16(block) for block in model.layers])
    for block, fits in zip(model.layers, np.array(verdicts), strict=True):
        if fits:
            narrow_block(block)


def narrow_block(block: Any) -> None:
    block.self_attn.rope = _HalfRope(block.self_attn.rope)
    block.self_attn.v_proj.dtype = mx.float16
