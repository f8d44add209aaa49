"""What describes one of llama.cpp's architectures, and the settings that several share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from effort.checkpoint.gguf import rope
from effort.checkpoint.gguf.keys import NEEDED, Keys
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


class Key(NamedTuple):
    """The GGUF key that holds one setting of a config. `default` is llama.cpp's."""

    name: str
    kind: type = int
    default: Any = NEEDED


class Order(NamedTuple):
    """For each place along one axis of a GGUF tensor, its index in the checkpoint's tensor."""

    axis: int
    indices: np.ndarray


@dataclass(frozen=True)
class Architecture:
    """How llama.cpp stores and runs some model types, for reading files and for writing them.

    `keys` has the settings that a key holds as they are. `read` gives the others, from the file's
    keys, the settings so far and the tensors' names; those that llama.cpp has compiled in are among
    them, and a model that differs is not written. `write` gives any further keys.
    """

    families: tuple[str, ...]  # a file is read as the first, unless `read` says otherwise
    read: Callable[[Keys, Config, Collection[str]], Config] = lambda *_: {}
    keys: Mapping[str, Key] = field(default_factory=dict)
    renames: Mapping[str, str] = field(default_factory=dict)
    write: Callable[[Config], Config] | None = lambda _: {}  # None: it is only read
    order: Callable[[str, Config], Order | None] = lambda *_: None  # by a tensor's name in a layer
    pairs_neighbours: bool = False  # in rope, so that q's and k's rows are in another order
    norms_have_one_added: bool = False
    rotation: Callable[[Keys, int, rope.Factors], Config] = rope.parameters
    partial_rope: bool = False  # whether rope may leave some of a head's values alone
    scalings: tuple[str, ...] = ("linear", "yarn")  # of rope
    biases: bool = False
    any_head_size: bool = True
    by_layer: Collection[str] = ()  # the sizes that may be lists, which `read` then reads

    @property
    def modules(self) -> dict[str, str]:
        """A layer's, by llama.cpp's names."""
        return {**_MODULES, **self.renames}


def biases(names: Collection[str]) -> Config:
    return {
        "attention_bias": "blk.0.attn_q.bias" in names,
        "mlp_bias": "blk.0.ffn_up.bias" in names,
    }


def experts(count: str, width: str | None = None) -> dict[str, Key]:
    """The keys of a mixture of experts, given its config's names for their count and width."""
    found = {count: Key("expert_count"), "num_experts_per_tok": Key("expert_used_count")}
    return found | ({width: Key("expert_feed_forward_length")} if width else {})


def settings_in(keys: Keys, table: Mapping[str, Key]) -> Config:
    return {name: keys.get(*key) for name, key in table.items()}


def keys_for(settings: Config, table: Mapping[str, Key]) -> Config:
    given = {key: settings.get(name) for name, key in table.items()}
    return {key.name: key.kind(value) for key, value in given.items() if value is not None}


def layer_types(keys: Keys, common: Config, period: int) -> list[str]:
    """In each period the last layer sees every token, and the others a window."""
    key, count = "attention.sliding_window_pattern", common["num_hidden_layers"]
    if keys.is_list(key):
        slides = keys.each(key, count)
    else:
        period = keys.get(key, int, period)
        slides = [not period or (layer + 1) % period for layer in range(count)]
    return [SLIDING if slide else FULL for slide in slides]
