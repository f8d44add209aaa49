"""Attention masks that mlx-lm's classes leave out or get wrong.

A module is swapped for one of a subclass, which holds the same parts. A wrapper around it would
add a name to the paths by which adapters and the CPU's program find those parts.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import create_attention_mask

from effort.families.generic import classes


class WindowedLayer(nn.Module):
    """A layer with a mask of its own. Its cache still holds every token."""

    imposed_window: int

    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        mask = create_attention_mask(x, cache, self.imposed_window, return_array=True)
        return super().__call__(x, mask, cache)


class GroupedAttention(nn.Module):
    """Attention whose scores have an axis for groups of heads, which a batch's mask lacks."""

    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        if isinstance(mask, mx.array) and mask.ndim == 4:
            mask = mask[:, None]
        return super().__call__(x, mask, cache)


def impose_windows(graph: Any, windows: Sequence[int | None]) -> None:
    """Every layer then has an `imposed_window`, which is None where its class's own mask holds."""
    paths = {id(module): path for path, module in graph.named_modules()}
    for layer, window in zip(list(graph.layers), windows, strict=True):
        layer.imposed_window = window
        if window:
            classes.replace(graph, paths[id(layer)], _extended(layer, WindowedLayer))


def group_masks(graph: Any) -> None:
    for layer in graph.layers:
        if layer.self_attn.repeats > 1:
            layer.self_attn = _extended(layer.self_attn, GroupedAttention)


def _extended(module: nn.Module, extension: type) -> nn.Module:
    extended = _subclass(type(module), extension)()
    for name, part in module.items():
        extended[name] = part
    vars(extended).update(vars(module))
    return extended


@functools.cache
def _subclass(base: type, extension: type) -> type:
    """It starts empty, since each family's class is built from other arguments."""
    return type(base.__name__, (extension, base), {"__init__": nn.Module.__init__})
