"""mlx-lm's class for a model type: finding it, building it, and what its source reads."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import importlib.util
import inspect
import io
import pkgutil
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from effort.errors import EffortError
from effort.families.values import Config, untagged

PACKAGE = "mlx_lm.models"


@contextlib.contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Around another library's code, which may print, exit, or raise anything."""
    with contextlib.redirect_stdout(io.StringIO()) as said:
        try:
            yield
        except (EffortError, OSError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            exited = isinstance(error, SystemExit)
            cause = (
                said.getvalue() if exited else f"{type(error).__name__}: {error}".split("\n\n")[0]
            )
            raise EffortError(f"{subject} ({' '.join(cause.split()):.240})") from error


def module_name(kind: object, architectures: object = None) -> str | None:
    """Only a name that mlx-lm lists is ever imported, so a config cannot point at other code."""
    from mlx_lm import models, utils

    if not isinstance(kind, str):
        return None
    listed = {module.name for module in pkgutil.iter_modules(models.__path__)}
    special = [
        name
        for (model_type, architecture), name in utils.MODEL_ARCHITECTURE_REMAPPING.items()
        if model_type == kind and isinstance(architectures, list) and architecture in architectures
    ]
    # A wrapper's class also runs its language model, when that was saved alone.
    names = [*special, kind, kind.removesuffix("_text"), kind.replace("_", "-")]
    found = (utils.MODEL_REMAPPING.get(name, name) for name in names)
    return next((name for name in found if name in listed), None)


def module_of(config: Config, where: str) -> Any:
    kind = config.get("model_type")
    name = module_name(kind, config.get("architectures"))
    with blaming(f"{where}: mlx-lm cannot load its {name}"):
        module = importlib.import_module(f"{PACKAGE}.{name}") if name else None
    if not hasattr(module, "Model"):
        raise EffortError(
            f"{where}: the model type {kind!r:.60} is not supported: mlx-lm has no class for it, "
            "and a checkpoint's own code is never run"
        )
    return module


def build(arguments: Config, where: str) -> Any:
    """The graph. Its random weights are lazy, and never computed."""
    module = module_of(arguments, where)
    with blaming(f"{where}: mlx-lm's {arguments['model_type']:.60} cannot take this config"):
        graph = module.Model(module.ModelArgs.from_dict(untagged(arguments)))
        graph.eval()
        return graph


def run(graph: Any, arguments: Config, tokens: Any, cache: Any, **options: Any) -> Any:
    """Some classes take a mask from the first layer without a window, even if there is none."""
    if arguments.get("sliding_window_pattern") == len(graph.layers) + 1:
        cache = [*(cache or [None] * len(graph.layers))]
        cache.append(cache[0])
    return graph(tokens, cache=cache, **options)


def replace(graph: Any, path: str, value: Any) -> None:
    *above, last = (int(part) if part.isdigit() else part for part in path.split("."))
    functools.reduce(lambda owner, part: owner[part], above, graph)[last] = value


def ropes_in(layer: Any) -> dict[str, Any]:
    """By path, the rope modules of the kinds that all families share."""
    import mlx.nn as nn

    return {
        path: module
        for path, module in layer.named_modules()
        if type(module) is nn.RoPE or type(module).__module__ == f"{PACKAGE}.rope_utils"
    }


def rope_size(module: Any) -> int:
    return module.dims if hasattr(module, "dims") else module.dim


def takes_mask(layer: Any) -> bool:
    return list(inspect.signature(layer.__call__).parameters)[1:] == ["mask", "cache"]


class Reading(NamedTuple):
    """What the source of a graph's classes shows."""

    settings: set[str]  # those that it declares and uses, or looks up by name
    text: str


def reading(graph: Any) -> Reading:
    kinds = {base for module in graph.modules() for base in type(module).__mro__}
    names = {kind.__module__ for kind in kinds if kind.__module__.startswith(PACKAGE)}
    names -= {f"{PACKAGE}.rope_utils"}  # it reads only what a family hands on
    return _reading(tuple(sorted(names)))


@functools.cache
def _reading(modules: tuple[str, ...]) -> Reading:
    text = "\n".join(inspect.getsource(sys.modules[name]) for name in modules)
    declared, used, quoted = set(), set(), set()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            declared.add(node.target.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            used.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            quoted.add(node.value)
    return Reading(declared & used | quoted, text)
