"""The KV cache on a GPU: 16 bits where the model allows it, and how much memory it takes."""

import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from effort.families import layout
from effort.families.config import FAMILIES, Config

PROBES = 8
FP16_MAX = float(np.finfo(np.float16).max)
MARGIN = 4  # for rope, which adds pairs and may scale them, and for what the probes miss


def may_narrow(config: Config) -> bool:
    """Only in the graphs that are our own, and not with the keys' biases that Qwen2 has.

    Those are so large that fp16 loses the differences between keys. Some of the other families,
    such as Gemma, are known to overflow it.
    """
    return config["model_type"] in FAMILIES and not any(
        slot.name.endswith("wk.bias") for slot in layout.layer_slots(config, 0)
    )


def bytes_per_token(config: Config) -> int:
    heads = config.get("num_attention_heads") or 1
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    values = 2 * (config.get("num_key_value_heads") or heads) * head_size
    return values * config["num_hidden_layers"] * (2 if may_narrow(config) else 4)


class _HalfRope(nn.Module):
    """Queries and keys pass through rope last, so this is where they become fp16."""

    def __init__(self, rope: nn.Module) -> None:
        super().__init__()
        self.wide = rope

    def __call__(self, x: mx.array, offset: Any = 0) -> mx.array:
        return self.wide(x, offset).astype(mx.float16)


def _fits_fp16(block: Any) -> mx.array:
    """Whether any input at all leaves the queries, keys and values in range.

    The layer norm gives a vector of length sqrt(in) times its weights. A product with random signs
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
