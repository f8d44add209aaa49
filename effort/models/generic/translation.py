"""A config of transformers 5, in the older words that mlx-lm's classes read.

Given the new words alone, many of them run with a default in place of the setting, silently.
"""

from __future__ import annotations

from effort.models import rope
from effort.models.config import DROPPED, FULL, SLIDING
from effort.models.values import Config, mapping

# A name that mlx-lm reads, and the settings that it may come from.
_OLDER_NAMES = {
    "num_experts": ("num_local_experts",),
    "num_local_experts": ("num_experts",),
    "rotary_emb_base": ("rope_theta",),
    "rotary_pct": ("partial_rotary_factor",),
    "n_ctx": ("n_positions",),
}


def layer_ropes(settings: Config, count: int, where: str) -> list[Config | None]:
    """Each layer's rope settings. `rope_parameters` may hold them for each type of layer."""
    given = mapping(settings, "rope_parameters", where)
    if not _by_type(given):
        return [rope.settings_of(settings) if given else None] * count
    kinds = settings.get("layer_types") or [FULL] * count
    found = (given.get(kind) for kind in kinds[:count])
    return [each and rope.settings_of(settings, each) for each in found]


def _by_type(parameters: Config) -> bool:
    return any(isinstance(value, dict) for value in parameters.values())


def arguments(settings: Config, raw: Config, where: str, scaled: bool = True) -> Config:
    """Without `scaled` the rope's scaling is kept from a class, which may not know it."""
    found = {key: value for key, value in settings.items() if key not in DROPPED}
    found |= _rope(settings, where)
    if not scaled:
        found["rope_scaling"] = None
    for name, sources in _OLDER_NAMES.items():
        values = [found[key] for key in (name, *sources) if found.get(key) is not None]
        if values:
            found[name] = values[0]
    sizes = found.get("hidden_size"), found.get("num_attention_heads")
    if found.get("head_dim") is None and all(type(size) is int and size > 0 for size in sizes):
        found["head_dim"] = found["hidden_size"] // found["num_attention_heads"]
    if period := _period(found.get("layer_types")):
        found["sliding_window_pattern"] = period
    # Where a class has a head of its own, that is one matrix to replace, tied or not.
    found["tie_word_embeddings"] = False
    outer = {key: raw[key] for key in ("model_type", "architectures") if key in raw}
    # A wrapper's class looks for the language model's settings inside, at the top, or both.
    wrapper = {key: raw[key] for key in raw if key not in DROPPED} if "text_config" in raw else {}
    wrapped = "text_config" in raw or found.get("model_type", "").endswith("_text")
    return wrapper | found | outer | ({"text_config": found} if wrapped else {})


def _rope(settings: Config, where: str) -> Config:
    given = mapping(settings, "rope_parameters", where)
    if not given:
        return {}
    older: Config = {}
    if _by_type(given):
        if local := given.get(SLIDING):
            older["rope_local_base_freq"] = local.get("rope_theta")
        given = given.get(FULL) or next(each for each in given.values() if isinstance(each, dict))
    older |= {key: given[key] for key in ("rope_theta", "partial_rotary_factor") if key in given}
    kind = given.get("rope_type", given.get("type", "default"))
    scaling = {key: value for key, value in given.items() if key not in older}
    scaling |= {"type": kind, "rope_type": kind}
    return older | {"rope_scaling": None if kind == "default" else scaling}


def _period(kinds: object) -> int | None:
    """n, if every nth layer sees everything and the rest have a window."""
    if not isinstance(kinds, list):
        return None
    period = [*kinds, FULL].index(FULL) + 1
    regular = [SLIDING if (layer + 1) % period else FULL for layer in range(len(kinds))]
    return period if kinds == regular else None
