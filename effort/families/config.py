"""The model families, and their Hugging Face configs with every default filled in.

The defaults are data because importing transformers' config classes takes seconds. A test
holds them equal to transformers' own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from effort.errors import EffortError
from effort.families import offsets, params
from effort.families import rope as ropes
from effort.families.generic import manifest
from effort.families.values import Config as Config
from effort.families.values import mapping
from effort.formats import MAX_INPUTS

SLIDING, FULL = "sliding_attention", "full_attention"


@dataclass(frozen=True)
class Family:
    architecture: str
    defaults: Config
    biased: tuple[str, ...] = ()  # the matrices that always have a bias
    bias_switches: bool = False  # whether `attention_bias` and `mlp_bias` count
    head_norms: bool = False
    mixes_windows: bool = False  # whether `layer_types` counts
    growing_queries: bool = False
    module: str = "llama"  # the nearest in mlx_lm.models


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
_MINISTRAL3 = _MISTRAL | {
    "vocab_size": 131072, "num_hidden_layers": 34, "head_dim": 128, "rms_norm_eps": 1e-5,
    "max_position_embeddings": 262144, "pad_token_id": 11, "sliding_window": None,
}  # fmt: skip
_MINISTRAL3_ROPE = {
    "type": "yarn", "rope_theta": 1e6, "factor": 16.0, ropes.TRAINED: 16384, "beta_fast": 32.0,
    "beta_slow": 1.0, "mscale_all_dim": 1.0, "mscale": 1.0, "llama_4_scaling_beta": 0.1,
}  # fmt: skip
_QWEN2 = _COMMON | {
    "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
    "max_position_embeddings": 32768, "bos_token_id": None, "eos_token_id": None,
    "use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28,
}  # fmt: skip
_QWEN3 = _QWEN2 | {"head_dim": 128, "attention_bias": False}

FAMILIES = {
    "llama": Family("LlamaForCausalLM", _LLAMA, bias_switches=True),
    "mistral": Family("MistralForCausalLM", _MISTRAL, mixes_windows=True),
    "ministral": Family("MinistralForCausalLM", _MISTRAL, mixes_windows=True),
    "ministral3": Family("Ministral3ForCausalLM", _MINISTRAL3, growing_queries=True),
    "mixtral": Family("MixtralForCausalLM", _MIXTRAL, module="mixtral"),
    "qwen2": Family(
        "Qwen2ForCausalLM", _QWEN2, biased=("wq", "wk", "wv"), mixes_windows=True, module="qwen2"
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM", _QWEN3, bias_switches=True, head_norms=True, mixes_windows=True,
        module="qwen3",
    ),
}  # fmt: skip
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
DROPPED = (
    "_name_or_path", "name_or_path", "auto_map", "model_file", "custom_pipelines",
    "transformers_version", "torch_dtype", "dtype",
)  # fmt: skip


def is_built_in(raw: Config) -> bool:
    """Whether a source's family is in `FAMILIES`. Any other runs in mlx-lm's own class."""
    kind, text = raw.get("model_type"), raw.get("text_config")
    if kind in WRAPPERS:
        kind = text.get("model_type", "mistral") if isinstance(text, dict) else "mistral"
    return isinstance(kind, str) and kind in FAMILIES


def family_of(config: Config) -> Family:
    return FAMILIES[config["model_type"]]


class Architecture(NamedTuple):
    """What a completed config of any family says about its model in mlx-lm."""

    arguments: Config  # the config, as mlx-lm's class takes it
    embeddings: str  # the path of that module in the graph
    head: str | None  # None where the class multiplies by the embeddings' module
    experts: int  # 0 for a model without a router
    least_offset: float  # from which a tied head keeps its offset columns exact, at some speed
    head_means: Sequence[tuple[int, float]] = ()  # columns, and what the stored head lacks in each

    @property
    def experts_per_token(self) -> int:
        settings = self.arguments.get("text_config") or self.arguments
        return settings.get("num_experts_per_tok") or min(self.experts, 2) or 1


def architecture(config: Config) -> Architecture:
    if family := FAMILIES.get(config["model_type"]):
        arguments = config | {"layer_types": None, "rope_scaling": None}
        head = None if config["tie_word_embeddings"] else "lm_head"
        experts = config["num_local_experts"] if "num_local_experts" in family.defaults else 0
        return Architecture(arguments, "model.embed_tokens", head, experts, offsets.SEVERE)
    recorded = manifest.of(config)
    matrices = (e for e in manifest.entries(config) if e.kind == manifest.MATRIX)
    experts = max((e.shape[0] for e in matrices if len(e.shape) == 3), default=0)
    ends, means = (recorded["embeddings"], recorded["head"]), recorded.get("head_means", ())
    return Architecture(recorded["arguments"], *ends, experts, offsets.NOTABLE, means)


def expert_count(config: Config) -> int:
    return architecture(config).experts


def windows(config: Config) -> list[int | None]:
    """The sliding window that effort imposes on each layer, or None. A class may have its own."""
    if config["model_type"] not in FAMILIES:
        return manifest.of(config)["windows"]
    family, count = family_of(config), config["num_hidden_layers"]
    window = config["sliding_window"] if "sliding_window" in family.defaults else None
    kinds = (family.mixes_windows and config.get("layer_types")) or [SLIDING] * count
    return [window if kind == SLIDING else None for kind in kinds]


def from_params(raw: Config, where: str) -> Config:
    return complete(params.to_config(raw, where), where)


def complete(raw: Config, where: str) -> Config:
    """Check a config and fill it in. Completing a completed config changes nothing.

    Indexes go through this too, so it must never refuse or alter what a release recorded.
    """
    for each in (raw, raw.get("text_config")):
        if isinstance(each, dict) and (each.get("quantization_config") or each.get("quantization")):
            raise EffortError(
                f"{where} describes quantized weights: use the full-precision checkpoint"
            )
    if manifest.KEY in raw and not is_built_in(raw):
        manifest.check(raw, where)
        return raw
    if raw.get("model_type") in WRAPPERS:
        text = {"model_type": "mistral", **mapping(raw, "text_config", where)}
        # A wrapper ties by default. A stored head that differs unties it again.
        tied = raw.get("tie_word_embeddings", True) or text.get("tie_word_embeddings", False)
        return complete(text | {"tie_word_embeddings": tied}, where)
    kind = raw.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise EffortError(
            f"{where}: the model type {kind!r:.60} is not supported here, only "
            + ", ".join(FAMILIES)
        )
    if kind in ("mistral", "ministral") and isinstance(raw.get("sliding_window"), list):
        return complete(raw | _listed_windows(raw, where), where)
    family = FAMILIES[kind]
    if (
        family.growing_queries
        and raw.get("rope_parameters") is None
        and not raw.get("rope_scaling")
    ):
        length = (family.defaults | raw)["max_position_embeddings"]
        raw = raw | {"rope_parameters": _MINISTRAL3_ROPE | {"max_position_embeddings": length}}
    if kind == "mixtral" and "num_experts" in raw:  # transformers takes either name
        raw = {"num_local_experts": raw["num_experts"]} | raw
    config = family.defaults | {key: value for key, value in raw.items() if key not in DROPPED}
    config |= {"architectures": [family.architecture], **_rope(raw, family, where)}
    _check_values(config, family, where)
    heads = config["num_attention_heads"]
    config["num_key_value_heads"] = config["num_key_value_heads"] or heads
    config["head_dim"] = config["head_dim"] or config["hidden_size"] // heads
    if "use_sliding_window" in family.defaults:
        _fill_windows(config)
    if kind == "ministral" and config.get("layer_types") is None:
        kinds = [SLIDING if config["sliding_window"] else FULL]
        config["layer_types"] = kinds * config["num_hidden_layers"]
    _check_together(config, where)
    return config


def _listed_windows(raw: Config, where: str) -> Config:
    """Mistral lists a window or null for each layer, or a pattern of them that repeats."""
    listed, count = raw["sliding_window"], (_MISTRAL | raw)["num_hidden_layers"]
    sizes = [size for size in listed if size is not None]
    if type(count) is not int or not 0 < count <= LIMITS["num_hidden_layers"]:
        return {"sliding_window": None}  # the count is refused next
    if not listed or count % len(listed) or any(size != sizes[0] for size in sizes):
        raise EffortError(
            f"{where}: sliding_window must list null or one size, in a pattern that repeats over "
            f"{count} layers, not {listed!r:.60}"
        )
    kinds = [FULL if size is None else SLIDING for size in listed] * (count // len(listed))
    if raw.get("layer_types") not in (None, kinds):
        raise EffortError(f"{where}: sliding_window and layer_types name different layers")
    window = sizes[0] if sizes else None
    return {"model_type": "ministral", "sliding_window": window, "layer_types": kinds}


def _rope(raw: Config, family: Family, where: str) -> Config:
    """Both spellings: transformers 5 reads `rope_parameters`, mlx-lm only the older two keys."""
    modern = mapping(raw, "rope_parameters", where)
    rope = dict(mapping(raw, "rope_scaling", where) or modern)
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
    if config["hidden_act"] not in ("silu", "swish"):
        refuse("hidden_act", "'silu'")


def _fill_windows(config: Config) -> None:
    if not config["use_sliding_window"]:
        config["sliding_window"] = None
    layers = range(config["num_hidden_layers"])
    first = config["max_window_layers"] if config["sliding_window"] else len(layers)
    kinds = [SLIDING if layer >= first else FULL for layer in layers]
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
