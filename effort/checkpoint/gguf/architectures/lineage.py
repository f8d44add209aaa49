"""What describes one of llama.cpp's architectures, and the settings that several share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from effort.checkpoint.deferred import Deferred
from effort.checkpoint.gguf import rope
from effort.checkpoint.gguf.keys import Keys
from effort.families.config import FULL, SLIDING
from effort.families.values import Config

_MODULES = {
    "attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm",
    "attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm",
    "ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate", "ffn_gate_exps": "mlp.switch_mlp.gate_proj",
    "ffn_up_exps": "mlp.switch_mlp.up_proj", "ffn_down_exps": "mlp.switch_mlp.down_proj",
}  # fmt: skip
ROLES = ("gate", "up", "down")


@dataclass(frozen=True)
class Lineage:
    """`finish` gives what the config needs beyond the settings that all share.

    It gets the keys, those settings, and the tensors' names. `restore` undoes what the converter
    did to a layer's tensor, given its name in the layer, and may give several in its place.
    """

    finish: Callable[[Keys, Config, Collection[str]], Config]
    renames: Mapping[str, str] = field(default_factory=dict)
    pairs_neighbours: bool = False  # in rope, so that q's and k's rows are in another order
    norms_have_one_added: bool = False
    rotation: Callable[[Keys, int, np.ndarray | None], Config] = rope.parameters
    restore: Callable[[str, Deferred, Config], dict[str, Deferred]] | None = None
    by_layer: Collection[str] = ()  # the sizes that may be lists, which `finish` then reads

    @property
    def modules(self) -> dict[str, str]:
        """A layer's, by llama.cpp's names."""
        return {**_MODULES, **self.renames}


def biases(names: Collection[str]) -> Config:
    return {
        "attention_bias": "blk.0.attn_q.bias" in names,
        "mlp_bias": "blk.0.ffn_up.bias" in names,
    }


def experts(keys: Keys, count_name: str) -> Config:
    used = keys.get("expert_used_count", int)
    return {count_name: keys.get("expert_count", int), "num_experts_per_tok": used}


def layer_types(keys: Keys, common: Config, period: int) -> list[str]:
    """In each period the last layer sees every token, and the others a window."""
    key, count = "attention.sliding_window_pattern", common["num_hidden_layers"]
    if keys.is_list(key):
        slides = keys.each(key, count)
    else:
        period = keys.get(key, int, period)
        slides = [not period or (layer + 1) % period for layer in range(count)]
    return [SLIDING if slide else FULL for slide in slides]
