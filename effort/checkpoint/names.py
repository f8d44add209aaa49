"""Matching a checkpoint's tensors to the model's slots, whichever way they were saved."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from effort.checkpoint.weights import Weight
from effort.errors import EffortError
from effort.families import layout
from effort.families.config import Config, expert_count
from effort.io.arrays import Shape

_RENAMES = (
    (re.compile(r"^((language_)?model\.)*(?=(layers|embed_tokens|norm)\.)"), "model."),
    (re.compile(r"^((language_)?model\.)*(?=lm_head\.)"), ""),
    (re.compile(r"\.mlp\.(?=(gate|experts|switch_mlp)\.)"), ".block_sparse_moe."),
)
_LAYER = re.compile(r"(?:model\.)?layers\.([0-9]{1,9})\.")
_EXPERT = re.compile(r".*\.experts\.([0-9]{1,9})\.")
# Stacked over the experts: by transformers, and by mlx-lm.
_STACKS = {
    "experts.gate_up_proj": ("w1", "w3"), "experts.down_proj": ("w2",),
    "switch_mlp.gate_proj.weight": ("w1",), "switch_mlp.down_proj.weight": ("w2",),
    "switch_mlp.up_proj.weight": ("w3",),
}  # fmt: skip


def match(config: Config, given: Mapping[str, Weight], mistral_layout: bool) -> dict[str, Weight]:
    """Each slot's weight, and a tied model's stored head too."""
    found: dict[str, Weight] = {}
    for name, whole in given.items():
        for key, weight in _canonical(config, name, whole, mistral_layout).items():
            if found.setdefault(key, weight) is not weight:
                raise EffortError(
                    f"{weight.source_name} and {found[key].source_name} are the same tensor"
                )
    if config["tie_word_embeddings"] and "lm_head.weight" in found:  # either name may be saved
        found.setdefault("model.embed_tokens.weight", found["lm_head.weight"])
    _check_count(found, _LAYER, config["num_hidden_layers"], "layers")
    _check_count(found, _EXPERT, expert_count(config), "experts")

    weights = {}
    for slot in layout.slots(config | {"tie_word_embeddings": False}):
        key = slot.mistral_name if mistral_layout else slot.hf_name
        if key in found:
            weight = found.pop(key)
            check_shape(weight, slot.shape)
            heads = slot.rope_heads if mistral_layout else weight.interleaved_heads
            weights[slot.name] = replace(weight, interleaved_heads=heads)
        elif slot.name != layout.HEAD:
            raise EffortError(f"the checkpoint has no {key}")
        elif not config["tie_word_embeddings"]:
            raise EffortError(f"the checkpoint has no {key}, and its embeddings are not tied")
    for weight in found.values():
        raise EffortError(f"the bucket format has no place for the tensor {weight.source_name}")
    return weights


def _canonical(
    config: Config, name: str, weight: Weight, mistral_layout: bool
) -> dict[str, Weight]:
    if not mistral_layout:
        for pattern, replacement in _RENAMES:
            name = pattern.sub(replacement, name)
    layer, _, stack = name.partition(".block_sparse_moe.")
    if stack not in _STACKS or not expert_count(config):
        return {name: weight}

    hidden, inner = config["hidden_size"], config["intermediate_size"]
    parts = _STACKS[stack]
    rows, columns = (hidden, inner) if "w2" in parts else (inner, hidden)
    experts = expert_count(config)
    check_shape(weight, (experts, len(parts) * rows, columns))
    stacked = replace(weight, tensor=weight.tensor.reshaped((experts * len(parts) * rows, columns)))
    keys = [
        f"{layer}.block_sparse_moe.experts.{e}.{w}.weight" for e in range(experts) for w in parts
    ]
    return {key: stacked.rows(n * rows, (n + 1) * rows) for n, key in enumerate(keys)}


def _check_count(
    found: Mapping[str, Weight], pattern: re.Pattern[str], want: int, what: str
) -> None:
    have = max((int(m[1]) + 1 for name in found if (m := pattern.match(name))), default=want)
    if have != want:
        raise EffortError(f"the config says {want} {what}, but the checkpoint has {have}")


def check_shape(weight: Weight, want: Shape) -> None:
    have = weight.tensor.spec.shape
    if have != want:
        transposed = ": it is transposed" if have == want[:-2] + want[:-3:-1] else ""
        raise EffortError(
            f"{weight.source_name} has shape {list(have)}, but the config needs {list(want)}"
            + transposed
        )
