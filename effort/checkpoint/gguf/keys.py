"""A GGUF file's keys, each checked as it is asked for."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from effort.errors import EffortError

NEEDED: Any = object()
_KINDS = {
    int: "a whole number from 0 to 2^31",
    float: "a number",
    bool: "true or false",
    str: "a text",
    list: "a list of texts",
    np.ndarray: "a list of numbers",
}


class Keys:
    """Those that start with `prefix`. `unread` has the ones that nobody has asked for."""

    def __init__(self, values: Mapping[str, Any], prefix: str, where: str) -> None:
        self._prefix, self.where = prefix, where
        self._values = {
            k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)
        }
        self.unread = set(self._values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def is_list(self, key: str) -> bool:
        return isinstance(self._values.get(key), np.ndarray)

    def get(self, key: str, kind: type, default: Any = NEEDED) -> Any:
        self.unread.discard(key)
        if key not in self._values:
            if default is NEEDED:
                raise EffortError(f"{self.where} has no {self._prefix}{key}")
            return default
        value = self._values[key]
        if kind is float and type(value) in (int, float) and math.isfinite(value):
            return float(value)
        if kind is list and isinstance(value, np.ndarray) and not value.size:
            return []
        out_of_range = type(value) is int and not 0 <= value <= 2**31
        if kind is float or type(value) is not kind or out_of_range:
            raise self.refusal(key, f"must be {_KINDS[kind]}")
        return value

    def each(self, key: str, layers: int) -> list[int]:
        """A whole number for each layer, from a list or from one for all."""
        if not self.is_list(key):
            return [self.get(key, int)] * layers
        values = self.get(key, np.ndarray)
        if len(values) != layers or values.dtype.kind == "f":
            raise self.refusal(key, f"must list a whole number for each of {layers} layers")
        return list(map(int, values))

    def expect(self, key: str, *usual: Any) -> None:
        """For a key of which only these values can be followed."""
        if self.get(key, type(usual[0]), usual[0]) not in usual:
            raise self.refusal(key, f"is supported only as {usual[0]}")

    def refusal(self, key: str, why: str) -> EffortError:
        value = " ".join(f"{self._values.get(key)!r:.60}".split())
        return EffortError(f"{self.where}: {self._prefix}{key:.100} is {value}, and {why}")
