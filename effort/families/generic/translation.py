"""A config of transformers 5, in the older words that mlx-lm's classes read.

Given the new words alone, many of them run with a default in place of the setting, silently.
"""

from __future__ import annotations

import dataclasses
import inspect
import re
from typing import Any

from effort.families import rope
from effort.families.config import DROPPED, FULL, SLIDING
from effort.families.generic.meaning import Meaning
from effort.families.values import Config, mapping

# A name that mlx-lm reads, and the settings that it may come from.
_OLDER_NAMES = {
    "num_experts": ("num_local_experts",),
    "num_local_experts": ("num_experts",),
    "rotary_emb_base": ("rope_theta",),
    "rotary_pct": ("partial_rotary_factor",),
    "block_dim": ("hidden_size",),
    "n_ctx": ("n_positions",),
}
_OLDER_LAYER_TYPES = {"linear_attention": "mamba", FULL: "attention"}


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


def arguments(meant: Meaning, raw: Config, module: Any, where: str, scaled: bool = True) -> Config:
    """Without `scaled` the rope's scaling is kept from a class, which may not know it."""
    found = {key: value for key, value in meant.settings.items() if key not in DROPPED}
    found |= _rope(meant.settings, where)
    if not scaled:
        found["rope_scaling"] = None
    for name, sources in _OLDER_NAMES.items():
        values = [found[key] for key in (name, *sources) if found.get(key) is not None]
        if values:
            found[name] = values[0]
    if meant.known is not None:  # otherwise the class's own defaults are the right ones
        found |= {key: size for key, size in _implied(found).items() if found.get(key) is None}
    found |= _in_its_words(found, module)
    # Where a class has a head of its own, that is one matrix to replace, tied or not.
    found["tie_word_embeddings"] = False
    outer = {key: raw[key] for key in ("model_type", "architectures") if key in raw}
    # A wrapper's class looks for the language model's settings inside, at the top, or both.
    wrapper = {key: raw[key] for key in raw if key not in DROPPED} if "text_config" in raw else {}
    wrapped = "text_config" in raw or found.get("model_type", "").endswith("_text")
    return wrapper | found | outer | ({"text_config": found} if wrapped else {})


def _implied(given: Config) -> Config:
    """Sizes that transformers works out as it goes."""
    hidden, heads = given.get("hidden_size"), given.get("num_attention_heads")
    if not (isinstance(hidden, int) and isinstance(heads, int) and heads):
        return {}
    head = given.get("head_dim") or hidden // heads
    share = given.get("partial_rotary_factor") or 1.0
    sizes = {"head_dim": head, "rotary_dim": int(head * share), "n_inner": 4 * hidden}
    return sizes | {"partial_rotary_factor": share}


def _in_its_words(given: Config, module: Any) -> Config:
    source = inspect.getsource(module)
    found: Config = {}
    fields = {field.name: field for field in dataclasses.fields(module.ModelArgs)}
    if given.get("sliding_window") and (period := _period(given.get("layer_types"))):
        spelled = "str" in str(getattr(fields.get("sliding_window_pattern"), "type", ""))
        found["sliding_window_pattern"] = "L" * (period - 1) + "G" if spelled else period
    if '"mamba"' in source and '"linear_attention"' not in source:
        for key in {"layer_types", "layers_block_type"} & {key for key in given if given[key]}:
            found[key] = [_OLDER_LAYER_TYPES.get(kind, kind) for kind in given[key]]
    if '"nope"' in source and given.get("position_embedding_type", "") is None:
        found["position_embedding_type"] = "nope"
    for name, field in fields.items():
        required = field.default is field.default_factory is dataclasses.MISSING
        # A class may insist on what it never uses. A missing bias shows among the tensors.
        unused = name.endswith("bias") or not re.search(rf"[.\"]{name}\b", source)
        if required and unused and name not in given and name != "text_config":
            found[name] = None
    return found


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
