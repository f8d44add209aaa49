"""What a config means to transformers, whose answers are the ones to match.

Only its config classes are used. They need no torch, and never run a checkpoint's code.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from effort.families.generic.classes import blaming
from effort.families.values import Config, mapping, untagged


@dataclass(frozen=True)
class Meaning:
    """`settings` are the language model's, with defaults and under all their names.

    `known` is transformers' config of it. Without one, mlx-lm's class is the only definition.
    """

    settings: Config
    known: Any = None

    def names(self, key: str) -> set[str]:
        aliases = self.known.attribute_map if self.known else {}
        key = aliases.get(key, key)
        return {key, *(alias for alias, name in aliases.items() if name == key)}

    @functools.cached_property
    def _source(self) -> str:
        folder = Path(inspect.getfile(type(self.known))).parent
        return "".join(path.read_text("utf-8") for path in folder.glob("modeling_*.py"))

    @functools.cached_property
    def _used(self) -> set[str]:
        return set(re.findall(r"""config(?:\.|, ["'])(\w+)""", self._source))

    def mentions(self, word: str) -> bool:
        return word in self._source

    def uses(self, key: str) -> bool:
        """Whether transformers' model reads the setting."""
        return self.known is not None and bool(self.names(key) & self._used)

    def usual(self, key: str) -> Any:
        """The value that the setting takes if it is left out, and the others stay."""
        names = self.names(key)
        others = {k: v for k, v in self.known.to_dict().items() if k not in names}
        for given in (others, {}):
            with contextlib.suppress(Exception), _quietly():
                return _settings(type(self.known)(**given)).get(key)
        return None


def of(raw: Config, where: str) -> Meaning:
    kind, inner = raw["model_type"], mapping(raw, "text_config", where)
    if kind not in transformers.CONFIG_MAPPING:
        return Meaning({key: raw[key] for key in raw if key != "text_config"} | inner)
    with blaming(f"{where}: transformers refuses this config"), _quietly():
        given = untagged(raw)
        whole = transformers.CONFIG_MAPPING[kind].from_dict(given)
        text = whole.get_text_config(decoder=True)
        # Older names, which mlx-lm may want, are dropped from the config that transformers makes.
        settings = copy.deepcopy(inner or raw) | _settings(text)
    if text is not whole and getattr(whole, "tie_word_embeddings", False):
        settings["tie_word_embeddings"] = True
    return Meaning(settings, text)


def _settings(config: Any) -> Config:
    own = [name for name in dir(type(config)) if not hasattr(transformers.PreTrainedConfig, name)]
    derived = [name for name in own if isinstance(getattr(type(config), name), property)]
    settings = json.loads(config.to_json_string(use_diff=False))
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
