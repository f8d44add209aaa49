"""A tiny config for each family of the table, also those that transformers lacks."""

import json
import re

from effort.families.generic import table
from tests.families import defaults, published

_PUBLISHED = {config["model_type"]: config for config in published.CONFIGS.values()}
_ONLY_AS_PUBLISHED = ("gemma3n", "gemma4", "glm_moe_dsa", "llama4", "mimo_v2_flash")
_WRAPPED = {"lfm2-vl": "lfm2", "pixtral": "mistral", "prism_hadamard_qwen35": "qwen3_5_text"}
_MIXED = ["sliding_attention", "full_attention"] * 2
_CHANGES = {
    "llama4_text": {"num_local_experts": 16},
    "ministral": {"layer_types": _MIXED},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
}

_COMMON = {
    "vocab_size": 320, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "rms_norm_eps": 1e-5,
    "max_position_embeddings": 1024, "rope_theta": 1e4, "attention_bias": False,
    "sliding_window": 8, "num_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2,
    "moe_intermediate_size": 64, "n_shared_experts": 1, "num_shared_experts": 1,
    "norm_topk_prob": True, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1,
    "kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16,
    "v_head_dim": 16, "routed_scaling_factor": 1.0,
}  # fmt: skip
_LINEAR = {"layer_group_size": 2, "group_norm_size": 1}
_KIMI = {
    "num_experts_per_token": 2,
    "linear_attn_config": {"kda_layers": [1, 3], "full_attn_layers": [2, 4], "num_heads": 4}
    | {"head_dim": 16, "short_conv_kernel_size": 4},
    "model_max_length": 1024,
}
# By mlx-lm's module, what it needs besides.
_OWN = {
    "Klear": {"mlp_only_layers": [], "decoder_sparse_step": 1},
    "afm7": {"hidden_dim": 64, "num_layers": 4, "num_kv_reuse_layers": 2}
    | {"num_heads": 4, "num_kv_heads": 2},
    "baichuan_m1": {"sliding_window_layers": [1, 3], "conv_window": 2},
    "bailing_moe_linear": _LINEAR,
    "bailing_moe_v3": _LINEAR,
    "deepseek_v41": {"compress_ratios": [0, 2, 2, 1], "kv_source_layer_ids": [1, 3]}
    | {"index_source_layer_ids": [1, 3], "o_groups": 2, "o_lora_rank": 32, "head_dim": 32}
    | {"index_n_heads": 2, "index_head_dim": 32},
    "gear": {"layer_types": ["conv_mixer", *_MIXED[1:]]},
    "hunyuan": {"moe_topk": 2, "num_shared_expert": 1, "use_mixed_mlp_moe": True}
    | {"use_qk_norm": True, "use_cla": True, "cla_share_factor": 2}
    | {"rope_scaling": {"alpha": 1000.0, "factor": 1.0, "type": "dynamic"}},
    "iquestloopcoder": {"loop_window_size": 8},
    "kimi_k3": _KIMI,
    "kimi_linear": _KIMI | {"q_lora_rank": None, "sliding_window": None, "pad_token_id": 1},
    "lille-130m": {"block_size": 1024, "layer_norm_eps": 1e-5, "n_embd": 64, "n_head": 4}
    | {"n_kv_heads": 2, "n_layer": 2},
    "longcat_flash_ngram": {"ffn_hidden_size": 96, "moe_topk": 2, "expert_ffn_hidden_size": 64}
    | {"zero_expert_num": 2, "num_layers": 2, "ngram_vocab_size_ratio": 2}
    | {"mla_scale_q_lora": True, "mla_scale_kv_lora": True}
    | {"emb_split_num": 2, "emb_neighbor_num": 3},
    "minicpm": {"dim_model_base": 16, "scale_depth": 1.0, "scale_emb": 1.0},
    "nemotron-nas": {
        "block_configs": [
            {"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 1.0}},
            {"attention": {"no_op": True}, "ffn": {"ffn_mult": 1.0}},
        ] * 2,
    },
    "openelm": {"num_transformer_layers": 2, "model_dim": 64, "ffn_dim_divisor": 16}
    | {"num_query_heads": [2, 4], "num_kv_heads": [1, 2], "ffn_multipliers": [1.0, 2.0]},
    "phi3small": {"dense_attention_every_n_layers": 2, "ff_intermediate_size": 96}
    | {"gegelu_limit": 20.0, "layer_norm_epsilon": 1e-5},
    "phixtral": {"num_vocab": 320, "model_dim": 64, "num_heads": 4, "num_layers": 2}
    | {"rotary_dim": 8},
    "plamo": {"n_shared_head": 2},
    "plamo2": {"hidden_size_per_head": 16, "mamba_num_heads": 4, "mamba_d_state": 16},
    "plamo3": {"window_size": 8, "sliding_window_pattern": 2},
    "prism_hadamard_qwen35": {"tensor_namespace": "mlx-vlm-qwen3_5"},
    "qwen": {"kv_channels": 16, "num_key_value_heads": 4},
    "rwkv7": {"norm_eps": 1e-5} | {f"{x}_low_rank_dim": 16 for x in ("a", "v", "gate", "decay")},
    "spark2_5": {"layer_types": _MIXED}
    | {"rope_parameters": {kind: {"rope_theta": 1e4} for kind in _MIXED}},
    "youtu_llm": {"num_key_value_heads": 4},
}  # fmt: skip


def config_of(name):
    """As a `config.json`, with positions for 1,024 tokens."""
    text = json.dumps(_config_of(name))
    return json.loads(re.sub(r'("(max_position_embeddings|n_positions)": )256', r"\g<1>1024", text))


def _config_of(name):
    kind, _, variant = name.partition("/")
    family = table.families().get(name)
    if name in _ONLY_AS_PUBLISHED:
        return published.shrunk(_PUBLISHED[name])
    if inner := _WRAPPED.get(name, family and family.module == "mistral3" and family.reference):
        return _OWN.get(name, {}) | {"model_type": kind, "text_config": _config_of(inner)}
    if not family or (family.reference and name not in _OWN):
        made = defaults.config_of(kind, **_CHANGES.get(name, {}))
        config = json.loads(made.to_json_string(use_diff=False))
        return config | {"architectures": [variant]} if variant else config
    config = _COMMON | _OWN.get(family.module, {}) | {"model_type": name}
    return config | {"text_config": config} if name in ("kimi_k3", "kimi_vl") else config
