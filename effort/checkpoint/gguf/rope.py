"""Rope's base and scaling: transformers' `rope_parameters` from a GGUF file, and back."""

import math
from collections.abc import Mapping

import numpy as np

from effort.checkpoint.gguf.keys import Keys
from effort.errors import EffortError
from effort.families.config import FULL
from effort.families.rope import TRAINED, Rotation, of_whole_heads, settings_of
from effort.families.values import Config

# Tensors that each frequency is divided by: always, or for short contexts and for long ones.
Factors = Mapping[str, np.ndarray]
DIVISORS = "rope_freqs.weight"
_LONGROPE = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}
TENSORS = (DIVISORS, *_LONGROPE.values())
# llama.cpp's yarn runs with these values, whatever a file says.
_FIXED = {"beta_fast": (32, 0, None), "beta_slow": (1, 0, None), "truncate": (True,)}
_LONG = 1 << 32  # a length past any short context
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, TRAINED: 8192}


def parameters(keys: Keys, head_size: int, factors: Factors) -> Config:
    keys.expect("rope.dimension_count", head_size)
    keys.get("rope.scaling.finetuned", bool, False)
    context = keys.get("context_length", int)
    trained = keys.get("rope.scaling.original_context_length", int, context)
    rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", float, 1e4)}
    kind = keys.get("rope.scaling.type", str, "linear")
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 0)) or 1.0
    has_lists = factors.keys() == {*_LONGROPE.values()}
    if kind not in ("none", "linear", "yarn") and not (kind == "longrope" and has_lists):
        raise keys.refusal("rope.scaling.type", "only linear, yarn and longrope are supported")
    if kind == "yarn":
        rope |= {"rope_type": "yarn", "factor": factor, TRAINED: trained} | _yarn(keys, factor)
    elif kind == "linear" and factor != 1:
        rope |= {"rope_type": "linear", "factor": factor}
    if factors and rope["rope_type"] != "default":
        raise keys.refusal("rope.scaling.type", f"that is not supported beside {min(factors)}")
    if has_lists:
        rope |= {name: factors[tensor].tolist() for name, tensor in _LONGROPE.items()}
        magnitude = keys.get("rope.scaling.attn_factor", float, 1.0)
        return rope | {"rope_type": "longrope", TRAINED: trained, "attention_factor": magnitude}
    if kind != "yarn":
        keys.expect("rope.scaling.attn_factor", 1.0)
    if factors.keys() - {DIVISORS}:
        raise EffortError(f"{keys.where}: rope needs rope_freqs alone, or both lists of factors")
    return _divided(rope, head_size, factors[DIVISORS], keys.where) if factors else rope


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


def keys_for(settings: Config, kinds: tuple[str, ...], partial: bool) -> tuple[Config, Factors]:
    """The keys and tensors of the rope in full attention. Its scaling must be one of `kinds`."""
    family, given = settings["model_type"], settings["rope_parameters"]
    if partial or FULL in given:
        own = settings_of(settings, given.get(FULL))
        size = int(settings["head_dim"] * (own.get("partial_rotary_factor", 1) if partial else 1))
        rotation = Rotation(own, size, "the config")
    else:
        rotation = of_whole_heads(settings, "the config")
    kind, theta, size = rotation.kind, rotation.number("rope_theta"), rotation.size
    steady = np.array_equal(rotation.speeds(1), rotation.speeds(_LONG)) and rotation.magnitude == 1
    if kind == "longrope" and steady and "llama3" in kinds:  # as `_divided` reads other divisors
        kind = "llama3"
    if kind not in ("default", *kinds):
        raise EffortError(
            f"GGUF cannot express {kind!r} rope scaling for {family}, only {', '.join(kinds)}"
        )
    found: Config = {"rope.dimension_count": size, "rope.freq_base": theta}
    if kind in ("yarn", "longrope") or TRAINED in given | settings:
        trained = rotation.number(TRAINED, least=1, most=2**31)
        if trained % 1:
            raise EffortError(f"GGUF cannot express a rope {TRAINED} of {trained}")
        found["rope.scaling.original_context_length"] = int(trained)
    if kind in ("linear", "yarn"):
        found |= {"rope.scaling.type": kind, "rope.scaling.factor": rotation.factor}
    if kind == "yarn":
        found |= _yarn_keys(rotation, family)
    if kind == "longrope":
        found["rope.scaling.attn_factor"] = rotation.magnitude
    plain = theta ** -(np.arange(0, size, 2) / size)
    lengths = {
        "llama3": {DIVISORS: 1},
        "longrope": dict(zip(_LONGROPE.values(), (1, _LONG), strict=True)),
    }
    return found, {name: plain / rotation.speeds(n) for name, n in lengths.get(kind, {}).items()}


def _yarn_keys(rotation: Rotation, family: str) -> Config:
    if rotation.factor < 1:
        raise EffortError("GGUF cannot express a yarn rope factor below 1")
    # llama.cpp multiplies this by the usual magnitude.
    found: Config = {
        "rope.scaling.attn_factor": rotation.magnitude / (1 + 0.1 * math.log(rotation.factor))
    }
    for key, usual in _FIXED.items():
        value = rotation.settings.get(key, usual[0])
        if (family, key) == ("gpt_oss", "truncate"):
            # The published models do not truncate, so a file of theirs is read so without the key.
            found |= {"rope.scaling.yarn_truncate": True} if value else {}
        elif value not in usual:
            raise EffortError(f"GGUF cannot express a rope {key} other than {usual[0]}")
    return found
