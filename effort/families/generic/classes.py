"""mlx-lm's class for a family: finding it, building it, and reaching its parts."""

from __future__ import annotations

import contextlib
import importlib
import io
from collections.abc import Callable, Iterator
from typing import Any

from effort.errors import EffortError
from effort.families.config import FAMILIES
from effort.families.generic import table
from effort.families.generic.table import GenericFamily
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
            if isinstance(error, SystemExit):
                cause = said.getvalue()
            else:
                cause = f"{type(error).__name__}: {error}".split("\n\n")[0]
            raise EffortError(f"{subject} ({' '.join(cause.split()):.240})") from error


def family_of(config: Config, where: str) -> GenericFamily:
    """Only a name from the table is ever imported, so a config cannot point at other code."""
    kind = config.get("model_type")
    family = table.find(kind, config.get("architectures"))
    if family is None:
        raise EffortError(
            f"{where}: the model type {kind!r:.60} is not supported: it is not in the table of "
            "families, and a checkpoint's own code is never run"
        )
    return family


def build(
    arguments: Config, where: str, load: Callable[[str], Any] = importlib.import_module
) -> Any:
    """mlx-lm's own model. Its random weights are lazy, and never computed."""
    name = (FAMILIES.get(arguments["model_type"]) or family_of(arguments, where)).module
    with blaming(f"{where}: mlx-lm cannot load its {name}"):
        module = load(f"{PACKAGE}.{name}")
    with blaming(f"{where}: mlx-lm's {arguments['model_type']:.60} cannot take this config"):
        graph = module.Model(module.ModelArgs.from_dict(untagged(arguments)))
    for path in spare_modules(graph):
        owner, key = _place_of(graph, path)
        del owner[key]
    graph.eval()
    return graph


def spare_modules(graph: Any) -> list[str]:
    """The paths of those that the class makes and, given a cache, never runs.

    Gemma 3n's last layers take their keys and values from earlier ones. A checkpoint may hold
    weights for them to make their own, or not.
    """
    return [
        f"{path}.{name}"
        for path, module in graph.named_modules()
        if getattr(module, "is_kv_shared_layer", False)
        for name in ("k_proj", "v_proj", "k_norm")
    ]


def run(graph: Any, arguments: Config, tokens: Any, cache: Any, **options: Any) -> Any:
    if cache is None and arguments.get("num_kv_shared_layers"):
        cache = graph.make_cache()  # it is what carries keys and values from layer to layer
    # Some classes take a mask from the first layer without a window, even if there is none.
    if arguments.get("sliding_window_pattern") == len(graph.layers) + 1:
        cache = [*(cache or [None] * len(graph.layers))]
        cache.append(cache[0])
    return graph(tokens, cache=cache, **options)


def replace(graph: Any, path: str, value: Any) -> None:
    owner, key = _place_of(graph, path)
    owner[key] = value


def _place_of(graph: Any, path: str) -> tuple[Any, str | int]:
    """The module or list that holds what is at this path, and its key there."""
    *above, last = (int(part) if part.isdigit() else part for part in path.split("."))
    owner = graph
    for key in above:
        owner = owner[key]
    return owner, last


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
