"""Every text family that both transformers and mlx-lm know, made from transformers' defaults."""

import torch
from transformers.models.auto import modeling_auto

from effort.families.config import FAMILIES
from effort.families.generic import table
from tests import tiny

MOST_PARAMETERS = 200e6

# What makes a family's tiny model whole, where shrinking its defaults is not enough. Some of
# these are keys that mlx-lm needs, and that transformers neither reads nor writes.
_MROPE = {"rope_parameters": {"rope_theta": tiny.THETA, "mrope_section": [2, 3, 3]}}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
_LONG = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [3.0] * 8}
_LONG["original_max_position_embeddings"] = 8
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 8}
_HYBRID = {"layer_types": ["conv", "full_attention"] * 2}
SETTINGS: dict[str, dict] = {
    "bailing_hybrid": {
        "linear_num_heads": 4,
        "num_experts": 8,
        "n_group": 1,
        "group_norm_size": 1,
        "head_dim": 16,
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": tiny.THETA, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 96, "moe_top_k": 2, "hidden_size": 64},
    },
    "deepseek_v2": {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "gemma4_unified": {"hidden_size_per_layer_input": 0},
    "gemma4_unified_text": {"hidden_size_per_layer_input": 0},
    "gemma3n_text": {"num_kv_shared_layers": 5, "layers": 10},
    "gpt_neox": {"intermediate_size": 256},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {
        "num_experts_per_tok": 1,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 1,
    },
    "lfm2": _HYBRID,
    "lfm2_moe": _HYBRID,
    "lfm2_vl": _HYBRID,
    "llama4": {"num_experts_per_tok": 1},
    "llama4_text": {"num_experts_per_tok": 1},
    "longcat_flash": {"zero_expert_num": 2, "expert_ffn_hidden_size": 96, "qk_head_dim": 32}
    | {"zero_expert_type": "identity", "mla_scale_q_lora": True, "mla_scale_kv_lora": True},
    "mamba2": {"num_heads": 8, "n_groups": 1, "intermediate_size": 128},
    "mistral4": {"head_dim": 32},
    "phimoe": {"attention_bias": True, "lm_head_bias": True}
    | {"rope_parameters": _LONG | {"short_mscale": 1.4, "long_mscale": 1.4}},
    "qwen2_5_vl": _MROPE,
    "qwen2_vl": _MROPE,
    "qwen3_vl_moe": {"norm_topk_prob": True, "moe_intermediate_size": 80},
    "solar_open": {"first_k_dense_replace": 0, "intermediate_size": 96},
    "minicpm3": {"rope_parameters": _LONG},
    "exaone_moe": {"is_moe_layer": [False, True, True, True]},
    "recurrent_gemma": {"num_key_value_heads": 1, "lru_width": 64},
}


def families():
    """Gemma 3n's vision part needs the package timm. Its language model is `gemma3n_text`."""
    text = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    text = text | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return sorted(
        kind for kind in text.keys() - {"gemma3n"} if kind in FAMILIES or table.find(kind)
    )


def config_of(family, **changes):
    return tiny.config_of(family, **SETTINGS.get(family, {}) | changes)


def save(folder, family, tokens, **changes):
    """Write a tiny checkpoint, and return transformers' logits."""
    config = config_of(family, **changes)
    if not changes:
        with torch.device("meta"):  # a size that was not shrunk must not fill the memory
            assert tiny.build(config).num_parameters() < MOST_PARAMETERS
    tiny.build(config).save_pretrained(folder)
    return tiny.logits_of(folder, tokens)
