"""From a checkpoint's config to mlx-lm's graph, and which of its parts become buckets."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import mlx.nn as nn
from mlx.utils import tree_flatten

from effort.errors import EffortError
from effort.families import layout, settings
from effort.families.config import DROPPED
from effort.families.generic import audit, classes, manifest, positions, text_config, translation
from effort.families.generic.text_config import TextConfig
from effort.families.generic.tracing import becomes_buckets, trace
from effort.families.values import Config
from effort.io.arrays import Shape

# Its shape alone does not tell: Gemma 3n has no head, and a projection that can be of that shape.
_HEAD = re.compile(r".*head.*|(.*\.)?(embed_out|ff_out|output)")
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
    """A generic family's graph, before any weight is read.

    `config` has its manifest but for the tensors, since their types depend on their values.
    """

    config: Config
    graph: Any
    parts: list[Part]  # the head's is there, tied or not
    notes: list[str]


def draw(raw: Config, where: str) -> Blueprint:
    """Check a source's config, and build mlx-lm's graph from it."""
    raw = {key: value for key, value in raw.items() if key not in (*DROPPED, manifest.KEY)}
    manifest.check_counts(raw, where)
    text = text_config.complete(raw, where)
    settings.check_common(text.settings, where)
    notes = audit.check_keys(raw, text)
    with classes.blaming(f"{where}: mlx-lm's {raw['model_type']} cannot run with this config"):
        arguments, graph = _build(text, raw)
        audit.check_settings(text)
        recorded = {
            "arguments": arguments,
            "ropes": positions.ropes(text, graph, arguments),
            "windows": positions.windows(text, graph),
        }
        embeddings, head = _ends(graph, text.settings, where)
        parts = _parts(graph, embeddings, head)
        # A prompt and a token, so that what would fail after a conversion fails before it.
        trace(classes.build(arguments, where), arguments, (2, 1))

    vocabulary, hidden_size = parts[-1].shape
    config = raw | {
        "num_hidden_layers": len(graph.layers),
        "vocab_size": vocabulary,
        "hidden_size": hidden_size,
        "max_position_embeddings": _context(text.settings),
        # A class that has no head of its own ties, and so may one that says nothing.
        "tie_word_embeddings": bool(text.settings.get("tie_word_embeddings", True)) or not head,
        manifest.KEY: recorded | {"embeddings": embeddings, "head": head},
    }
    for key in _AT_THE_TOP:
        if text.settings.get(key) is not None:
            config.setdefault(key, text.settings[key])
    return Blueprint(config, graph, parts, notes)


def _build(text: TextConfig, raw: Config) -> tuple[Config, Any]:
    """A class may not know the rope's scaling, and need not, if its rope is to be replaced."""
    try:
        arguments = translation.arguments(text, raw)
        return arguments, classes.build(arguments, text.where)
    except EffortError:
        arguments = translation.arguments(text, raw, scaled=False)
        return arguments, classes.build(arguments, text.where)


def _context(given: Config) -> int | None:
    stated = (given.get(key) for key in _CONTEXT)
    return next((length for length in stated if type(length) is int and length > 0), None)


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
        if type(module) is nn.Linear
        and module.weight.shape == tables[embeddings]
        and _HEAD.fullmatch(path)
    ]
    return embeddings, max(heads, key=lambda path: "head" in path, default=None)


def _parts(graph: Any, embeddings: str, head: str | None) -> list[Part]:
    """Every parameter, and last the embeddings and the head, under the built-in names."""
    modules = dict(graph.named_modules())
    layer_of = {id(m): n for n, layer in enumerate(graph.layers) for m in layer.modules()}
    found = []
    for parameter, array in dict(tree_flatten(graph.parameters())).items():
        path, _, last = parameter.rpartition(".")
        if last == "weight" and path in (embeddings, head):
            continue
        owner = path
        while owner not in modules:  # a parameter may lie in a list
            owner = owner.rpartition(".")[0]
        layer = layer_of.get(id(modules[owner]), 0)  # the first shard holds what is in no layer
        bucketed = last == "weight" and becomes_buckets(path, modules.get(path))
        found.append(Part(parameter, path if bucketed else parameter, array.shape, layer, bucketed))
    shape = modules[embeddings].weight.shape
    return [
        *found,
        Part(f"{embeddings}.weight", layout.EMBEDDINGS, shape, 0, False),
        Part(f"{head or 'lm_head'}.weight", layout.HEAD, shape, 0, False),
    ]
