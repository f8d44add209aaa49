"""Rotary positions (rope): each scaling that transformers has, checked and turned into numbers.

mlx-lm has most of these under the same names, but drops several of their options.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from effort.errors import EffortError

TRAINED = "original_max_position_embeddings"
KINDS = ("default", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional")


def settings_of(config: Mapping[str, Any], rope: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """`rope_parameters`, or one layer's, with what transformers adds from the config's top."""
    settings = dict(config["rope_parameters"] if rope is None else rope)
    settings["max_position_embeddings"] = config.get("max_position_embeddings")
    if config.get("partial_rotary_factor") is not None:
        settings.setdefault("partial_rotary_factor", config["partial_rotary_factor"])
    if rope is None and TRAINED in config:
        settings[TRAINED] = config[TRAINED]
    settings.setdefault(TRAINED, settings["max_position_embeddings"])
    return settings


@dataclass(frozen=True)
class Rotation:
    """The rope of `size` of a head's values. Making one checks its settings."""

    settings: Mapping[str, Any]
    size: int
    where: str

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise self._refusal("rope_type", f"one of {', '.join(KINDS)}")
        with np.errstate(all="ignore"):
            usable = np.isfinite([*self.speeds(1), *self.speeds(1 << 32), self.magnitude]).all()
        if not usable:
            raise EffortError(f"{self.where}: these rope settings give no finite frequencies")

    @property
    def kind(self) -> Any:
        return self.settings.get("rope_type")

    @property
    def share(self) -> float:
        """Of each head's values, those that turn."""
        return self.number("partial_rotary_factor", 1, 0, 1)

    @property
    def steady_length(self) -> float:
        """The speeds are the same for all sequences up to this length."""
        key = {"longrope": TRAINED, "dynamic": "max_position_embeddings"}.get(self.kind)
        return self.number(key) if key else math.inf

    def speeds(self, length: int) -> np.ndarray:
        """Radians per position for each pair of values, in a sequence of this length."""
        theta, steps = self.number("rope_theta"), np.arange(0, self.size, 2) / self.size
        plain = theta**-steps
        if self.kind == "linear":
            return plain / self.number("factor")
        if self.kind == "proportional":
            turning = int(self.share * self.size // 2)
            return plain / self.number("factor", 1) * (np.arange(len(plain)) < turning)
        if self.kind == "dynamic":
            stretch = 1 + self.number("factor") * max(length / self.steady_length - 1, 0)
            return plain * stretch ** (-steps * self.size / max(self.size - 2, 1))
        if self.kind == "longrope":
            return plain / self._list(
                "long_factor" if length > self.steady_length else "short_factor"
            )
        if self.kind == "llama3":
            low, high = self.number("low_freq_factor"), self.number("high_freq_factor")
            turns = self.number(TRAINED) * plain / (2 * math.pi)
            kept = np.clip((turns - low) / max(high - low, 1e-30), 0, 1)
            return plain * (kept + (1 - kept) / self.number("factor"))
        if self.kind == "yarn":
            stretched = self._yarn_ramp(theta)
            return plain * (1 - stretched + stretched / self.factor)
        return plain

    @property
    def factor(self) -> float:
        """For yarn and longrope, which can take it from the two lengths."""
        if self.settings.get("factor") is None:
            return self.number("max_position_embeddings") / self.number(TRAINED)
        return self.number("factor")

    @property
    def magnitude(self) -> float:
        """What the rotated values are multiplied by."""
        if self.kind not in ("yarn", "longrope"):
            return 1.0
        growth = math.log(max(self.factor, 1))
        if self.kind == "longrope":
            usual = math.sqrt(1 + growth / math.log(self.number(TRAINED, least=2)))
        else:
            own, shared = (self.number(key, 0, 0) for key in ("mscale", "mscale_all_dim"))
            own, shared = (own, shared) if own and shared else (1, 0)
            usual = (1 + 0.1 * own * growth) / (1 + 0.1 * shared * growth)
        return self.number("attention_factor", usual, 0)

    def _yarn_ramp(self, theta: float) -> np.ndarray:
        """From 0 for the pairs that turned often in training to 1 for those that hardly did."""
        if theta == 1:
            raise self._refusal("rope_theta", "other than 1")
        first, last = (
            self.size / 2 * math.log(self.number(TRAINED) / (2 * math.pi * turns), theta)
            for turns in (self.number("beta_fast", 0, 0) or 32, self.number("beta_slow", 0, 0) or 1)
        )
        if self.settings.get("truncate", True) not in (True, False, None):
            raise self._refusal("truncate", "true or false")
        if self.settings.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.size - 1)
        return np.clip((np.arange(self.size // 2) - first) / ((last - first) or 0.001), 0, 1)

    def number(
        self, key: str, default: float | None = None, least: float = 1e-30, most: float = 1e30
    ) -> float:
        value = self.settings.get(key)
        value = default if value is None else value
        if value is None or type(value) not in (int, float) or not least <= value <= most:
            span = f"from {least:g} to {most:g}"
            raise self._refusal(key, "a positive number" if 0 < least < 1 else f"a number {span}")
        return float(value)

    def _list(self, key: str) -> np.ndarray:
        values, count = self.settings.get(key), self.size // 2
        if not (
            isinstance(values, list)
            and len(values) in (1, count)
            and all(type(value) in (int, float) and 0 < value < 1e30 for value in values)
        ):
            raise self._refusal(key, f"a list of {count} positive numbers")
        return np.array(values, float)

    def _refusal(self, key: str, need: str) -> EffortError:
        value = self.settings.get(key)
        return EffortError(
            f"{self.where}: the rope setting {key} must be {need}, not {value!r:.60}"
        )


def of_whole_heads(config: Mapping[str, Any], where: str) -> Rotation:
    """The rope of Llama and its relatives, which turn all of a head's values."""
    rotation = Rotation(settings_of(config), config["head_dim"], where)
    # transformers passes over the share without a scaling, and cannot run with one.
    if rotation.kind not in ("default", "proportional"):
        rotation.number("partial_rotary_factor", 1, 1, 1)
    return rotation


def query_growth(rotation: Rotation) -> tuple[float, float]:
    """Ministral 3's `beta` and `period`: a query grows by `beta * log(1 + position // period)`."""
    return rotation.number("llama_4_scaling_beta", least=0), rotation.number(TRAINED)
