"""Rope's base and scaling, as llama.cpp takes them."""

import math

import numpy as np
from gguf import GGUFWriter, RopeScalingType

from effort.errors import EffortError
from effort.models.config import Config

# llama.cpp runs these families with these values, whatever a file says.
_FIXED = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}


def add_to(writer: GGUFWriter, config: Config, kinds: tuple[str, ...]) -> np.ndarray | None:
    """Returns `rope_freqs`, the divisor of each frequency, where the scaling needs it."""
    rope = config["rope_parameters"]
    kind = rope["rope_type"]
    if kind not in ("default", *kinds):
        raise EffortError(
            f"GGUF cannot express {kind!r:.60} rope scaling for {config['model_type']}, "
            f"only {', '.join(kinds)}"
        )
    for key, fixed in _FIXED.items():
        if rope.get(key, config.get(key)) not in (None, fixed):
            raise EffortError(f"GGUF cannot express a rope {key} other than {fixed}")
    writer.add_rope_dimension_count(config["head_dim"])
    writer.add_rope_freq_base(config["rope_theta"])
    return None if kind == "default" else _SCALINGS[kind](writer, config)


def _number(config: Config, key: str, default: float | None = None) -> float:
    value = config["rope_parameters"].get(key)
    value = default if value is None else value
    if not isinstance(value, int | float) or not 0 < value <= 2**31:
        raise EffortError(f"the config's rope {key} must be a positive number, not {value!r:.60}")
    return float(value)


def _trained_length(config: Config) -> int:
    key = "original_max_position_embeddings"
    return math.ceil(_number(config, key, config["max_position_embeddings"]))


def _linear(writer: GGUFWriter, config: Config) -> None:
    writer.add_rope_scaling_type(RopeScalingType.LINEAR)
    writer.add_rope_scaling_factor(_number(config, "factor"))


def _yarn(writer: GGUFWriter, config: Config) -> None:
    length = _trained_length(config)
    factor = _number(config, "factor", config["max_position_embeddings"] / length)
    writer.add_rope_scaling_type(RopeScalingType.YARN)
    writer.add_rope_scaling_factor(factor)
    writer.add_rope_scaling_orig_ctx_len(length)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    wanted, keys = magnitude(1), ("mscale", "mscale_all_dim")
    if all(config["rope_parameters"].get(key) for key in keys):
        wanted = magnitude(_number(config, keys[0])) / magnitude(_number(config, keys[1]))
    # llama.cpp multiplies this by the usual magnitude.
    writer.add_rope_scaling_attn_factors(_number(config, "attention_factor", wanted) / magnitude(1))


def _llama3(writer: GGUFWriter, config: Config) -> np.ndarray:
    """Slow rotations are stretched by the factor, fast ones stay, and those between blend."""
    factor, low, high = (
        _number(config, key) for key in ("factor", "low_freq_factor", "high_freq_factor")
    )
    size = config["head_dim"]
    frequencies = float(config["rope_theta"]) ** -(np.arange(0, size, 2) / size)
    turns = _trained_length(config) * frequencies / (2 * math.pi)
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return (1 / (kept + (1 - kept) / factor)).astype(np.float32)


_SCALINGS = {"linear": _linear, "yarn": _yarn, "llama3": _llama3}
