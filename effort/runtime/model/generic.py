"""A generic family's model: mlx-lm's own graph, with its linear layers and ropes replaced.

Embeddings and parameters enter it as fp32, so every activation is fp32 too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.models.switch_layers import SwitchLinear

from effort.errors import EffortError
from effort.families import layout
from effort.families.config import Config
from effort.families.generic import classes, manifest, quirks
from effort.families.layout import Slot
from effort.families.rope import Rotation
from effort.io.arrays import F16, U16, is_bf16, to_float32
from effort.runtime.model import masks
from effort.runtime.model.base import Dense, Model, Project
from effort.runtime.model.embeddings import Embeddings, Head
from effort.runtime.model.layers import BucketLinear, Projection
from effort.runtime.model.offsets import with_exact_offsets
from effort.runtime.model.rope import Rope

_WHERE = "the model's config"


class GenericModel(Model):
    """It shares the graph's children, so that modules have the paths that adapters name."""

    def __init__(
        self, config: Config, dense: Dense, project: Project, head: Projection | None = None
    ) -> None:
        super().__init__()
        self.set_up(config)
        recorded = manifest.of(config)
        graph = classes.build(recorded["arguments"], _WHERE)
        _check_fit(graph, config)
        vars(self)["graph"] = graph  # not a child, which would add its name to every path
        slots = {slot.name: slot for slot in layout.slots(config)}
        self._place_ends(graph, slots, dense, head)
        self._place_tensors(graph, slots, dense, project)
        module_name = classes.family_of(recorded["arguments"], _WHERE).module
        _place_ropes(graph, recorded["ropes"], module_name)
        masks.impose_windows(graph, recorded["windows"])
        if module_name in quirks.GROUPED_SCORES:
            masks.group_masks(graph)
        for name, part in graph.children().items():
            if part or isinstance(part, nn.Module):  # a module without parameters is an empty dict
                self[name] = graph[name]
        self.finish()
        # Constants too, such as a rope's frequencies: the model may run in another thread.
        mx.eval([x for module in graph.modules() for x in module.values() if type(x) is mx.array])

    def _place_ends(
        self, graph: Any, slots: Mapping[str, Slot], dense: Dense, head: Projection | None
    ) -> None:
        recorded, embeddings = manifest.of(self.config), dense(slots[layout.EMBEDDINGS])
        table = _table(embeddings)
        logits: Any
        if head is not None:
            mended = layout.HEAD not in slots and not head.is_fitted
            logits = _BucketHead(
                with_exact_offsets(head, embeddings) if mended else head, self.dial
            )
        elif layout.HEAD in slots:
            logits = _DenseHead(dense(slots[layout.HEAD]))
        else:
            logits = _DenseHead(cast(np.ndarray, table.weight))
        vars(self)["_head"] = logits
        classes.replace(graph, recorded["embeddings"], table)
        if recorded["head"]:
            classes.replace(graph, recorded["head"], logits)
        else:
            table.head = logits

    def _place_tensors(
        self, graph: Any, slots: Mapping[str, Slot], dense: Dense, project: Project
    ) -> None:
        modules, entries = dict(graph.named_modules()), _entries(graph, self.config)
        for entry in (each for each in entries if each.kind == manifest.MATRIX):
            projection = project([slots[name] for name in layout.matrix_names(entry)])
            kind = BucketLinear if len(entry.shape) == 2 else _Experts
            classes.replace(graph, entry.name, kind(projection, self.dial))
        for name, kind_of_entry, _ in entries:
            if kind_of_entry == manifest.MATRIX or name in (layout.EMBEDDINGS, layout.HEAD):
                continue
            values, path = dense(slots[name]), name.rpartition(".")[0]
            if type(modules.get(path)) is nn.Embedding:
                classes.replace(graph, path, _table(values))
            elif isinstance(modules.get(path), SwitchLinear) and f"{path}.weight" not in slots:
                classes.replace(graph, f"{path}.biases_by_expert", mx.array(to_float32(values)))
            else:
                classes.replace(graph, name, mx.array(to_float32(values)))

    @property
    def layers(self) -> list[Any]:
        return self.graph.layers

    @property
    def args(self) -> Any:
        return self.graph.args

    def make_cache(self) -> list[Any]:
        return make_prompt_cache(self.graph)

    def update_modules(self, modules: Any, strict: bool = True) -> Any:
        self.graph.update_modules(modules, strict)
        return super().update_modules(modules, strict)

    def logits(self, tokens: mx.array, cache: Any, **options: Any) -> mx.array:
        arguments = manifest.of(self.config)["arguments"]
        return classes.run(self.graph, arguments, tokens, cache, **options).astype(mx.float32)

    def read(self, tokens: mx.array, cache: Sequence[Any]) -> None:
        self._head.wanted = False
        try:
            with contextlib.suppress(_ReachedHead):
                self.logits(tokens, cache)
        finally:
            self._head.wanted = True


def _place_ropes(graph: Any, ropes: Sequence[Config | None], module_name: str) -> None:
    for layer, recorded in zip(graph.layers, ropes, strict=True):
        if not recorded:
            continue
        settings = quirks.rope_settings(module_name, recorded)
        for path, module in classes.ropes_in(layer).items():
            size = settings.get("size", classes.rope_size(module))
            traditional = getattr(module, "traditional", False)
            classes.replace(layer, path, Rope(Rotation(settings, size, _WHERE), traditional))


def _entries(graph: Any, config: Config) -> list[manifest.TensorEntry]:
    """The folder's tensors, but for those of spare modules, which an older folder may hold."""
    spare = set(classes.spare_modules(graph))
    return [e for e in manifest.entries(config) if e.name.removesuffix(".weight") not in spare]


def _check_fit(graph: Any, config: Config) -> None:
    """A parameter that the folder does not fill would keep its random values."""
    recorded, entries = manifest.of(config), _entries(graph, config)
    stored = {
        f"{name}.weight" if kind == manifest.MATRIX else name: tuple(shape)
        for name, kind, shape in entries
    }
    table = stored.pop(layout.EMBEDDINGS, ())
    stored.pop(layout.HEAD, None)
    for path in filter(None, (recorded["embeddings"], recorded["head"])):
        stored[f"{path}.weight"] = table
    needed = {name: array.shape for name, array in dict(tree_flatten(graph.parameters())).items()}
    for name in stored.keys() | needed.keys():
        if stored.get(name) != needed.get(name):
            raise EffortError(
                f"the installed mlx-lm's {config['model_type']} and these files disagree about "
                f"{name}: convert the model again"
            )


def _table(values: np.ndarray) -> Embeddings:
    if values.dtype == F16:
        return Embeddings(values)
    wide: Any = (
        mx.array(values.view(U16)).view(mx.bfloat16) if is_bf16(values) else mx.array(values)
    )
    return Embeddings(wide)


class _ReachedHead(Exception):
    """No class can be asked to stop before its head, so the head stops it."""


class _BucketHead(BucketLinear):
    wanted = True

    def __call__(self, x: Any, *_: Any, **__: Any) -> Any:
        if not self.wanted:
            raise _ReachedHead
        return super().__call__(x)


class _DenseHead(Head):
    def __call__(self, x: mx.array) -> mx.array:
        return self.as_linear(x) + self.get("bias", 0)


class _Experts(BucketLinear):
    def __call__(self, x: Any, indices: Any = None, sorted_indices: bool = False) -> Any:
        y = super().__call__(x, indices, sorted_indices)
        return y + self.biases_by_expert[indices][..., None, :] if "biases_by_expert" in self else y
