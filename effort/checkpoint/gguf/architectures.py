"""llama.cpp's architectures, each as the Hugging Face config and tensor names that it came from.

Where a file says nothing, a setting has the value that llama.cpp gives it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from effort.checkpoint.gguf import rope
from effort.checkpoint.gguf.keys import Keys
from effort.errors import EffortError
from effort.families.config import FULL, LIMITS, SLIDING
from effort.families.rope import TRAINED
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
_ROLES = ("gate", "up", "down")
_SHARED_EXPERT = {f"ffn_{role}_shexp": f"mlp.shared_expert.{role}_proj" for role in _ROLES} | {
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate"
}
_FOUR_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GPT_OSS = {f"ffn_{role}_exps": f"mlp.experts.{role}_proj" for role in _ROLES} | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.router",
    "attn_sinks.weight": "self_attn.sinks",
}


@dataclass(frozen=True)
class Lineage:
    """`finish` gives what the config needs beyond the settings that all share.

    It gets the keys, those settings, and the tensors' names.
    """

    finish: Callable[[Keys, Config, Collection[str]], Config]
    renames: Mapping[str, str] = field(default_factory=dict)
    pairs_neighbours: bool = False  # in rope, so that q's and k's rows are in another order
    norms_have_one_added: bool = False

    @property
    def modules(self) -> dict[str, str]:
        """A layer's, by llama.cpp's names."""
        return {**_MODULES, **self.renames}


def _llama(keys: Keys, common: Config, names: Collection[str]) -> Config:
    """Mistral and Mixtral too. Their files have no sliding window."""
    if keys.get("expert_count", int, 0):
        return {"model_type": "mixtral"} | _experts(keys, "num_local_experts")
    keys.get("expert_used_count", int, 0)
    return {"model_type": "llama"} | _biases(names)


def _biases(names: Collection[str]) -> Config:
    return {
        "attention_bias": "blk.0.attn_q.bias" in names,
        "mlp_bias": "blk.0.ffn_up.bias" in names,
    }


def _experts(keys: Keys, count_name: str) -> Config:
    used = keys.get("expert_used_count", int)
    return {count_name: keys.get("expert_count", int), "num_experts_per_tok": used}


def _mistral3(keys: Keys, common: Config, names: Collection[str]) -> Config:
    if not (beta := keys.get("attention.temperature_scale", float, 0.0)):
        return {"model_type": "mistral", "sliding_window": None}
    period = keys.get("rope.scaling.original_context_length", int)
    growing = common["rope_parameters"] | {"llama_4_scaling_beta": beta, TRAINED: period}
    return {"model_type": "ministral3", "rope_parameters": growing}


def _qwen2(keys: Keys, common: Config, names: Collection[str]) -> Config:
    return {"model_type": "qwen2"}


def _qwen3(keys: Keys, common: Config, names: Collection[str]) -> Config:
    return {"model_type": "qwen3", "attention_bias": _biases(names)["attention_bias"]}


def _qwen_experts(keys: Keys) -> Config:
    size = keys.get("expert_feed_forward_length", int)
    every_layer = {"decoder_sparse_step": 1, "mlp_only_layers": []}
    return _experts(keys, "num_experts") | {"moe_intermediate_size": size} | every_layer


def _qwen2_moe(keys: Keys, common: Config, names: Collection[str]) -> Config:
    shared = keys.get("expert_shared_feed_forward_length", int, common["intermediate_size"])
    own = {"shared_expert_intermediate_size": shared, "norm_topk_prob": False}
    return {"model_type": "qwen2_moe"} | _qwen_experts(keys) | own


def _qwen3_moe(keys: Keys, common: Config, names: Collection[str]) -> Config:
    return {"model_type": "qwen3_moe", "norm_topk_prob": True} | _qwen_experts(keys)


def _layer_types(keys: Keys, common: Config, period: int) -> list[str]:
    """In each period the last layer sees every token, and the others a window."""
    key, count = "attention.sliding_window_pattern", common["num_hidden_layers"]
    if keys.is_list(key):
        slides = keys.get(key, np.ndarray)
        if len(slides) != count:
            raise keys.refusal(key, f"must list {count} layers")
    else:
        period = keys.get(key, int, period)
        slides = [not period or (layer + 1) % period for layer in range(count)]
    return [SLIDING if slide else FULL for slide in slides]


def _gemma(keys: Keys, common: Config, names: Collection[str]) -> Config:
    return {"model_type": "gemma", "hidden_act": "gelu_pytorch_tanh"}


def _later_gemma(keys: Keys, common: Config, layers_of_27b: int) -> Config:
    """No key holds the queries' scale: the 27B models alone take it from the hidden size."""
    scalar = common["head_dim"]
    if common["num_hidden_layers"] == layers_of_27b:
        scalar = common["hidden_size"] // common["num_attention_heads"]
    return {"query_pre_attn_scalar": scalar, "hidden_activation": "gelu_pytorch_tanh"}


