"""Configs as their makers published them, and tiny random checkpoints that keep their options.

`published.jsonl` has each model's name on the Hub and its `config.json`, taken from public copies.
The vision and audio parts, the quantization and the notes on the file's origin are left out.
"""

import copy
import json
import re
from pathlib import Path

import transformers

from tests import models, tiny

_LINES = Path(__file__).with_suffix(".jsonl").read_text("utf-8").splitlines()
CONFIGS = {entry["name"]: entry["config"] for entry in map(json.loads, _LINES)}

# Each of these is cut down to its size. A head keeps its own, on which the rope's settings depend.
_AT_MOST = {
    r"vocab_size(_per_layer_input)?": 320,
    r"(\w+_)?intermediate_size(_mlp)?|block_ff_dim": 96,
    r"\w+_lora_rank|hidden_size_per_layer_input|laurel_rank|block_multiple_of": 32,
    r"num_experts|num_local_experts|n_routed_experts": 8,
    r"num_experts_per_tok|experts_per_token|top_k_experts|n_groups?": 2,
    r"linear_num_key_heads|sparse_num_index_heads": 2,
    r"linear_num_value_heads|index_n_heads|mamba_num_heads": 4,
    r"topk_group|first_k_dense_replace|num_dense_layers|num_global_key_value_heads": 1,
    r"(pad|bos|eos)_token_id": 1,
    r"max_position_embeddings|n_positions|n_ctx": 256,
    r"(sliding|attention)_window(_size)?|\w*chunk_size": 8,
    r"original_max_position_embeddings|floor_scale": 8,
    r"num_kv_shared_layers": 5,
}
_LAYERS = "num_hidden_layers", "n_layer"
_WIDTH = "hidden_size", "n_embd", "block_dim", "conv_dim"
_HEADS = "num_attention_heads", "n_head", "num_heads", "swa_num_attention_heads"
_KV_HEADS = "num_key_value_heads", "swa_num_key_value_heads"
# Sizes that must agree with others.
_TOGETHER = {
    "cohere2": {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1},
    "falcon_h1": {"mamba_n_heads": 2, "mamba_d_ssm": 256},
    "gpt_bigcode": {"n_inner": 96},
    "gpt_neox": {"intermediate_size": 768},
    "granitemoehybrid": {"mamba_n_heads": 8},
    "laguna": {"num_attention_heads_per_layer": [4, 6, 6, 6, 4, 6]},
    "mamba": {"intermediate_size": 128},
    "mimo_v2_flash": {"swa_num_key_value_heads": 4},
    # All experts: at a near tie, its state would carry another choice to every later token.
    "qwen3_next": {"num_experts_per_tok": 8},
    "recurrent_gemma": {"head_dim": 16, "lru_width": 64, "num_key_value_heads": 1},
}


def save(folder, name, tokens):
    """Write a tiny checkpoint whose config has the makers' keys. Returns transformers' logits."""
    config = shrunk(CONFIGS[name])
    if config["model_type"] == "gemma3n":  # whose vision part needs the package timm
        logits = _save_whole(folder, config["text_config"], tokens)
        models.edit_tensors(folder, _as_a_language_model)
    else:
        logits = _save_whole(folder, config, tokens)
    (folder / "config.json").write_text(json.dumps(config))
    return logits


def _save_whole(folder, config, tokens):
    kind = transformers.CONFIG_MAPPING[config["model_type"]]
    model = tiny.build(kind.from_dict(copy.deepcopy(config) | tiny.other_senses(kind)))
    _calm(model)
    model.save_pretrained(folder)
    return tiny.logits_of(folder, tokens)


def _calm(model):
    """Wide random layers magnify any rounding, and so does attention that sees only one token."""
    shrinking = (64 / model.config.get_text_config().hidden_size) ** 0.5
    for parameter in model.parameters():
        parameter.data *= shrinking if parameter.ndim > 1 else 1
    for module in model.modules():
        if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):  # as Gemma 3n's
            module.q_norm.weight.data *= module.head_dim**-0.5


def _as_a_language_model(tensors):
    for name in list(tensors):
        tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)


def shrunk(config):
    kind = transformers.CONFIG_MAPPING[config["model_type"]]
    whole = kind.from_dict(copy.deepcopy(config)).get_text_config()
    given = config.get("text_config", config)
    implied = {key: value for key, value in vars(whole).items() if _has_size(key)}
    text = implied | given
    layers = whole.num_hidden_layers
    # Enough of them to have one of each kind.
    kept = 10 if text.get("num_kv_shared_layers") or "attn_layer_offset" in text else 6
    sizes = dict.fromkeys(_LAYERS, kept) | _attention(text, given, whole)
    text = _cut(text, layers, kept) | {key: size for key, size in sizes.items() if key in text}
    text |= _TOGETHER.get(text.get("model_type"), {})
    return _cut(config, layers, kept) | {"text_config": text} if "text_config" in config else text


def _has_size(key):
    named = key in (*_LAYERS, *_WIDTH, *_HEADS, *_KV_HEADS)
    return named or re.fullmatch("vocab_size|intermediate_size|floor_scale", key)


def _attention(text, given, whole):
    heads = getattr(whole, "num_attention_heads", None)
    if not heads or "head_dim" in given or "kv_lora_rank" in given or "gemma" in whole.model_type:
        width, kept = 64, 4
    else:
        width, kept = 2 * whole.hidden_size // heads, 2
    shares = text.get("num_key_value_heads") not in (None, heads)
    sizes = dict.fromkeys(_WIDTH, width) | dict.fromkeys(_HEADS, kept)
    return sizes | dict.fromkeys(_KV_HEADS, kept // 2 if shares else kept)


def _cut(value, layers, kept, key=""):
    if isinstance(value, dict):
        return {name: _cut(each, layers, kept, name) for name, each in value.items()}
    if key == "hybrid_override_pattern":
        return value[:kept]
    if isinstance(value, list):
        each_layer = len(value) == layers and not key.endswith("_factor")
        return [_cut(each, layers, kept, key) for each in (value[:kept] if each_layer else value)]
    most = next((size for pattern, size in _AT_MOST.items() if re.fullmatch(pattern, key)), None)
    return min(value, most) if most and type(value) is int else value
