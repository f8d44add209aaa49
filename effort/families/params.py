"""Mistral's own `params.json`, as a Hugging Face config."""

from effort.errors import EffortError
from effort.families.rope import TRAINED
from effort.families.values import Config, mapping

_NAMES = {
    "dim": "hidden_size", "hidden_dim": "intermediate_size", "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads", "n_kv_heads": "num_key_value_heads", "head_dim": "head_dim",
    "norm_eps": "rms_norm_eps", "vocab_size": "vocab_size", "rope_theta": "rope_theta",
    "sliding_window": "sliding_window", "tied_embeddings": "tie_word_embeddings",
    "max_seq_len": "max_position_embeddings", "max_position_embeddings": "max_position_embeddings",
    "quantization": "quantization",
}  # fmt: skip
_YARN = {"factor": "factor", TRAINED: TRAINED, "beta": "beta_fast", "alpha": "beta_slow"}
_KNOWN = {
    "moe": {"num_experts", "num_experts_per_tok"},
    "yarn": {*_YARN, "apply_scale"},
    "llama_4_scaling": {"beta", TRAINED},
}


def to_config(params: Config, where: str) -> Config:
    for key in ("dim", "hidden_dim", "n_layers", "n_heads", "vocab_size"):
        if params.get(key) is None:
            raise EffortError(f"{where} has no {key}, so it is not in Mistral's layout")
    _refuse_unknown(params, where)
    raw: Config = {"model_type": "mistral", "max_position_embeddings": 32768}
    raw |= {"sliding_window": None, "num_key_value_heads": None, "rms_norm_eps": 1e-5}
    raw |= {ours: params[key] for key, ours in _NAMES.items() if params.get(key) is not None}
    if params.get("yarn") or params.get("llama_4_scaling"):
        raw["rope_parameters"] = _rope(params, where)
    if params.get("llama_4_scaling"):
        raw = {"head_dim": None, "rope_theta": 1e4} | raw | {"model_type": "ministral3"}
    if params.get("moe") is not None:
        moe = mapping(params, "moe", where)
        raw |= {"model_type": "mixtral", "num_local_experts": moe.get("num_experts")}
        raw["num_experts_per_tok"] = moe.get("num_experts_per_tok")
    return raw


def _refuse_unknown(params: Config, where: str) -> None:
    found = [key for key in ("use_scaled_rope", "rope_scaling") if params.get(key)]
    found += ["causal"] * (params.get("causal") is False)
    found += ["llama_4_scaling"] * bool(params.get("moe") and params.get("llama_4_scaling"))
    for group, known in _KNOWN.items():
        found += [f"{group}.{key}" for key in mapping(params, group, where) if key not in known]
    if found:
        raise EffortError(f"{where} sets {found[0]:.60}: convert this model's Hugging Face files")


def _rope(params: Config, where: str) -> Config:
    rope: Config = {}
    if yarn := params.get("yarn"):
        rope = {"rope_type": "yarn"} | {_YARN[key]: yarn[key] for key in _YARN if key in yarn}
        if not yarn.get("apply_scale", True):
            rope |= {"mscale": 1.0, "mscale_all_dim": 1.0}
    if growth := params.get("llama_4_scaling"):
        if rope.setdefault(TRAINED, growth.get(TRAINED)) != growth.get(TRAINED):
            raise EffortError(f"{where}: yarn and llama_4_scaling must have the same {TRAINED}")
        rope["llama_4_scaling_beta"] = growth.get("beta")
    return rope
