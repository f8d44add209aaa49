"""llama.cpp's architectures, each as the Hugging Face config and tensor names that it came from.

Where a file says nothing, a setting has the value that llama.cpp gives it.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from effort.checkpoint import deferred as deferred
from effort.checkpoint.deferred import Deferred as Deferred
from effort.checkpoint.gguf import rope as rope
from effort.checkpoint.gguf.architectures import gemma, gpt_oss, llama, qwen
from effort.checkpoint.gguf.architectures.lineage import Lineage
from effort.checkpoint.gguf.keys import Keys
from effort.errors import EffortError
from effort.families.config import FULL as FULL
from effort.families.config import LIMITS
from effort.families.config import SLIDING as SLIDING
from effort.families.rope import TRAINED as TRAINED
from effort.families.values import Config
from effort.io.arrays import F32 as F32
from effort.io.arrays import Spec as Spec

LINEAGES = llama.LINEAGES | qwen.LINEAGES | gemma.LINEAGES | gpt_oss.LINEAGES
_OTHER_SENSES = ("vision.", "audio.", "mm.")


def lineage_of(name: str, where: str) -> Lineage:
    if name not in LINEAGES:
        raise EffortError(
            f"{where}: the GGUF architecture {name:.60} is not supported, only "
            f"{', '.join(LINEAGES)}: convert the model's safetensors files"
        )
    return LINEAGES[name]


def config(
    lineage: Lineage, keys: Keys, rows: int, names: Collection[str], divisors: np.ndarray | None
) -> Config:
    """`keys` are the architecture's own, and `rows` those of the embeddings."""
    sizes = {
        "num_hidden_layers": "block_count",
        "hidden_size": "embedding_length",
        "intermediate_size": "feed_forward_length",
        "num_attention_heads": "attention.head_count",
        "max_position_embeddings": "context_length",
    }
    if sizes["intermediate_size"] not in keys and "expert_feed_forward_length" in keys:
        sizes["intermediate_size"] = "expert_feed_forward_length"

    def size(key: str, *default: int) -> int:
        if key in lineage.by_layer and keys.is_list(key):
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
    keys.get("vocab_size", int, rows)
    common |= {
        "vocab_size": rows,
        "head_dim": head_size,
        "num_key_value_heads": size("attention.head_count_kv", heads),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": lineage.rotation(keys, head_size, divisors),
        "tie_word_embeddings": "output.weight" not in names,
    }
    found = common | lineage.finish(keys, common, names)
    if unknown := sorted(key for key in keys.unread if not key.startswith(_OTHER_SENSES)):
        raise keys.refusal(unknown[0], "that key is not supported")
    return found
