"""From a checkpoint's config to mlx-lm's graph, and which of its parts become buckets."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.models.switch_layers import SwitchLinear

from effort.errors import EffortError
from effort.families import layout, settings
from effort.families.config import DROPPED
from effort.families.generic import classes, manifest, meaning, translation
from effort.families.generic.audit import Audit
from effort.families.values import Config
from effort.formats import MAX_INPUTS
from effort.io.arrays import Shape

# Planes pads a matrix to 64 outputs, and with few inputs a product has no rows to leave out.
LEAST_OUTPUTS, LEAST_INPUTS = 64, 32
_ROUTER = re.compile(r"(.*\.)?(gate|router|wg)(\..*)?")
_MOST_ROUTES = 1024  # a wider layer of that name is a feed-forward gate
_AT_THE_TOP = ("eos_token_id", "intermediate_size", "num_attention_heads", "num_key_value_heads")
_CONTEXT = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


@dataclass(frozen=True)
class Part:
    """A parameter of the graph, and how it is stored."""

    parameter: str
    name: str
    shape: Shape
    layer: int
    bucketed: bool


@dataclass(frozen=True)
class Blueprint:
    """`config` has its manifest but for the tensors, since their types depend on their values."""

    config: Config
    graph: Any
    parts: list[Part]  # the head's is there, tied or not


def draw(raw: Config, where: str) -> Blueprint:
    module = classes.module_of(raw, where)
    raw = {key: value for key, value in raw.items() if key not in (*DROPPED, manifest.KEY)}
    manifest.check_counts(raw, where)
    meant = meaning.of(raw, where)
    settings.check_common(meant.settings, where)
    with classes.blaming(f"{where}: mlx-lm's {raw['model_type']} cannot run with this config"):
        try:
            arguments = translation.arguments(meant, raw, module, where)
            graph = classes.build(arguments, where)
        except EffortError:
            arguments = translation.arguments(meant, raw, module, where, scaled=False)
            graph = classes.build(arguments, where)
        audit = Audit(graph, arguments, meant, classes.reading(graph), where)
        audit.check_settings()
        recorded = {"arguments": arguments, "ropes": audit.ropes(), "windows": audit.windows()}
        embeddings, head = _ends(graph, meant.settings, where)
        parts = _parts(graph, embeddings, head)
        _rehearse(arguments, where)

    stated = (meant.settings.get(key) for key in _CONTEXT)
    config = raw | {
        "num_hidden_layers": len(graph.layers),
        "vocab_size": parts[-1].shape[0],
        "hidden_size": parts[-1].shape[1],
        "max_position_embeddings": next((n for n in stated if type(n) is int and n > 0), None),
        # A class that has no head of its own ties, and so may one that says nothing.
        "tie_word_embeddings": bool(meant.settings.get("tie_word_embeddings", True)) or not head,
        manifest.KEY: recorded | {"embeddings": embeddings, "head": head},
    }
    for key in _AT_THE_TOP:
        if meant.settings.get(key) is not None:
            config.setdefault(key, meant.settings[key])
    return Blueprint(config, graph, parts)


def _ends(graph: Any, given: Config, where: str) -> tuple[str, str | None]:
    """The paths of the token embeddings and of the head."""
    layers = {id(module) for layer in graph.layers for module in layer.modules()}
    outer = {path: module for path, module in graph.named_modules() if id(module) not in layers}
    tables = {path: m.weight.shape for path, m in outer.items() if type(m) is nn.Embedding}
    if not tables:
        raise EffortError(f"{where}: mlx-lm's {given.get('model_type')} has no plain embeddings")

    def likeness(path: str) -> tuple[bool, ...]:
        rows, width = tables[path]
        named = not re.search(r"wpe|pos", path)
        return named, rows == given.get("vocab_size"), width == given.get("hidden_size")

    embeddings = max(sorted(tables), key=likeness)
    heads = [
        path
        for path, module in outer.items()
        if type(module) is nn.Linear and module.weight.shape == tables[embeddings]
    ]
    return embeddings, max(heads, key=lambda path: "head" in path, default=None)


def _parts(graph: Any, embeddings: str, head: str | None) -> list[Part]:
    modules = dict(graph.named_modules())
    numbers = {id(layer): number for number, layer in enumerate(graph.layers)}
    starts = {
        path: numbers[id(module)] for path, module in modules.items() if id(module) in numbers
    }
    found = []
    for parameter, array in dict(tree_flatten(graph.parameters())).items():
        path, _, last = parameter.rpartition(".")
        if last == "weight" and path in (embeddings, head):
            continue
        above = (parameter[: dot.start()] for dot in re.finditer(r"\.", parameter))
        layer = next((starts[each] for each in above if each in starts), 0)
        bucketed = last == "weight" and _gains(path, modules.get(path))
        found.append(Part(parameter, path if bucketed else parameter, array.shape, layer, bucketed))
    shape = modules[embeddings].weight.shape
    return [
        *found,
        Part(f"{embeddings}.weight", layout.EMBEDDINGS, shape, 0, False),
        Part(f"{head or 'lm_head'}.weight", layout.HEAD, shape, 0, False),
    ]


def _gains(path: str, module: Any) -> bool:
    if type(module) not in (nn.Linear, SwitchLinear):  # a subclass computes something else
        return False
    outputs, inputs = module.weight.shape[-2:]
    routes = type(module) is nn.Linear and _ROUTER.fullmatch(path) and outputs <= _MOST_ROUTES
    return not routes and outputs >= LEAST_OUTPUTS and LEAST_INPUTS <= inputs <= MAX_INPUTS


class _Blank(nn.Module):
    """A layer's shape of output, with no weight."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.is_table, self.sizes = type(module) is nn.Embedding, module.weight.shape

    def __call__(self, x: mx.array, indices: mx.array | None = None, **_: Any) -> mx.array:
        if self.is_table:
            return mx.zeros((*x.shape, self.sizes[1]))
        leading = x.shape[:-1] if indices is None else (*indices.shape, 1)
        return mx.zeros((*leading, self.sizes[-2]))

    def as_linear(self, x: mx.array) -> mx.array:
        return mx.zeros((*x.shape[:-1], self.sizes[0]))


def _rehearse(arguments: Config, where: str) -> None:
    """Trace a prompt and a token, so that what would fail after a conversion fails before it."""
    graph = classes.build(arguments, where)
    for path, module in graph.named_modules():
        if type(module) is nn.Embedding or _gains(path, module):
            classes.replace(graph, path, _Blank(module))
    cache = make_prompt_cache(graph)
    for length in (2, 1):
        classes.run(graph, arguments, mx.zeros((1, length), mx.int32), cache)
