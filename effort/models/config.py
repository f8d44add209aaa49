"""The model families, and their Hugging Face configs with every default filled in.

The defaults are data because importing transformers' config classes takes seconds. A test
holds them equal to transformers' own.
"""

import math
from dataclasses import dataclass
from typing import Any

from effort.errors import EffortError
from effort.formats import MAX_INPUTS

Config = dict[str, Any]


@dataclass(frozen=True)
class Family:
    architecture: str
    defaults: Config
    biased: tuple[str, ...] = ()  # the matrices that always have a bias
    bias_switches: bool = False  # whether `attention_bias` and `mlp_bias` count
    head_norms: bool = False


_COMMON: Config = {
    "vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": None, "head_dim": None, "hidden_act": "silu", "rms_norm_eps": 1e-6,
    "rope_theta": 1e4, "tie_word_embeddings": False, "initializer_range": 0.02, "use_cache": True,
    "attention_dropout": 0.0, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_LLAMA = _COMMON | {
    "intermediate_size": 11008, "max_position_embeddings": 2048, "pretraining_tp": 1,
    "attention_bias": False, "mlp_bias": False,
}  # fmt: skip
_MISTRAL = _COMMON | {
    "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
    "sliding_window": 4096,
}  # fmt: skip
_MIXTRAL = _MISTRAL | {
    "rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None, "num_local_experts": 8,
    "num_experts_per_tok": 2, "output_router_logits": False, "router_aux_loss_coef": 0.001,
    "router_jitter_noise": 0.0,
}  # fmt: skip
_QWEN2 = _COMMON | {
    "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
    "max_position_embeddings": 32768, "bos_token_id": None, "eos_token_id": None,
    "use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28,
}  # fmt: skip
_QWEN3 = _QWEN2 | {"head_dim": 128, "attention_bias": False}

FAMILIES = {
    "llama": Family("LlamaForCausalLM", _LLAMA, bias_switches=True),
    "mistral": Family("MistralForCausalLM", _MISTRAL),
    "mixtral": Family("MixtralForCausalLM", _MIXTRAL),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN2, biased=("wq", "wk", "wv")),
    "qwen3": Family("Qwen3ForCausalLM", _QWEN3, bias_switches=True, head_norms=True),
}
WRAPPERS = ("mistral3",)  # multimodal models, with the language model under `text_config`

LIMITS = {
    "num_hidden_layers": 1024,
    "num_local_experts": 256,
    "num_experts_per_tok": 256,
    "hidden_size": MAX_INPUTS,
    "intermediate_size": MAX_INPUTS,
    "num_attention_heads": 4096,
    "num_key_value_heads": 4096,
    "head_dim": 4096,
    "vocab_size": 1 << 22,
    "max_position_embeddings": 1 << 31,
    "sliding_window": 1 << 31,
    "max_window_layers": 1 << 31,
}
MAX_MATRICES = 65_536

# Local paths, pointers to code, and what describes only the source's files.
_DROPPED = (
    "_name_or_path", "name_or_path", "auto_map", "model_file", "custom_pipelines",
    "transformers_version", "torch_dtype", "dtype",
)  # fmt: skip

_FROM_PARAMS = {
    "dim": "hidden_size", "hidden_dim": "intermediate_size", "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads", "n_kv_heads": "num_key_value_heads", "head_dim": "head_dim",
    "norm_eps": "rms_norm_eps", "vocab_size": "vocab_size", "rope_theta": "rope_theta",
    "sliding_window": "sliding_window", "tied_embeddings": "tie_word_embeddings",
    "max_seq_len": "max_position_embeddings", "max_position_embeddings": "max_position_embeddings",
    "quantization": "quantization",
}  # fmt: skip


def family_of(config: Config) -> Family:
    return FAMILIES[config["model_type"]]


def expert_count(config: Config) -> int:
    """0 for a model without a router."""
    return config["num_local_experts"] if "num_local_experts" in family_of(config).defaults else 0


def from_params(params: Config, where: str) -> Config:
    """Mistral's own `params.json`, as a Hugging Face config."""
    for key in ("yarn", "llama_4_scaling", "use_scaled_rope"):
        if params.get(key):
            raise EffortError(f"{where} sets {key}: convert this model's Hugging Face files")
    for key in ("dim", "hidden_dim", "n_layers", "n_heads", "vocab_size"):
        if params.get(key) is None:
            raise EffortError(f"{where} has no {key}, so it is not in Mistral's layout")
    raw: Config = {"model_type": "mistral", "max_position_embeddings": 32768}
    raw |= {"sliding_window": None, "num_key_value_heads": None, "rms_norm_eps": 1e-5}
    raw |= {ours: params[key] for key, ours in _FROM_PARAMS.items() if params.get(key) is not None}
    if params.get("moe") is not None:
        moe = _mapping(params, "moe", where)
        raw |= {"model_type": "mixtral", "num_local_experts": moe.get("num_experts")}
        raw["num_experts_per_tok"] = moe.get("num_experts_per_tok")
    return complete(raw, where)


