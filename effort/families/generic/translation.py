"""A config of transformers 5, in the older words that mlx-lm's classes read.

Given the new words alone, many of them run with a default in place of the setting, silently.
"""

from __future__ import annotations

from effort.families.config import DROPPED, FULL, SLIDING
from effort.families.generic.table import GenericFamily
from effort.families.generic.text_config import TextConfig
from effort.families.values import Config, mapping

# A name that mlx-lm reads, and the setting that it may come from.
_OLDER_NAMES = {
    "num_experts": "num_local_experts",
    "num_local_experts": "num_experts",
    "rotary_emb_base": "rope_theta",
    "rotary_pct": "partial_rotary_factor",
    "block_dim": "hidden_size",
    "n_ctx": "n_positions",
}
_MAMBA_LAYER_TYPES = {"linear_attention": "mamba", FULL: "attention"}
# What Gemma 4's layers of full attention may have of their own, and mlx-lm's names for that.
_GLOBAL_NAMES = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}


def arguments(text: TextConfig, raw: Config, scaled: bool = True) -> Config:
    """The config for mlx-lm's class. Without `scaled` it has no rope scaling."""
    found = _without_dropped(text.settings) | _older_rope(text)
    if not scaled:
        found["rope_scaling"] = None
    for name, source in _OLDER_NAMES.items():
        if found.get(name) is None and found.get(source) is not None:
            found[name] = found[source]
    if text.reference is not None:  # otherwise the class's own defaults are the right ones
        for key, size in _implied_sizes(found).items():
            if found.get(key) is None:
                found[key] = size
        found |= _global_attention(text)
    found |= _in_the_class_words(found, text.family)
    # Where a class has a head of its own, that is one matrix to replace, tied or not.
    found["tie_word_embeddings"] = False
    return _wrapped(found, raw)


def _wrapped(found: Config, raw: Config) -> Config:
    """A wrapper's class looks for the language model's settings inside, at the top, or both."""
    identity = {key: raw[key] for key in ("model_type", "architectures") if key in raw}
    if "text_config" in raw:
        return _without_dropped(raw) | found | identity | {"text_config": found}
    if found.get("model_type", "").endswith("_text"):
        return found | identity | {"text_config": found}
    return found | identity


def _without_dropped(config: Config) -> Config:
    return {key: value for key, value in config.items() if key not in DROPPED}


def _implied_sizes(given: Config) -> Config:
    """Those that transformers works out as it goes."""
    hidden, heads = given.get("hidden_size"), given.get("num_attention_heads")
    if not (isinstance(hidden, int) and isinstance(heads, int) and heads):
        return {}
    head = given.get("head_dim") or hidden // heads
    share = given.get("partial_rotary_factor") or 1.0
    return {
        "head_dim": head,
        "rotary_dim": int(head * share),
        "n_inner": 4 * hidden,
        "partial_rotary_factor": share,
    }


def _global_attention(text: TextConfig) -> Config:
    """`per_layer_config` gives layers their own sizes. mlx-lm has that only for Gemma 4."""
    given = mapping(text.settings, "per_layer_config", text.where)
    if "global_head_dim" not in text.family.read:
        if any(given.values()):
            raise text.refusal("per_layer_config", given)
        return {}
    by_layer = {int(layer): sizes for layer, sizes in given.items()}
    kinds = text.settings["layer_types"]
    of_full = by_layer.get(kinds.index(FULL), {})
    for layer, kind in enumerate(kinds):
        own = by_layer.get(layer, {})
        if own != (of_full if kind == FULL else {}) or own.keys() - _GLOBAL_NAMES.keys():
            raise text.refusal("per_layer_config", given)
    found = {"global_head_dim": text.settings["head_dim"]}
    return found | {_GLOBAL_NAMES[key]: size for key, size in of_full.items()}


def _in_the_class_words(given: Config, family: GenericFamily) -> Config:
    found: Config = dict.fromkeys(sorted(family.placeholders - given.keys()))
    period = _window_period(given.get("layer_types"))
    if given.get("sliding_window") and period:
        spelled = "L" * (period - 1) + "G"
        found["sliding_window_pattern"] = spelled if family.spells_window_pattern else period
    if family.mamba_layer_types:
        for key in ("layer_types", "layers_block_type"):
            if given.get(key):
                found[key] = [_MAMBA_LAYER_TYPES.get(kind, kind) for kind in given[key]]
    if family.spells_nope and given.get("position_embedding_type", "") is None:
        found["position_embedding_type"] = "nope"
    return found


def _window_period(kinds: object) -> int | None:
    """n, if every nth layer sees everything and the rest have a window."""
    if not isinstance(kinds, list):
        return None
    period = [*kinds, FULL].index(FULL) + 1
    regular = [SLIDING if (layer + 1) % period else FULL for layer in range(len(kinds))]
    return period if kinds == regular else None


def is_by_layer_type(rope_parameters: Config) -> bool:
    return any(isinstance(value, dict) for value in rope_parameters.values())


def _older_rope(text: TextConfig) -> Config:
    """`rope_parameters` as `rope_theta`, `rope_scaling` and their like."""
    given = mapping(text.settings, "rope_parameters", text.where)
    if not given:
        return {}
    older: Config = {}
    if is_by_layer_type(given):
        if local := given.get(SLIDING):
            older["rope_local_base_freq"] = local.get("rope_theta")
        first = next(each for each in given.values() if isinstance(each, dict))
        given = given.get(FULL) or first
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in given:
            older[key] = given[key]
    kind = given.get("rope_type", given.get("type", "default"))
    if kind == "default":
        return older | {"rope_scaling": None}
    scaling = {key: value for key, value in given.items() if key not in older}
    return older | {"rope_scaling": scaling | {"type": kind, "rope_type": kind}}
