"""The ropes and sliding windows that are supplied in place of those of mlx-lm's class."""

from __future__ import annotations

import math
from typing import Any

from mlx_lm.models.cache import RotatingKVCache, make_prompt_cache

from effort.errors import EffortError
from effort.families import rope
from effort.families.config import FULL, SLIDING
from effort.families.generic import classes, keys, translation
from effort.families.generic.text_config import TextConfig
from effort.families.values import Config, mapping

_YARN_OPTIONS = {"beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"}
# What `rope.Rotation` honours, besides the type.
ROPE_OPTIONS = _YARN_OPTIONS | {
    "rope_theta", "factor", "attention_factor", "short_factor", "long_factor", "low_freq_factor",
    "high_freq_factor",
}  # fmt: skip
# These are seen to elsewhere, or do not touch text, which has one position for all of mrope's
# sections.
_ROPE_ASIDES = {
    "type", "rope_type", "max_position_embeddings", rope.TRAINED, "partial_rotary_factor",
    "mrope_section", "mrope_interleaved", "interleaved",
}  # fmt: skip


def ropes(text: TextConfig, graph: Any, arguments: Config) -> list[Config | None]:
    """By layer, the settings of a rope to put in place of mlx-lm's."""
    if text.reference is None:
        scaling = arguments.get("rope_scaling")
        if scaling and text.family.read.isdisjoint(["rope_scaling", "rope_parameters"]):
            raise text.refusal("rope_scaling", scaling)
        return [None] * len(graph.layers)

    wanted = _wanted_ropes(text, len(graph.layers))
    modules = [next(iter(classes.ropes_in(layer).values()), None) for layer in graph.layers]
    replaceable = any(module is not None for module in modules)
    found: list[Config | None] = []
    for settings, module in zip(wanted, modules, strict=True):
        if settings and module is not None:
            found.append(_replacement(text, settings, classes.rope_size(module), arguments))
            continue
        if settings and not replaceable:
            _check_own_rope(text, settings, arguments)
        found.append(None)
    return found


def _wanted_ropes(text: TextConfig, count: int) -> list[Config | None]:
    """What transformers gives each layer. `rope_parameters` may have an entry for each type."""
    given = mapping(text.settings, "rope_parameters", text.where)
    if not given:
        return [None] * count
    if not translation.is_by_layer_type(given):
        return [rope.settings_of(text.settings)] * count
    kinds = text.settings.get("layer_types") or [FULL] * count
    return [
        rope.settings_of(text.settings, given[kind]) if given.get(kind) else None
        for kind in kinds[:count]
    ]


def _replacement(text: TextConfig, settings: Config, own_size: int, arguments: Config) -> Config:
    """`own_size` is how many of a head's values mlx-lm's rope turns."""
    if settings["rope_type"] != "default" and "long_mscale" in text.family.rope_keys:
        # PhiMoE states the magnitude, for short texts and for long ones.
        if settings.get("short_mscale") != settings.get("long_mscale"):
            raise text.refusal("the rope setting short_mscale", settings.get("short_mscale"))
        settings = settings | {"attention_factor": settings.get("long_mscale")}
    _check_other_settings(text, settings)
    size = _turned_size(text, settings, own_size, arguments)
    rope.Rotation(settings, size, text.where)  # making one checks its settings
    return settings if size == own_size else settings | {"size": size}


def _check_other_settings(text: TextConfig, settings: Config) -> None:
    for key in sorted(settings.keys() - ROPE_OPTIONS - _ROPE_ASIDES - text.family.read):
        if not settings[key]:
            continue
        if key in text.family.rope_keys:
            raise text.refusal(f"the rope setting {key}", settings[key])
        if not keys.is_known(key):
            raise EffortError(f"{text.where}: unknown rope setting {key!r:.60}")


def _turned_size(text: TextConfig, settings: Config, own_size: int, arguments: Config) -> int:
    kind = settings["rope_type"]
    if kind == "proportional" or (kind == "default" and not text.family.partial_rope):
        return own_size
    share = rope.Rotation(settings | {"rope_type": "default"}, own_size, text.where).share
    head_size = arguments.get("head_dim") or 0
    # In latent attention, the values that turn are a part of their own.
    if own_size > head_size or "qk_rope_head_dim" in text.family.read:
        return own_size
    return int(head_size * share)


def _check_own_rope(text: TextConfig, settings: Config, arguments: Config) -> None:
    """For a class with a rope that cannot be replaced, or with none."""
    kind, named = settings["rope_type"], text.family.own_rope
    if kind != "default" and not (arguments["rope_scaling"] and kind in named):
        raise text.refusal("rope_type", kind)
    idle = set() if kind == "yarn" else _YARN_OPTIONS - text.family.rope_keys
    for key in sorted(settings.keys() - _ROPE_ASIDES - named - idle):
        if settings[key] is not None:
            raise text.refusal(f"the rope setting {key}", settings[key])


def windows(text: TextConfig, graph: Any) -> list[int | None]:
    """By layer, a sliding window that the class would leave out."""
    family, count = text.family, len(graph.layers)
    none: list[int | None] = [None] * count
    size = text.settings.get("sliding_window")
    if not size or size >= (text.settings.get("max_position_embeddings") or math.inf):
        return none

    kinds = [SLIDING] * count
    if "layer_types" in family.read | family.supplied:
        kinds = text.settings.get("layer_types") or kinds
    wanted = [size if kind == SLIDING else None for kind in kinds[:count]]

    if "sliding_window" in family.supplied:
        if any(wanted) and not family.takes_window:
            raise text.refusal("sliding_window", size)
        return wanted

    chooses_its_layers = "sliding_window" in family.read and "layer_types" in family.supplied
    if chooses_its_layers and text.settings.get("layer_types"):
        for cache, window in zip(make_prompt_cache(graph), wanted, strict=False):
            if isinstance(cache, RotatingKVCache) != bool(window):
                raise text.refusal("layer_types", kinds)
    return none
