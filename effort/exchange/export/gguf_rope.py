"""Rope's base and scaling, as llama.cpp takes them."""

import math

import numpy as np
from gguf import GGUFWriter, RopeScalingType

from effort.errors import EffortError
from effort.families import rope
from effort.families.config import Config, family_of

# llama.cpp's yarn runs these families with these values, whatever a file says.
_FIXED = {"beta_fast": (32, 0, None), "beta_slow": (1, 0, None), "truncate": (True,)}


def add_to(writer: GGUFWriter, config: Config, kinds: tuple[str, ...]) -> np.ndarray | None:
    """Returns `rope_freqs`, the divisor of each frequency, where the scaling needs it."""
    rotation = rope.of_whole_heads(config, "the config")
    if rotation.kind not in ("default", *kinds):
        raise EffortError(
            f"GGUF cannot express {rotation.kind!r} rope scaling for {config['model_type']}, "
            f"only {', '.join(kinds)}"
        )
    theta, size = rotation.number("rope_theta"), rotation.size
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(theta)
    grows = family_of(config).growing_queries
    if grows or rotation.kind == "yarn":
        writer.add_rope_scaling_orig_ctx_len(_trained_length(rotation))
    if grows:
        writer.add_attn_temperature_scale(rope.query_growth(rotation)[0])
    if rotation.kind == "linear":
        writer.add_rope_scaling_type(RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rotation.number("factor"))
    elif rotation.kind == "yarn":
        _add_yarn(writer, rotation)
    elif rotation.kind == "llama3":
        return (theta ** -(np.arange(0, size, 2) / size) / rotation.speeds(1)).astype(np.float32)
    return None


def _trained_length(rotation: rope.Rotation) -> int:
    length = rotation.number(rope.TRAINED, least=1, most=2**31)
    if length % 1:
        raise EffortError(f"GGUF cannot express a rope {rope.TRAINED} of {length}")
    return int(length)


def _add_yarn(writer: GGUFWriter, rotation: rope.Rotation) -> None:
    for key, usual in _FIXED.items():
        if rotation.settings.get(key, usual[0]) not in usual:
            raise EffortError(f"GGUF cannot express a rope {key} other than {usual[0]}")
    if rotation.factor < 1:
        raise EffortError("GGUF cannot express a yarn rope factor below 1")
    writer.add_rope_scaling_type(RopeScalingType.YARN)
    writer.add_rope_scaling_factor(rotation.factor)
    # llama.cpp multiplies this by the usual magnitude.
    writer.add_rope_scaling_attn_factors(rotation.magnitude / (1 + 0.1 * math.log(rotation.factor)))
