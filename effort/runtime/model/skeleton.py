"""mlx-lm's graph for a config, mended to compute what transformers does, with no weights yet."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models import llama, mixtral, qwen3
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.cache import RotatingKVCache

from effort.errors import EffortError
from effort.families import layout, rope
from effort.families.config import FAMILIES, Config, Family, architecture, windows
from effort.families.generic import classes, manifest, quirks
from effort.runtime.model.rope import GrowingAttention, Rope

_WHERE = "the model's config"


def build(config: Config) -> Any:
    """Its random weights are lazy, and never computed."""
    family = FAMILIES.get(config["model_type"])
    return _from_llama(config, family) if family else _from_manifest(config)


def _from_llama(config: Config, family: Family) -> Any:
    """mlx-lm's own Mixtral ignores `head_dim` and rope scaling, and its Qwens sliding windows."""
    arguments = architecture(config).arguments
    graph = llama.Model(llama.ModelArgs.from_dict(arguments))
    rotation = rope.of_whole_heads(config, _WHERE)
    # Set afterwards, since Llama's constructor insists on one layer without a window.
    sliding = [window is not None for window in windows(config)]
    graph.model.swa_idx = sliding.index(True) if any(sliding) else None
    graph.model.fa_idx = 0 if all(sliding) else sliding.index(False)
    for block, slides in zip(graph.layers, sliding, strict=True):
        block.use_sliding = slides
        if family.head_norms:
            block.self_attn = qwen3.Attention(graph.args)
        if family.growing_queries:
            block.self_attn = GrowingAttention(graph.args, rotation)
        block.self_attn.rope = Rope(rotation)
        if architecture(config).experts:
            # Llama's block calls them `mlp`. Adapters know them by their name in Mixtral.
            del block["mlp"]
            experts = mixtral.MixtralSparseMoeBlock(mixtral.ModelArgs.from_dict(arguments))
            block.block_sparse_moe = vars(block)["mlp"] = experts
    return graph


def _from_manifest(config: Config) -> Any:
    recorded = manifest.of(config)
    graph = classes.build(recorded["arguments"], _WHERE)
    module_name = classes.family_of(recorded["arguments"], _WHERE).module
    paths = {id(module): path for path, module in graph.named_modules()}
    by_layer = zip(list(graph.layers), recorded["ropes"], recorded["windows"], strict=True)
    for layer, rope_settings, window in by_layer:
        if rope_settings:
            _replace_ropes(layer, quirks.rope_settings(module_name, rope_settings))
        if module_name in quirks.GROUPED_SCORES and layer.self_attn.repeats > 1:
            layer.self_attn = _extended(layer.self_attn, GroupedAttention)
        layer.imposed_window = window
        if window:
            classes.replace(graph, paths[id(layer)], _extended(layer, WindowedLayer))
    if any(recorded["windows"]) and hasattr(graph, "make_cache"):
        graph.make_cache = functools.partial(_caches, graph.make_cache, recorded["windows"])
    _check_parameters(graph, config)
    return graph


def _caches(make: Callable[[], list[Any]], imposed: Sequence[int | None]) -> list[Any]:
    """The class's caches. Where it has a window of another size, as MiMo does, ours holds."""
    caches = make()
    for cache, window in zip(caches, imposed, strict=False):
        if window and isinstance(cache, RotatingKVCache):
            cache.max_size = window
    return caches


def _replace_ropes(layer: Any, settings: Config) -> None:
    for path, module in classes.ropes_in(layer).items():
        rotation = rope.Rotation(settings, settings.get("size", classes.rope_size(module)), _WHERE)
        classes.replace(layer, path, Rope(rotation, getattr(module, "traditional", False)))


def _check_parameters(graph: Any, config: Config) -> None:
    """A parameter that the folder does not fill would keep its random values."""
    recorded, spare = manifest.of(config), set(classes.spare_modules(graph))
    stored = {
        f"{name}.weight" if kind == manifest.MATRIX else name: tuple(shape)
        for name, kind, shape in manifest.entries(config)
        if name.removesuffix(".weight") not in {*spare, layout.HEAD}
    }
    table = stored.pop(layout.EMBEDDINGS, ())
    for path in filter(None, (recorded["embeddings"], recorded["head"])):
        stored[f"{path}.weight"] = table
    needed = {name: array.shape for name, array in dict(tree_flatten(graph.parameters())).items()}
    for name in stored.keys() | needed.keys():
        if stored.get(name) != needed.get(name):
            raise EffortError(
                f"the installed mlx-lm's {config['model_type']} and these files disagree about "
                f"{name}: convert the model again"
            )


class WindowedLayer(nn.Module):
    """A layer with a sliding window that its class lacks. Its cache may hold every token."""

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


def _extended(module: nn.Module, extension: type) -> nn.Module:
    """The module's parts in a subclass. A wrapper would change the paths that adapters name."""
    extended = _subclass(type(module), extension)()
    for name, part in module.items():
        extended[name] = part
    vars(extended).update(vars(module))
    return extended


@functools.cache
def _subclass(base: type, extension: type) -> type:
    """It starts empty, since each family's class is built from other arguments."""
    return type(base.__name__, (extension, base), {"__init__": nn.Module.__init__})
