"""A config as JSON gives it."""

from typing import Any

from effort.errors import EffortError

Config = dict[str, Any]


def mapping(raw: Config, key: str, where: str) -> Config:
    value = raw.get(key) or {}
    if not isinstance(value, dict):
        raise EffortError(f"{where}: {key} must be a JSON object, not {value!r:.60}")
    return value
