"""Building the model of any family: mlx-lm's graph, filled from a source of weights.

Embeddings and parameters enter the graph as fp32, so every activation is fp32 too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from effort.families import layout
from effort.families.config import Config, architecture
from effort.families.generic import classes
from effort.families.layout import Slot
from effort.io.arrays import to_float32
from effort.runtime.model import offsets, skeleton
from effort.runtime.model.base import Model
from effort.runtime.model.embeddings import Embeddings, Head
from effort.runtime.model.layers import BucketLinear, Dial, Projection

Dense = Callable[[Slot], np.ndarray]  # a slot's values
Project = Callable[[Sequence[Slot]], Projection]  # from its slots, one per expert


def build(config: Config, dense: Dense, project: Project, head: Projection | None = None) -> Model:
    """`head` is the output head, where it is stored as buckets."""
    graph, dial = skeleton.build(config), Dial()
    logits = _place_ends(graph, config, dense, head, dial)
    modules, spare = dict(graph.named_modules()), set(classes.spare_modules(graph))
    for layer in range(config["num_hidden_layers"]):
        stacks: dict[str, list[Slot]] = {}
        for slot in layout.layer_slots(config, layer):
            if slot.path and slot.path.removesuffix(".weight") not in spare:
                stacks.setdefault(slot.path, []).append(slot)
        # Matrices first, since a bias is set on the module that replaces mlx-lm's.
        for path, slots in sorted(stacks.items(), key=lambda item: not item[1][0].bucketed):
            owner = path.rpartition(".")[0]
            if slots[0].bucketed:
                classes.replace(graph, path, BucketLinear(project(slots), dial))
            elif type(modules.get(owner)) is nn.Embedding:
                classes.replace(graph, owner, Embeddings(dense(slots[0])))
            else:
                of_experts = owner in stacks and modules[owner].weight.ndim == 3
                place = f"{owner}.biases_by_expert" if of_experts else path
                classes.replace(graph, place, mx.array(to_float32(dense(slots[0]))))
    # Constants too, such as a rope's frequencies: the model may run in another thread.
    mx.eval([x for module in graph.modules() for x in module.values() if type(x) is mx.array])
    return Model(config, graph, logits, dial)


def _place_ends(
    graph: Any, config: Config, dense: Dense, head: Projection | None, dial: Dial
) -> Any:
    """Put in the embeddings and the head, and return the module that gives the logits."""
    ends, slots = architecture(config), {s.name: s for s in layout.layer_slots(config, 0)}
    values = dense(slots[layout.EMBEDDINGS])
    table = Embeddings(values)
    logits: Any = table
    if head is not None:
        if layout.HEAD not in slots and not head.is_fitted:  # a fit gives such columns more bits
            head = offsets.with_exact_columns(head, values, ends.least_offset)
        logits = BucketLinear(offsets.with_means(head, ends.head_means), dial)
    elif layout.HEAD in slots:
        weights = dense(slots[layout.HEAD])
        for column, mean in ends.head_means:
            weights[:, column] += np.float32(mean)
        logits = Head(weights)
    elif ends.head:
        logits = Head(table.weight)
    classes.replace(graph, ends.embeddings, table)
    if ends.head:
        classes.replace(graph, ends.head, logits)
    elif logits is not table:
        table.head = logits
    return logits
