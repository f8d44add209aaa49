"""Where mlx-lm's class and transformers' model differ in ways that the table cannot show.

`benchmarks/families.py` finds these, by running both. They are listed by mlx-lm's module.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from effort.families.values import Config


def _one_of(*values: object) -> Callable[[Any], bool]:
    return lambda value: value in values


def _at_most(limit: float) -> Callable[[Any], bool]:
    return lambda value: value <= limit


# "vision" lets only an image's tokens see ahead.
_CAUSAL_FOR_TEXT = {"use_bidirectional_attention": _one_of(None, "vision")}
# transformers divides the weights that it has loaded again, as if they were new.
_NOT_RESCALED = {"rescale_prenorm_residual": _one_of(False)}

# A setting, and the values at which the two agree. This overrules the table.
AGREEING_VALUES: dict[str, dict[str, Callable[[Any], bool]]] = {
    "gemma4": _CAUSAL_FOR_TEXT,
    "gemma4_text": _CAUSAL_FOR_TEXT,
    "glm4_moe_lite": {"rms_norm_eps": _at_most(1e-5)},  # it reaches two more norms
    "gpt_bigcode": {"multi_query": _one_of(True)},  # otherwise q, k and v are interleaved
    "jamba": {"num_experts": _one_of(1)},  # it rescales the chosen experts' weights
    "mamba": _NOT_RESCALED,
    # In these two, a norm spans all the groups.
    "granitemoehybrid": {"mamba_n_groups": _one_of(1)},
    "mamba2": {"n_groups": _one_of(1), "layer_norm_epsilon": _at_most(1e-5)} | _NOT_RESCALED,
    "recurrent_gemma": {"rms_norm_eps": _at_most(1e-5)},  # it misses the last norm
}

# The class folds its multipliers into the weights, and misses these: by the end of a parameter's
# name, the setting that it is still to be multiplied by.
MISSED_MULTIPLIERS = {
    "falcon_h1": {
        "k_proj.weight": "key_multiplier",
        "k_proj.bias": "key_multiplier",
        "v_proj.weight": "attention_in_multiplier",
    },
}

# Their attention has an axis for groups of heads, on which a batch's mask would fall.
GROUPED_SCORES = ("gemma2",)

# transformers keeps their short factors past longrope's switch.
_SHORT_FACTORS_ONLY = ("phimoe",)


def caps_logits(arguments: Config) -> bool:
    """Whether the logits pass through a tanh, so that a shift of them all changes predictions."""
    stated = any(value for key, value in arguments.items() if re.search("soft_?cap", key))
    return stated or arguments["model_type"] == "nanochat"


def rope_settings(module: str, recorded: Config) -> Config:
    """What a layer runs with, given the rope that a conversion recorded for it."""
    if module in _SHORT_FACTORS_ONLY and recorded.get("rope_type") == "longrope":
        return recorded | {"long_factor": recorded.get("short_factor")}
    return recorded
