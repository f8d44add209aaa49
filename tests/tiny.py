"""A tiny random model of any family that transformers has, made from the family's defaults."""

import copy
import re

import torch
import transformers

THETA = 700.0  # far from every default, so that a class that misses it is far off
SIZES = {
    r"(vocab_size|vocab_size_per_layer_input)": 320,
    r"((out_)?hidden_size|n_embd|d_model)": 64,
    r"(\w+_)?(intermediate_size|intermediate_size_mlp|ffn_hidden_size|ffn_dim|mlp_dim)": 96,
    r"(num_attention_heads|n_head|n_heads)": 4,
    r"(num_key_value_heads|kv_n_heads)": 2,
    r"(?!qk_head)(\w+_)?head_dim": 16,
    r"(\w+_lora_rank|hidden_size_per_layer_input|laurel_rank)": 32,
    r"(num_experts|num_local_experts|n_routed_experts|moe_num_experts)": 4,
    r"(num_experts_per_tok|moe_k|moe_topk|top_k_experts|num_experts_per_token)": 2,
    r"(n_group|topk_group)": 1,
    r"(max_position_embeddings|n_positions|max_seq_len|original_max_position_embeddings)": 256,
    r"(sliding_window|rotary_dim)": 8,
    r"(pad|bos)_token_id": 1,
    r"eos_token_id": 2,
    r"(first_k_dense_replace|num_dense_layers)": 1,
}
_NEEDED = ("head_dim", "num_key_value_heads", "n_routed_experts", "num_experts_per_tok")


def config_of(family, layers=4, **changes):
    """`changes` are to the language model's settings."""
    kind = transformers.CONFIG_MAPPING[family]
    usual = kind()
    text = usual.get_text_config()
    settings = _shrunk(text, layers) | changes
    if text is usual:
        return kind(**settings)
    tied = {key: changes[key] for key in changes if key == "tie_word_embeddings"}
    inner = {"text_config": settings | {"model_type": text.model_type}}
    return kind(**other_senses(kind) | inner | tied)


def other_senses(kind):
    """Tiny settings for the vision and audio parts of a class of config."""
    usual = kind() if "text_config" in kind.sub_configs else None
    return {
        name: _shrunk(part, part.num_hidden_layers if hasattr(part, "depths") else 1)
        | {"model_type": part.model_type}
        for name in kind.sub_configs
        if name != "text_config" and (part := getattr(usual, name, None)) is not None
    }


def _shrunk(config, layers):
    """Only what changes, so that transformers works out again what follows from it."""
    found = {}
    for key, value in config.to_dict().items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)
        is_set = (type(value) is int and value > 0) or (value and key == "intermediate_size")
        if size and (is_set or (value is None and key in _NEEDED)):
            found[key] = size
        elif key in ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth"):
            found[key] = layers
        elif key == "rope_parameters" and value:
            found[key] = _with_theta(copy.deepcopy(value))
    if "kv_lora_rank" in found:  # latent attention has as many keys as queries
        found["num_key_value_heads"] = found["num_attention_heads"]
    return found


def _with_theta(rope, theta=THETA):
    nested = [each for each in rope.values() if isinstance(each, dict)]
    for number, each in enumerate(nested or [rope]):
        each["rope_theta"] = theta * (1 + 9 * number)
    return rope


def _auto(config):
    text_only = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if text_only and config.get_text_config() is config:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


def build(config):
    """In bf16, with norms and biases as random as the rest, so that a swap of two shows."""
    torch.manual_seed(0)
    model = _auto(config).from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim <= 1:
            parameter.data += torch.randn_like(parameter) * 0.2
        elif "norm" not in name:
            parameter.data.normal_(0, 0.08)
    return model.to(torch.bfloat16).eval()


def logits_of(folder, tokens):
    """What transformers makes of a saved checkpoint, in fp32."""
    auto = _auto(transformers.AutoConfig.from_pretrained(folder))
    model = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return model(input_ids=torch.as_tensor(tokens), use_cache=False).logits.numpy()
