"""Qwen 2 to 3.5, dense and with experts."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from effort.checkpoint.gguf.architectures import base
from effort.checkpoint.gguf.architectures.base import ROLES, Architecture, Key, Order, biases
from effort.checkpoint.gguf.keys import Keys
from effort.families.config import FULL
from effort.families.values import Config

_SHARED_EXPERT = {f"ffn_{role}_shexp": f"mlp.shared_expert.{role}_proj" for role in ROLES} | {
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate"
}
_LINEAR_ATTENTION = {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv", "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a", "ssm_beta": "linear_attn.in_proj_b",
    "ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d", "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}  # fmt: skip
_EXPERTS = base.experts("num_experts", "moe_intermediate_size")
_SHARED_WIDTH = "expert_shared_feed_forward_length"
_WITH_SHARED = _EXPERTS | {"shared_expert_intermediate_size": Key(_SHARED_WIDTH, int, None)}
_EVERY_LAYER = {"decoder_sparse_step": 1, "mlp_only_layers": []}
_LINEAR_KEYS = {
    "linear_conv_kernel_dim": Key("ssm.conv_kernel"),
    "linear_key_head_dim": Key("ssm.state_size"),
    "linear_num_key_heads": Key("ssm.group_count"),
    "linear_num_value_heads": Key("ssm.time_step_rank"),
}


def _qwen3(keys: Keys, common: Config, names: Collection[str]) -> Config:
    return {"attention_bias": biases(names)["attention_bias"]}


def _qwen2_moe(keys: Keys, common: Config, names: Collection[str]) -> Config:
    shared = keys.get(_SHARED_WIDTH, int, common["intermediate_size"])
    return _EVERY_LAYER | {"shared_expert_intermediate_size": shared, "norm_topk_prob": False}


def _qwen3_moe(keys: Keys, common: Config, names: Collection[str]) -> Config:
    return _EVERY_LAYER | {"norm_topk_prob": True}


def _qwen35(keys: Keys, common: Config, names: Collection[str]) -> Config:
    count, listed = common["num_hidden_layers"], "attention.recurrent_layers"
    period = max(keys.get("full_attention_interval", int, 4), 1)
    linear = [(layer + 1) % period > 0 for layer in range(count)]
    if (
        listed in keys
        and list(map(bool, keys.each(listed, keys.get("block_count", int))))[:count] != linear
    ):
        raise keys.refusal(listed, "must follow full_attention_interval")
    heads, key_heads = common["linear_num_value_heads"], common["linear_num_key_heads"]
    if not heads or not key_heads or heads % key_heads:
        raise keys.refusal("ssm.time_step_rank", "must be a multiple of ssm.group_count")
    keys.get("rope.dimension_sections", np.ndarray, None)  # they differ only for pictures
    return {
        "full_attention_interval": period,
        "layer_types": ["linear_attention" if each else FULL for each in linear],
        "linear_value_head_dim": keys.get("ssm.inner_size", int) // heads,
    }


def _qwen35_keys(settings: Config) -> Config:
    pairs = int(settings["head_dim"] * settings["partial_rotary_factor"]) // 2
    return {
        "full_attention_interval": [*settings["layer_types"], FULL].index(FULL) + 1,
        "ssm.inner_size": settings["linear_num_value_heads"] * settings["linear_value_head_dim"],
        # The pairs go in turn to time, height and width, which in a text are one position.
        "rope.dimension_sections": np.array([(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0]),
    }


def _value_heads(name: str, settings: Config) -> Order | None:
    """llama.cpp has every key head's first value head, then their second ones, and so on."""
    heads, key_heads = settings["linear_num_value_heads"], settings["linear_num_key_heads"]

    def regrouped(size: int) -> np.ndarray:
        return np.arange(heads * size).reshape(key_heads, -1, size).swapaxes(0, 1).ravel()

    if name in ("ssm_alpha.weight", "ssm_beta.weight", "ssm_dt.bias", "ssm_a"):
        return Order(0, regrouped(1))
    if name in ("attn_gate.weight", "ssm_out.weight"):
        return Order(int(name == "ssm_out.weight"), regrouped(settings["linear_value_head_dim"]))
    if name in ("attn_qkv.weight", "ssm_conv1d.weight"):
        first = 2 * key_heads * settings["linear_key_head_dim"]  # after the queries and the keys
        return Order(0, np.r_[:first, first + regrouped(settings["linear_value_head_dim"])])
    return None


_QWEN35 = Architecture(
    ("qwen3_5_text", "qwen3_5"),
    _qwen35,
    _LINEAR_KEYS,
    _LINEAR_ATTENTION | _SHARED_EXPERT,
    _qwen35_keys,
    _value_heads,
    partial_rope=True,
)
ARCHITECTURES = {
    "qwen2": Architecture(("qwen2",), biases=True, any_head_size=False),
    "qwen2moe": Architecture(
        ("qwen2_moe",), _qwen2_moe, _WITH_SHARED, _SHARED_EXPERT, biases=True, any_head_size=False
    ),
    "qwen3": Architecture(("qwen3",), _qwen3),
    "qwen3moe": Architecture(("qwen3_moe",), _qwen3_moe, _EXPERTS),
    "qwen35": _QWEN35,
    "qwen35moe": replace(
        _QWEN35, families=("qwen3_5_moe_text", "qwen3_5_moe"), keys=_LINEAR_KEYS | _WITH_SHARED
    ),
}
