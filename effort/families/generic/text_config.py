"""The language model's config as transformers completes it, with its entry in the table.

Only transformers' config classes are used. They need no torch, and never run a checkpoint's code.
"""

from __future__ import annotations

import contextlib
import copy
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import transformers

from effort.errors import EffortError
from effort.families.generic import classes, table
from effort.families.generic.table import GenericFamily
from effort.families.values import Config, mapping, untagged


@dataclass(frozen=True)
class TextConfig:
    family: GenericFamily
    settings: Config  # with defaults, and under all their names
    where: str  # the file, for messages
    reference: Any = None  # transformers' config, if it has the family

    def default(self, key: str) -> Any:
        """The value that a setting takes if it is left out, and the others stay."""
        aliases = self.reference.attribute_map
        stored_as = aliases.get(key, key)
        others = {
            name: value
            for name, value in self.reference.to_dict().items()
            if aliases.get(name, name) != stored_as
        }
        for given in (others, {}):  # the others may not be valid without it
            with contextlib.suppress(Exception), _quietly():
                return _settings(type(self.reference)(**given)).get(key)
        return None

    def refusal(self, key: str, value: object, fault: str = "would pass over") -> EffortError:
        return EffortError(
            f"{self.where}: {key:.60} is {value!r:.60}, which mlx-lm's {self.family.module} {fault}"
        )


def complete(raw: Config, where: str) -> TextConfig:
    family = classes.family_of(raw, where)
    model_type, inner = raw["model_type"], mapping(raw, "text_config", where)
    if family.reference is None or model_type not in transformers.CONFIG_MAPPING:
        outer = {key: value for key, value in raw.items() if key != "text_config"}
        return TextConfig(family, outer | inner, where)

    with classes.blaming(f"{where}: transformers refuses this config"), _quietly():
        whole = transformers.CONFIG_MAPPING[model_type].from_dict(untagged(raw))
        text = whole.get_text_config(decoder=True)
        # Older names, which mlx-lm may want, are dropped from the config that transformers makes.
        settings = copy.deepcopy(inner or raw) | _settings(text)
    if text is not whole and getattr(whole, "tie_word_embeddings", False):
        settings["tie_word_embeddings"] = True

    text_type = type(text).model_type
    if text_type != family.reference:
        family = table.find(model_type, [text_type]) or family
    if text_type != family.reference:
        raise EffortError(
            f"{where}: a {model_type} with a language model of the type {text_type!r} is not "
            "supported"
        )
    return TextConfig(family, settings, where, text)


def _settings(config: Any) -> Config:
    """What the config stores, and what it gives under another name or works out."""
    settings = json.loads(config.to_json_string(use_diff=False))
    derived = [
        name
        for name in dir(type(config))
        if not hasattr(transformers.PreTrainedConfig, name)
        and isinstance(getattr(type(config), name), property)
    ]
    for name in [*config.attribute_map, *derived]:
        with contextlib.suppress(Exception):  # it may have no value, or one for each layer
            settings[name] = json.loads(json.dumps(getattr(config, name), allow_nan=False))
    return settings


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    before = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        yield
    finally:
        transformers.logging.set_verbosity(before)
