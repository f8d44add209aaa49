"""What a conversion records of a generic model, under the key `effort` of its config.

With it, a folder's tensors are known without mlx-lm, and whichever version of it is installed.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, NotRequired, TypedDict

from effort.errors import EffortError
from effort.families.values import Config

KEY = "effort"
MATRIX = "matrix"
MAX_LAYERS, MAX_EXPERTS, MAX_TENSORS = 1024, 4096, 1 << 18
_NAME = re.compile(r"[\w.]{1,300}", re.ASCII)


class TensorEntry(NamedTuple):
    """A dense parameter, or a linear layer. A stack of experts has three dimensions."""

    name: str
    kind: str  # MATRIX, or a dense tensor's type
    shape: list[int]


class Manifest(TypedDict):
    arguments: Config  # the config, as mlx-lm's class takes it
    embeddings: str  # the path of that module in the graph
    head: str | None  # None where the class multiplies by the embeddings' module
    ropes: list[Config | None]  # by layer: the settings of the rope that replaces mlx-lm's
    windows: list[int | None]  # by layer: a sliding window that the class does not apply itself
    tensors: list[list[list[Any]]]  # by shard: each a `TensorEntry`
    head_means: NotRequired[list[Any]]  # each a column of an untied head, and the mean taken off it


def of(config: Config) -> Manifest:
    return config[KEY]


def entries(config: Config, layer: int | None = None) -> Iterator[TensorEntry]:
    shards = of(config)["tensors"]
    for shard in shards if layer is None else shards[layer : layer + 1]:
        yield from (TensorEntry(*entry) for entry in shard)


def check_counts(settings: object, where: str, depth: int = 0) -> None:
    """Refuse too many layers or experts, before anything builds a module for each."""
    if depth > 8:
        raise EffortError(f"{where} is nested too deeply")
    for key, value in settings.items() if isinstance(settings, dict) else ():
        check_counts(value, where, depth + 1)
        counted = re.fullmatch(r"(\w+_)?n(um)?_(\w+_)?(layer|expert)s?", key)
        limit = MAX_LAYERS if counted and counted[4] == "layer" else MAX_EXPERTS
        if counted and isinstance(value, int) and value > limit:
            raise EffortError(f"{where}: {key:.60} is {value!r:.60}, past the limit of {limit}")


def check(config: Config, where: str) -> None:
    """Refuse a damaged manifest: an index may come from anywhere."""
    try:
        sound = _is_sound(config)
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        sound = False
    if not sound:
        raise EffortError(f"{where} is damaged: its config's {KEY!r} does not describe a model")
    check_counts(of(config)["arguments"], where)
    count = sum(math.prod(e.shape[:-2]) if e.kind == MATRIX else 1 for e in entries(config))
    if count > MAX_TENSORS:
        raise EffortError(f"{where}: the model has {count} tensors, and the limit is {MAX_TENSORS}")


def _is_sound(config: Config) -> bool:
    recorded, layers = of(config), config["num_hidden_layers"]
    by_layer = recorded["ropes"], recorded["windows"], recorded["tensors"]
    return (
        all(isinstance(each, list) and len(each) == layers for each in by_layer)
        and all(recorded["tensors"])
        and _is_size(layers, config["vocab_size"], config["hidden_size"])
        and _is_size(config["max_position_embeddings"] or 1, *filter(None, recorded["windows"]))
        and isinstance(config["model_type"], str)
        and isinstance(recorded["arguments"]["model_type"], str)
        and all(_NAME.fullmatch(path) for path in (recorded["embeddings"], recorded["head"] or "_"))
        and all(isinstance(rope, dict | None) for rope in recorded["ropes"])
        and all(
            type(column) is int and 0 <= column < config["hidden_size"] and math.isfinite(mean)
            for column, mean in recorded.get("head_means", ())
        )
        and all(
            _NAME.fullmatch(name)
            and _is_size(*shape)
            and (len(shape) in (2, 3) if kind == MATRIX else kind in ("F16", "BF16", "F32"))
            for name, kind, shape in entries(config)
        )
    )


def _is_size(*values: object) -> bool:
    return all(type(value) is int and 0 < value <= 1 << 31 for value in values)
