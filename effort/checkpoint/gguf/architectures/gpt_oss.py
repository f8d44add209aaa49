"""OpenAI's gpt-oss."""

from __future__ import annotations

from collections.abc import Collection

from effort.checkpoint.gguf.architectures.lineage import (
    ROLES,
    Lineage,
    experts,
    layer_types,
)
from effort.checkpoint.gguf.keys import Keys
from effort.families.values import Config

_GPT_OSS = {f"ffn_{role}_exps": f"mlp.experts.{role}_proj" for role in ROLES} | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.router",
    "attn_sinks.weight": "self_attn.sinks",
}


def _gpt_oss(keys: Keys, common: Config, names: Collection[str]) -> Config:
    keys.expect("rope.freq_base_swa", common["rope_parameters"]["rope_theta"])
    rotation = common["rope_parameters"]
    return experts(keys, "num_local_experts") | {
        "model_type": "gpt_oss",
        "intermediate_size": keys.get("expert_feed_forward_length", int),
        "sliding_window": keys.get("attention.sliding_window", int),
        "layer_types": layer_types(keys, common, 2),
        "rope_parameters": {"truncate": False} | rotation if "factor" in rotation else rotation,
    }


LINEAGES = {"gpt-oss": Lineage(_gpt_oss, _GPT_OSS)}
