"""Gemma 1 to 4."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

from effort.checkpoint.gguf import rope
from effort.checkpoint.gguf.architectures.base import ROLES, Architecture, Key, layer_types
from effort.checkpoint.gguf.keys import Keys
from effort.errors import EffortError
from effort.families.config import FULL, SLIDING
from effort.families.values import Config

_FOUR_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_EXPERTS = {f"ffn_{role}_exps": f"experts.switch_glu.{role}_proj" for role in ROLES}
_GEMMA4 = _FOUR_NORMS | _EXPERTS | {
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate", "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm", "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj", "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}  # fmt: skip
_GEMMA2_KEYS = {
    "sliding_window": Key("attention.sliding_window", int, 4096),
    "attn_logit_softcapping": Key("attn_logit_softcapping", float, 50.0),
    "final_logit_softcapping": Key("final_logit_softcapping", float, 30.0),
}
_STILL = 1e20  # a frequency that is divided by more does not turn


def _gemma(keys: Keys, common: Config, names: Collection[str]) -> Config:
    return {"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True}


def _later_gemma(keys: Keys, common: Config, layers_of_27b: int) -> Config:
    """No key holds the queries' scale: the 27B models alone take it from the hidden size."""
    scalar = common["head_dim"]
    if common["num_hidden_layers"] == layers_of_27b:
        scalar = common["hidden_size"] // common["num_attention_heads"]
    return {"query_pre_attn_scalar": scalar, "hidden_activation": "gelu_pytorch_tanh"}


def _gemma2(keys: Keys, common: Config, names: Collection[str]) -> Config:
    keys.expect("rope.freq_base_swa", common["rope_parameters"]["rope_theta"])
    fixed = {"layer_types": layer_types(keys, common, 2), "tie_word_embeddings": True}
    return _later_gemma(keys, common, 46) | fixed


def _gemma3(keys: Keys, common: Config, names: Collection[str]) -> Config:
    window = keys.get("attention.sliding_window", int, 0)
    near = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", float, 1e4)}
    return _later_gemma(keys, common, 62) | {
        "sliding_window": window or common["max_position_embeddings"],
        "layer_types": layer_types(keys, common, 6 if window else 1),
        "rope_parameters": {FULL: common["rope_parameters"], SLIDING: near},
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0.0) or None,
    }


def _gemma3_keys(settings: Config) -> Config:
    near = settings["rope_parameters"][SLIDING]
    if near["rope_type"] != "default":
        raise EffortError(f"GGUF cannot express {near['rope_type']!r} rope in sliding layers")
    cap = settings.get("final_logit_softcapping")
    return {
        "attention.sliding_window": settings["sliding_window"],
        "rope.freq_base_swa": float(near["rope_theta"]),
    } | ({"final_logit_softcapping": float(cap)} if cap else {})


def _gemma4(keys: Keys, common: Config, names: Collection[str]) -> Config:
    """Sizes that the lists give beyond these are checked against the tensors' own shapes."""
    count, kinds = common["num_hidden_layers"], layer_types(keys, common, 6)
    heads = dict(zip(kinds, keys.each("attention.head_count_kv", count), strict=True))
    widths = keys.each("feed_forward_length", count)
    head_size = keys.get("attention.key_length_swa", int)
    keys.expect("attention.value_length_swa", head_size)
    keys.expect("rope.dimension_count_swa", head_size)
    near = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", float, 1e4)}
    lacking_values = (
        f"blk.{n}.attn_k.weight" in names and f"blk.{n}.attn_v.weight" not in names
        for n in range(count)
    )
    found = {
        "head_dim": head_size,
        "global_head_dim": common["head_dim"],
        "num_key_value_heads": heads.get(SLIDING, heads[kinds[0]]),
        "num_global_key_value_heads": heads.get(FULL),
        "attention_k_eq_v": any(lacking_values),
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", int, 0),
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", int),
        "vocab_size_per_layer_input": common["vocab_size"],
        "sliding_window": keys.get("attention.sliding_window", int),
        "layer_types": kinds,
        "rope_parameters": {FULL: common["rope_parameters"], SLIDING: near},
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 30.0),
    }
    if not keys.get("expert_count", int, 0):
        return found
    return found | {
        "enable_moe_block": True,
        "num_experts": keys.get("expert_count", int),
        "top_k_experts": keys.get("expert_used_count", int),
        "moe_intermediate_size": keys.get("expert_feed_forward_length", int),
    }


def _proportional(keys: Keys, head_size: int, factors: rope.Factors) -> Config:
    """Only the fastest frequencies turn."""
    found, divisors = rope.parameters(keys, head_size, {}), factors.get(rope.DIVISORS)
    if divisors is None or divisors.shape != (head_size // 2,) or found["rope_type"] != "default":
        raise EffortError(f"{keys.where}: rope needs {head_size // 2} rope_freqs, and no scaling")
    turning = int((divisors == 1).sum())
    if not (divisors[turning:] > _STILL).all():
        raise EffortError(f"{keys.where}: rope_freqs must keep the first frequencies, and no other")
    return found | {"rope_type": "proportional", "partial_rotary_factor": turning / len(divisors)}


_one_added = partial(Architecture, norms_have_one_added=True, scalings=("linear",))
ARCHITECTURES = {
    "gemma": _one_added(("gemma",), _gemma),
    "gemma2": _one_added(("gemma2",), _gemma2, _GEMMA2_KEYS, _FOUR_NORMS),
    "gemma3": _one_added(("gemma3_text", "gemma3"), _gemma3, {}, _FOUR_NORMS, _gemma3_keys),
    "gemma4": Architecture(
        ("gemma4_text",),
        _gemma4,
        renames=_GEMMA4,
        write=None,
        rotation=_proportional,
        by_layer=("feed_forward_length", "attention.head_count_kv"),
    ),
}
