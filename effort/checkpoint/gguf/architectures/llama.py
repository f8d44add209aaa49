"""Llama, Mistral and Mixtral, and the families that differ from them by a setting or two."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from effort.checkpoint.gguf.architectures import base
from effort.checkpoint.gguf.architectures.base import ROLES, Architecture, Key, biases
from effort.checkpoint.gguf.keys import Keys
from effort.families import rope
from effort.families.values import Config

_EXPERTS = base.experts("num_local_experts")
_MULTIPLIERS = {
    "attention_multiplier": Key("attention.scale", float),
    "embedding_multiplier": Key("embedding_scale", float, 1.0),
    "residual_multiplier": Key("residual_scale", float, 1.0),
    "logits_scaling": Key("logit_scale", float),
}
_GRANITE_EXPERTS = {"ffn_gate_inp": "block_sparse_moe.router.layer"} | {
    f"ffn_{role}_exps": f"block_sparse_moe.switch_mlp.{role}_proj" for role in ROLES
}


def _llama(keys: Keys, common: Config, names: Collection[str]) -> Config:
    """Mistral and Mixtral too. Their files have no sliding window."""
    if keys.get("expert_count", int, 0):
        return {"model_type": "mixtral"} | base.settings_in(keys, _EXPERTS)
    return biases(names)


def _llama_keys(settings: Config) -> Config:
    return base.keys_for(settings, _EXPERTS) if settings["model_type"] == "mixtral" else {}


def _mistral3(keys: Keys, common: Config, names: Collection[str]) -> Config:
    if not (beta := keys.get("attention.temperature_scale", float, 0.0)):
        return {"model_type": "mistral", "sliding_window": None}
    period = keys.get("rope.scaling.original_context_length", int)
    growing = {"llama_4_scaling_beta": beta, rope.TRAINED: period}
    return {"rope_parameters": common["rope_parameters"] | growing}


def _mistral3_keys(settings: Config) -> Config:
    beta, period = rope.query_growth(rope.of_whole_heads(settings, "the config"))
    return {
        "attention.temperature_scale": beta,
        "rope.scaling.original_context_length": int(period),
    }


def _smollm3(keys: Keys, common: Config, names: Collection[str]) -> Config:
    count, key = common["num_hidden_layers"], "attention.rope_pattern"
    usual = [int((layer + 1) % 4 > 0) for layer in range(count)]
    return {"no_rope_layers": keys.each(key, count) if key in keys else usual} | biases(names)


def _granite(keys: Keys, common: Config, names: Collection[str]) -> Config:
    keys.expect("rope.scaling.finetuned", True)  # here, false switches rope off
    return biases(names)


def _phi3(keys: Keys, common: Config, names: Collection[str]) -> Config:
    trained = keys.get("rope.scaling.original_context_length", int, None)
    return {
        rope.TRAINED: trained or common["max_position_embeddings"],
        "sliding_window": keys.get("attention.sliding_window", int, 0) or None,
    }


_LLAMA = Architecture(
    ("llama", "mistral", "ministral", "mixtral"),
    _llama,
    write=_llama_keys,
    pairs_neighbours=True,
    scalings=("linear", "yarn", "llama3"),
    biases=True,
)
_GRANITE = Architecture(("granite",), _granite, _MULTIPLIERS, pairs_neighbours=True, biases=True)
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral3": replace(_LLAMA, families=("ministral3",), read=_mistral3, write=_mistral3_keys),
    "smollm3": Architecture(("smollm3",), _smollm3, pairs_neighbours=True),
    "granite": _GRANITE,
    "granitemoe": replace(
        _GRANITE, families=("granitemoe",), keys=_MULTIPLIERS | _EXPERTS, renames=_GRANITE_EXPERTS
    ),
    "phi3": Architecture(
        ("phi3",),
        _phi3,
        renames={"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
        write=lambda settings: {"attention.sliding_window": settings.get("sliding_window") or 0},
        partial_rope=True,
        scalings=("longrope",),
        any_head_size=False,
    ),
}