def complete(raw: Config, where: str) -> Config:
    """Check a config and fill it in. Completing a completed config changes nothing."""
    if raw.get("quantization_config") or raw.get("quantization"):
        raise EffortError(f"{where} describes quantized weights: use the full-precision checkpoint")
    if raw.get("model_type") in WRAPPERS:
        text = {"model_type": "mistral", **_mapping(raw, "text_config", where)}
        # A wrapper ties by default. A stored head that differs unties it again.
        tied = raw.get("tie_word_embeddings", True) or text.get("tie_word_embeddings", False)
        return complete(text | {"tie_word_embeddings": tied}, where)
    kind = raw.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise EffortError(
            f"{where}: the model type {kind!r} is not supported, only {', '.join(FAMILIES)}"
        )
    family = FAMILIES[kind]
    config = family.defaults | {key: value for key, value in raw.items() if key not in _DROPPED}
    config |= {"architectures": [family.architecture], **_rope(raw, family, where)}
    _check_values(config, family, where)
    heads = config["num_attention_heads"]
    config["num_key_value_heads"] = config["num_key_value_heads"] or heads
    config["head_dim"] = config["head_dim"] or config["hidden_size"] // heads
    if "use_sliding_window" in family.defaults:
        _fill_windows(config)
    _check_together(config, where)
    return config


def _mapping(raw: Config, key: str, where: str) -> Config:
    value = raw.get(key) or {}
    if not isinstance(value, dict):
        raise EffortError(f"{where}: {key} must be a JSON object, not {value!r:.60}")
    return value


def _rope(raw: Config, family: Family, where: str) -> Config:
    """Both spellings: transformers 5 reads `rope_parameters`, mlx-lm only the older two keys."""
    modern = _mapping(raw, "rope_parameters", where)
    rope = dict(_mapping(raw, "rope_scaling", where) or modern)
    thetas = rope.pop("rope_theta", None), raw.get("rope_theta"), modern.get("rope_theta")
    theta = next((t for t in thetas if t is not None), family.defaults["rope_theta"])
    rope.setdefault("rope_type", rope.get("type", "default"))
    return {
        "rope_theta": theta,
        "rope_scaling": None if rope["rope_type"] == "default" else rope,
        "rope_parameters": rope | {"rope_theta": theta},
    }


def _check_values(config: Config, family: Family, where: str) -> None:
    def refuse(key: str, need: str) -> None:
        raise EffortError(f"{where}: {key} must be {need}, not {config[key]!r:.60}")

    for key, default in family.defaults.items():
        value = config[key]
        if value is None and key in ("head_dim", "num_key_value_heads", "sliding_window"):
            continue
        least = 0 if key == "max_window_layers" else 1
        if key in LIMITS and not (type(value) is int and least <= value <= LIMITS[key]):
            refuse(key, f"a whole number from {least} to the limit of {LIMITS[key]}")
        if key in ("rope_theta", "rms_norm_eps") and not (
            type(value) in (int, float) and 0 < value < math.inf
        ):
            refuse(key, "a positive number")
        if type(default) is bool and value not in (True, False, None):
            refuse(key, "true or false")
    if config["hidden_act"] != "silu":
        refuse("hidden_act", "'silu'")


def _fill_windows(config: Config) -> None:
    if not config["use_sliding_window"]:
        config["sliding_window"] = None
    layers = range(config["num_hidden_layers"])
    first = config["max_window_layers"] if config["sliding_window"] else len(layers)
    kinds = ["sliding_attention" if layer >= first else "full_attention" for layer in layers]
    config["layer_types"] = config.get("layer_types") or kinds


def _check_together(config: Config, where: str) -> None:
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    layers, experts = config["num_hidden_layers"], expert_count(config)
    kinds = config.get("layer_types")
    if heads % kv_heads:
        problem = f"{heads} heads cannot share {kv_heads} key-value heads"
    elif not config["head_dim"] or config["head_dim"] % 2:
        problem = f"rope needs an even head size, not {config['head_dim']}"
    elif experts and config["num_experts_per_tok"] > experts:
        problem = f"it picks {config['num_experts_per_tok']} experts out of {experts}"
    elif layers * (4 + 3 * experts) > MAX_MATRICES:
        problem = f"{layers} layers of {experts} experts pass the limit of {MAX_MATRICES} matrices"
    elif kinds is not None and not (isinstance(kinds, list) and len(kinds) == layers):
        problem = f"layer_types must list {layers} layers"
    else:
        return
    raise EffortError(f"{where}: {problem}")
