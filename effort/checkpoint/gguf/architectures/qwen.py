"""Qwen 2 to 3.5, dense and with experts."""

from __future__ import annotations

from collections.abc import Callable, Collection

import numpy as np

from effort.checkpoint import deferred
from effort.checkpoint.deferred import Deferred
from effort.checkpoint.gguf import rope
from effort.checkpoint.gguf.architectures.lineage import (
    ROLES,
    Lineage,
    biases,
    experts,
)
from effort.checkpoint.gguf.keys import Keys
from effort.families.config import FULL
from effort.families.values import Config
from effort.io.arrays import F32, Spec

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
_JOINED = {
    "attn_qkv_gate.weight": ("attn_qkv.weight", "attn_gate.weight"),
    "ssm_beta_alpha.weight": ("ssm_beta.weight", "ssm_alpha.weight"),
}


def _qwen2(keys: Keys, common: Config, names: Collection[str]) -> Config:
    return {"model_type": "qwen2"}


def _qwen3(keys: Keys, common: Config, names: Collection[str]) -> Config:
    return {"model_type": "qwen3", "attention_bias": biases(names)["attention_bias"]}


def _qwen_experts(keys: Keys) -> Config:
    size = keys.get("expert_feed_forward_length", int)
    every_layer = {"decoder_sparse_step": 1, "mlp_only_layers": []}
    return experts(keys, "num_experts") | {"moe_intermediate_size": size} | every_layer


def _qwen2_moe(keys: Keys, common: Config, names: Collection[str]) -> Config:
    shared = keys.get("expert_shared_feed_forward_length", int, common["intermediate_size"])
    own = {"shared_expert_intermediate_size": shared, "norm_topk_prob": False}
    return {"model_type": "qwen2_moe"} | _qwen_experts(keys) | own


def _qwen3_moe(keys: Keys, common: Config, names: Collection[str]) -> Config:
    return {"model_type": "qwen3_moe", "norm_topk_prob": True} | _qwen_experts(keys)


def _qwen35(keys: Keys, common: Config, names: Collection[str]) -> Config:
    count, listed = common["num_hidden_layers"], "attention.recurrent_layers"
    period = max(keys.get("full_attention_interval", int, 4), 1)
    linear = [(layer + 1) % period > 0 for layer in range(count)]
    if (
        listed in keys
        and list(map(bool, keys.each(listed, keys.get("block_count", int))))[:count] != linear
    ):
        raise keys.refusal(listed, "must follow full_attention_interval")
    heads, key_heads = (keys.get(f"ssm.{key}", int) for key in ("time_step_rank", "group_count"))
    if not heads or not key_heads or heads % key_heads:
        raise keys.refusal("ssm.time_step_rank", "must be a multiple of ssm.group_count")
    return {
        "model_type": "qwen3_5_text",
        "full_attention_interval": period,
        "layer_types": ["linear_attention" if each else FULL for each in linear],
        "linear_conv_kernel_dim": keys.get("ssm.conv_kernel", int),
        "linear_key_head_dim": keys.get("ssm.state_size", int),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": heads,
        "linear_value_head_dim": keys.get("ssm.inner_size", int) // heads,
    }


def _qwen35_moe(keys: Keys, common: Config, names: Collection[str]) -> Config:
    return (
        _qwen35(keys, common, names)
        | experts(keys, "num_experts")
        | {
            "model_type": "qwen3_5_moe_text",
            "moe_intermediate_size": keys.get("expert_feed_forward_length", int),
            "shared_expert_intermediate_size": keys.get("expert_shared_feed_forward_length", int),
        }
    )


def _partial_rotation(keys: Keys, head_size: int, divisors: np.ndarray | None) -> Config:
    keys.get("rope.dimension_sections", np.ndarray, None)  # they differ only for pictures
    rotated = keys.get("rope.dimension_count", int)
    if not 0 < rotated <= head_size:
        raise keys.refusal("rope.dimension_count", f"must be from 1 to {head_size}")
    return rope.parameters(keys, rotated, divisors) | {"partial_rotary_factor": rotated / head_size}


def _restore_linear(name: str, tensor: Deferred, config: Config) -> dict[str, Deferred]:
    """llama.cpp has every key head's first value head, then their second ones, and so on."""
    heads, key_heads = config["linear_num_value_heads"], config["linear_num_key_heads"]
    before_values = 2 * key_heads * config["linear_key_head_dim"]
    if name in _JOINED:
        values = heads * config["linear_value_head_dim"]
        halves = tensor.split([before_values + values if name.startswith("attn") else heads])
        pairs = zip(_JOINED[name], halves, strict=True)
        return {k: v for pair in pairs for k, v in _restore_linear(*pair, config).items()}

    def regrouped(x: Deferred, axis: int = 0) -> Deferred:
        apart = (*x.shape[:axis], heads // key_heads, key_heads, -1, *x.shape[axis + 1 :])
        return x.reshape(apart).swapaxes(axis, axis + 1).reshape(x.shape)

    if name in ("attn_qkv.weight", "ssm_conv1d.weight"):
        tensor = deferred.concatenate([tensor[:before_values], regrouped(tensor[before_values:])])
    elif name in ("attn_gate.weight", "ssm_alpha.weight", "ssm_beta.weight", "ssm_dt.bias"):
        tensor = regrouped(tensor)
    elif name == "ssm_out.weight":
        tensor = regrouped(tensor, 1)
    elif name == "ssm_a":
        tensor = Deferred(Spec(F32, tensor.shape), (regrouped(tensor).as_float32(),), _log_of_minus)
    return {name: tensor[:, None] if name == "ssm_conv1d.weight" else tensor}


def _log_of_minus(values: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):  # what is not finite is refused when it is stored
        return np.log(-values)


def _hybrid(finish: Callable[[Keys, Config, Collection[str]], Config]) -> Lineage:
    renames = _LINEAR_ATTENTION | _SHARED_EXPERT
    return Lineage(
        finish,
        renames,
        norms_have_one_added=True,
        rotation=_partial_rotation,
        restore=_restore_linear,
    )


LINEAGES = {
    "qwen2": Lineage(_qwen2),
    "qwen2moe": Lineage(_qwen2_moe, _SHARED_EXPERT),
    "qwen3": Lineage(_qwen3),
    "qwen3moe": Lineage(_qwen3_moe),
    "qwen35": _hybrid(_qwen35),
    "qwen35moe": _hybrid(_qwen35_moe),
}
