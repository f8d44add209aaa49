"""Refusing, by name, a setting that mlx-lm's class would pass over or apply wrongly."""

from __future__ import annotations

from effort.errors import EffortError
from effort.families.config import FULL, SLIDING
from effort.families.generic import keys, quirks
from effort.families.generic.text_config import TextConfig
from effort.families.values import Config
from effort.io.terminal import listing

# GELU's approximations stay within 0.001 of it.
_SAME_FUNCTION = {
    "swish": "silu",
    "gelu_new": "gelu",
    "gelu_fast": "gelu",
    "gelu_pytorch_tanh": "gelu",
}


def check_keys(raw: Config, text: TextConfig) -> list[str]:
    """Refuse a key that nothing here knows. Returns notes for the plan.

    A family that transformers lacks is published with its makers' own code. Its configs are full
    of keys that only that code reads, so there they are named and let through.
    """
    unknown = keys.unknown(raw)
    if not unknown:
        return []
    listed = listing([f"{key!r:.60}" for key in unknown], 6)
    if text.reference is None:
        return [f"mlx-lm's {text.family.module} does not read these config keys: {listed}"]
    raise EffortError(
        f"{text.where}: unknown setting for {raw['model_type']}: {listed}. If it does not change "
        "what the model computes, remove it from the config"
    )


def check_settings(text: TextConfig) -> None:
    """Refuse a setting that the class does not read, unless it has transformers' default."""
    if text.reference is None:
        return
    family, settings = text.family, text.settings
    agreeing = quirks.AGREEING_VALUES.get(family.module, {})
    for key, value in settings.items():
        if key in agreeing:
            if not agreeing[key](value):
                raise text.refusal(key, value, "runs differently from transformers")
        elif _must_be_default(key, text) and _plain(value) != _plain(text.default(key)):
            raise text.refusal(key, value)


def _must_be_default(key: str, text: TextConfig) -> bool:
    if key == "layer_types" and key in text.family.supplied:
        # Only windows are supplied, and no other kind of layer.
        return not set(text.settings[key] or ()) <= {SLIDING, FULL}
    return key in text.family.fixed


def _plain(value: object) -> object:
    """One spelling for each activation function, and one for all that mean "off"."""
    return _SAME_FUNCTION.get(str(value), value) or None
