"""A GGUF file's rope settings, as transformers' `rope_parameters`."""

import math

import numpy as np

from effort.checkpoint.gguf.keys import Keys
from effort.errors import EffortError
from effort.families.rope import TRAINED, Rotation
from effort.families.values import Config

_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, TRAINED: 8192}


def parameters(keys: Keys, head_size: int, divisors: np.ndarray | None) -> Config:
    """`divisors` is the tensor `rope_freqs`: what each frequency is divided by."""
    keys.expect("rope.dimension_count", head_size)
    keys.get("rope.scaling.finetuned", bool, False)
    context = keys.get("context_length", int)
    trained = keys.get("rope.scaling.original_context_length", int, context)
    rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", float, 1e4)}
    kind = keys.get("rope.scaling.type", str, "linear")
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 0)) or 1.0
    if kind not in ("none", "linear", "yarn"):
        raise keys.refusal("rope.scaling.type", "only linear and yarn are supported")
    if kind == "yarn":
        rope |= {"rope_type": "yarn", "factor": factor, TRAINED: trained} | _yarn(keys, factor)
    elif kind == "linear" and factor != 1:
        rope |= {"rope_type": "linear", "factor": factor}
    if kind != "yarn":
        keys.expect("rope.scaling.attn_factor", 1.0)
    if divisors is None:
        return rope
    if rope["rope_type"] != "default":
        raise keys.refusal("rope.scaling.type", "that is not supported beside rope_freqs")
    return _divided(rope, head_size, divisors, keys.where)


def _yarn(keys: Keys, factor: float) -> Config:
    keys.expect("rope.scaling.yarn_ext_factor", 1.0, -1.0)
    found: Config = {
        name: keys.get(f"rope.scaling.yarn_{name}", kind)
        for name, kind in (("beta_fast", float), ("beta_slow", float), ("truncate", bool))
        if f"rope.scaling.yarn_{name}" in keys
    }
    growth = 0.1 * math.log(max(factor, 1))
    shared = max(keys.get("rope.scaling.yarn_log_multiplier", float, 0.0), 0.0)
    usual = keys.get("rope.scaling.yarn_attn_factor", float, (1 + growth) / (1 + shared * growth))
    magnitude = usual * keys.get("rope.scaling.attn_factor", float, 1.0)
    return found if magnitude == 1 + growth else found | {"attention_factor": magnitude}


def _divided(rope: Config, head_size: int, divisors: np.ndarray, where: str) -> Config:
    """Llama 3's scaling where the divisors are those, and otherwise a list of them."""
    if divisors.shape != (head_size // 2,) or not ((divisors > 0) & (divisors < 1e30)).all():
        raise EffortError(f"{where}: rope_freqs must hold {head_size // 2} positive numbers")
    llama3 = rope | _LLAMA3 | {"factor": float(divisors.max())}
    plain, scaled = (Rotation(each, head_size, where).speeds(1) for each in (rope, llama3))
    if np.allclose(plain / scaled, divisors, rtol=1e-5):
        return llama3
    lists = dict.fromkeys(("short_factor", "long_factor"), divisors.tolist())
    return rope | lists | {"rope_type": "longrope", "factor": 1.0, "attention_factor": 1.0}
