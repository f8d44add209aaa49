"""A config as JSON gives it."""

import json
from typing import Any

from effort.errors import EffortError

Config = dict[str, Any]


def untagged(config: Config) -> Config:
    """A deep copy, with the floats that JSON lacks: transformers writes `{"__float__": "NaN"}`."""

    def decode(value: Config) -> Any:
        return float(value["__float__"]) if value.keys() == {"__float__"} else value

    return json.loads(json.dumps(config), object_hook=decode)


def mapping(raw: Config, key: str, where: str) -> Config:
    value = raw.get(key) or {}
    if not isinstance(value, dict):
        raise EffortError(f"{where}: {key} must be a JSON object, not {value!r:.60}")
    return value
