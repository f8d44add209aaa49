"""llama.cpp's architectures: a Hugging Face config from a GGUF file's keys, and back.

Where a file says nothing, a setting has the value that llama.cpp gives it.
"""

from __future__ import annotations

from collections.abc import Collection

from effort.checkpoint.gguf import rope
from effort.checkpoint.gguf.architectures import base, gemma, gpt_oss, llama, qwen
from effort.checkpoint.gguf.architectures.base import Architecture
from effort.checkpoint.gguf.keys import Keys
from effort.errors import EffortError
from effort.families.config import LIMITS
from effort.families.values import Config

ARCHITECTURES = (
    llama.ARCHITECTURES | qwen.ARCHITECTURES | gemma.ARCHITECTURES | gpt_oss.ARCHITECTURES
)
# By model type, the architecture that it is written as.
WRITTEN = {
    family: name for name, each in ARCHITECTURES.items() if each.write for family in each.families
}
_SIZES = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
# llama.cpp's converter copies these from any config that has them. With these values, or with any
# where none is listed, they mean nothing to an architecture that does not read them.
_IDLE: dict[str, tuple[int, ...]] = {
    "expert_count": (0,), "expert_used_count": (), "expert_feed_forward_length": (),
    "expert_shared_feed_forward_length": (0,), "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1), "expert_gating_func": (1,),  # softmax
    "attention.layer_norm_epsilon": (), "vocab_size": (),
}  # fmt: skip
_OTHER_SENSES = ("vision.", "audio.", "mm.")


def named(name: str, where: str) -> Architecture:
    if name not in ARCHITECTURES:
        raise EffortError(
            f"{where}: the GGUF architecture {name:.60} is not supported, only "
            f"{', '.join(ARCHITECTURES)}: convert the model's safetensors files"
        )
    return ARCHITECTURES[name]


def keys_for(architecture: Architecture, settings: Config) -> tuple[Config, rope.Factors]:
    """A model's keys, without the architecture's name before them, and its rope's tensors."""
    assert architecture.write
    head_size = settings["head_dim"]
    if not architecture.any_head_size and (
        head_size * settings["num_attention_heads"] != settings["hidden_size"]
    ):
        raise EffortError(
            f"GGUF cannot express {settings['model_type']} with a head_dim other than size / heads"
        )
    rotation, factors = rope.keys_for(settings, architecture.scalings, architecture.partial_rope)
    found = {key: settings.get(name) for name, key in _SIZES.items()} | {
        "vocab_size": settings["vocab_size"],
        "attention.head_count_kv": settings["num_key_value_heads"],
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": float(settings["rms_norm_eps"]),
    }
    found |= rotation | base.keys_for(settings, architecture.keys) | architecture.write(settings)
    return {key: value for key, value in found.items() if value is not None}, factors


def config(
    architecture: Architecture, keys: Keys, rows: int, names: Collection[str], factors: rope.Factors
) -> Config:
    """`keys` are the architecture's own, and `rows` those of the embeddings."""
    sizes = dict(_SIZES)
    if sizes["intermediate_size"] not in keys and "expert_feed_forward_length" in keys:
        sizes["intermediate_size"] = "expert_feed_forward_length"

    def size(key: str, *default: int) -> int:
        if key in architecture.by_layer and keys.is_list(key):
            return keys.each(key, keys.get("block_count", int) or 1)[0]
        return keys.get(key, int, *default)

    common: Config = {name: size(key) for name, key in sizes.items()}
    common["num_hidden_layers"] -= keys.get("nextn_predict_layers", int, 0)
    for name, key in sizes.items():
        if not 1 <= common[name] <= LIMITS[name]:
            raise keys.refusal(key, f"must be from 1 to the limit of {LIMITS[name]}")
    heads = common["num_attention_heads"]
    head_size = keys.get("attention.key_length", int, common["hidden_size"] // heads)
    keys.expect("attention.value_length", head_size)
    keys.expect("attention.causal", True)
    rotated = keys.get("rope.dimension_count", int) if architecture.partial_rope else head_size
    if architecture.partial_rope and not 0 < rotated <= head_size:
        raise keys.refusal("rope.dimension_count", f"must be from 1 to {head_size}")
    share = {"partial_rotary_factor": rotated / head_size} if architecture.partial_rope else {}
    common |= {
        "model_type": architecture.families[0],
        "vocab_size": rows,
        "head_dim": head_size,
        "num_key_value_heads": size("attention.head_count_kv", heads),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": architecture.rotation(keys, rotated, factors) | share,
        "tie_word_embeddings": "output.weight" not in names,
    }
    common |= base.settings_in(keys, architecture.keys)
    found = common | architecture.read(keys, common, names)
    for key in sorted(keys.unread & _IDLE.keys()):
        if _IDLE[key]:
            keys.expect(key, *_IDLE[key])
        keys.unread.discard(key)
    if unknown := sorted(key for key in keys.unread if not key.startswith(_OTHER_SENSES)):
        raise keys.refusal(unknown[0], "that key is not supported")
    return found
