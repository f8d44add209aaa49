"""Llama, Mistral and Mixtral, and the families that differ from them by a setting or two."""

from __future__ import annotations

from collections.abc import Collection

from effort.checkpoint.gguf.architectures.lineage import (
    Lineage,
    biases,
    experts,
)
from effort.checkpoint.gguf.keys import Keys
from effort.families.rope import TRAINED
from effort.families.values import Config


def _llama(keys: Keys, common: Config, names: Collection[str]) -> Config:
    """Mistral and Mixtral too. Their files have no sliding window."""
    if keys.get("expert_count", int, 0):
        return {"model_type": "mixtral"} | experts(keys, "num_local_experts")
    keys.get("expert_used_count", int, 0)
    return {"model_type": "llama"} | biases(names)


def _mistral3(keys: Keys, common: Config, names: Collection[str]) -> Config:
    if not (beta := keys.get("attention.temperature_scale", float, 0.0)):
        return {"model_type": "mistral", "sliding_window": None}
    period = keys.get("rope.scaling.original_context_length", int)
    growing = common["rope_parameters"] | {"llama_4_scaling_beta": beta, TRAINED: period}
    return {"model_type": "ministral3", "rope_parameters": growing}


def _smollm3(keys: Keys, common: Config, names: Collection[str]) -> Config:
    count, key = common["num_hidden_layers"], "attention.rope_pattern"
    usual = [int((layer + 1) % 4 > 0) for layer in range(count)]
    rotated = keys.each(key, count) if key in keys else usual
    return {"model_type": "smollm3", "no_rope_layers": rotated} | biases(names)


LINEAGES = {
    "llama": Lineage(_llama, pairs_neighbours=True),
    "mistral3": Lineage(_mistral3, pairs_neighbours=True),
    "smollm3": Lineage(_smollm3, pairs_neighbours=True),
}