def _gemma2(keys: Keys, common: Config, names: Collection[str]) -> Config:
    keys.expect("rope.freq_base_swa", common["rope_parameters"]["rope_theta"])
    return _later_gemma(keys, common, 46) | {
        "model_type": "gemma2",
        "sliding_window": keys.get("attention.sliding_window", int, 4096),
        "layer_types": _layer_types(keys, common, 2),
        "attn_logit_softcapping": keys.get("attn_logit_softcapping", float, 50.0),
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 30.0),
    }


def _gemma3(keys: Keys, common: Config, names: Collection[str]) -> Config:
    window = keys.get("attention.sliding_window", int, 0)
    near = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", float, 1e4)}
    return _later_gemma(keys, common, 62) | {
        "model_type": "gemma3_text",
        "sliding_window": window or common["max_position_embeddings"],
        "layer_types": _layer_types(keys, common, 6 if window else 1),
        "rope_parameters": {FULL: common["rope_parameters"], SLIDING: near},
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0.0) or None,
    }


def _gpt_oss(keys: Keys, common: Config, names: Collection[str]) -> Config:
    keys.expect("rope.freq_base_swa", common["rope_parameters"]["rope_theta"])
    rotation = common["rope_parameters"]
    return _experts(keys, "num_local_experts") | {
        "model_type": "gpt_oss",
        "intermediate_size": keys.get("expert_feed_forward_length", int),
        "sliding_window": keys.get("attention.sliding_window", int),
        "layer_types": _layer_types(keys, common, 2),
        "rope_parameters": {"truncate": False} | rotation if "factor" in rotation else rotation,
    }


LINEAGES = {
    "llama": Lineage(_llama, pairs_neighbours=True),
    "mistral3": Lineage(_mistral3, pairs_neighbours=True),
    "qwen2": Lineage(_qwen2),
    "qwen2moe": Lineage(_qwen2_moe, _SHARED_EXPERT),
    "qwen3": Lineage(_qwen3),
    "qwen3moe": Lineage(_qwen3_moe),
    "gemma": Lineage(_gemma, norms_have_one_added=True),
    "gemma2": Lineage(_gemma2, _FOUR_NORMS, norms_have_one_added=True),
    "gemma3": Lineage(_gemma3, _FOUR_NORMS, norms_have_one_added=True),
    "gpt-oss": Lineage(_gpt_oss, _GPT_OSS),
}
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
    common: Config = {name: keys.get(key, int) for name, key in sizes.items()}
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
        "num_key_value_heads": keys.get("attention.head_count_kv", int, heads),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": rope.parameters(keys, head_size, divisors),
        "tie_word_embeddings": "output.weight" not in names,
    }
    found = common | lineage.finish(keys, common, names)
    if unknown := sorted(key for key in keys.unread if not key.startswith(_OTHER_SENSES)):
        raise keys.refusal(unknown[0], "that key is not supported")
    return found
