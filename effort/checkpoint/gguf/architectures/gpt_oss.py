"""OpenAI's gpt-oss."""

from __future__ import annotations

from collections.abc import Collection

from effort.checkpoint.gguf.architectures.base import ROLES, Architecture, Key, experts, layer_types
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
    return {
        "layer_types": layer_types(keys, common, 2),
        "rope_parameters": {"truncate": False} | rotation if "factor" in rotation else rotation,
        "swiglu_limit": 7.0,
        "tie_word_embeddings": False,
    }


_KEYS = experts("num_local_experts", "intermediate_size") | {
    "sliding_window": Key("attention.sliding_window")
}
ARCHITECTURES = {"gpt-oss": Architecture(("gpt_oss",), _gpt_oss, _KEYS, _GPT_OSS, biases=True)}
