"""Which layers of a graph become buckets, and running it without their weights."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.models.switch_layers import SwitchLinear

from effort.families.generic import classes
from effort.families.values import Config
from effort.formats import MAX_INPUTS

# Planes pads a matrix to 64 outputs, and with few inputs a matmul has no rows to leave out.
LEAST_OUTPUTS, LEAST_INPUTS = 64, 32
_ROUTER = re.compile(r"(.*\.)?(gate|router|wg)(\..*)?")
_MOST_ROUTES = 1024  # a wider layer of that name is a feed-forward gate


def becomes_buckets(path: str, module: Any) -> bool:
    if type(module) not in (nn.Linear, SwitchLinear):  # a subclass computes something else
        return False
    outputs, inputs = module.weight.shape[-2:]
    routes = type(module) is nn.Linear and _ROUTER.fullmatch(path) and outputs <= _MOST_ROUTES
    return not routes and outputs >= LEAST_OUTPUTS and LEAST_INPUTS <= inputs <= MAX_INPUTS


class _Blank(nn.Module):
    """Stands in for a layer: zeros in the shape of its output."""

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


def trace(graph: Any, arguments: Config, lengths: Sequence[int]) -> list[Any]:
    """Run chunks of these lengths lazily, and return the caches. It strips the graph's layers."""
    for path, module in graph.named_modules():
        if type(module) is nn.Embedding or becomes_buckets(path, module):
            classes.replace(graph, path, _Blank(module))
    caches = make_prompt_cache(graph)
    for length in lengths:
        classes.run(graph, arguments, mx.zeros((1, length), mx.int32), caches)
    return caches
