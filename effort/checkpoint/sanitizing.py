"""Running mlx-lm's `sanitize`, which renames and rearranges tensors, without reading any."""

from __future__ import annotations

import builtins
import functools
import importlib.util
import re
from collections import Counter
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import mlx.core as mx

from effort.checkpoint import lazy
from effort.checkpoint.lazy import LazyTensor
from effort.families.generic import classes
from effort.families.values import Config

Tensors = dict[str, LazyTensor]

_FUSED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")
_ONE_EXPERT = re.compile(r"(.*\.experts)\.([0-9]+)\.(gate|up|down)_proj\.weight")
_JOINS = {"stack": lazy.stack, "concatenate": lazy.concatenate}


class _Functions:
    """Stands in for `mx`: a function of a lazy tensor is that tensor's method."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        real = getattr(self._real, name)
        if name == "linalg":
            return _Functions(real)
        if not callable(real) or isinstance(real, type):
            return real

        def either(*args: Any, **options: Any) -> Any:
            if args and isinstance(args[0], LazyTensor):
                return getattr(args[0], name)(*args[1:], **options)
            if name in _JOINS and isinstance(args[0][0], LazyTensor):
                return _JOINS[name](*args, **options)
            return real(*args, **options)

        return either


@functools.cache
def _private_copy(name: str) -> ModuleType:
    """A module of mlx-lm, loaded again with `_Functions` as `mx`. The real one is untouched."""
    spec: Any = importlib.import_module(name).__spec__  # dataclasses look for the real one
    module = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
    spec.loader.exec_module(module)
    vars(module)["mx"] = _Functions(mx)
    return module


def _import(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    """A wrapper's `sanitize` calls those of the modules beside it, so they are copies too."""
    if level != 1:
        return builtins.__import__(name, globals, locals, fromlist, level)
    if name:
        return _private_copy(f"{classes.PACKAGE}.{name}")
    return SimpleNamespace(**{n: _private_copy(f"{classes.PACKAGE}.{n}") for n in fromlist})


def sanitizer(arguments: Config, where: str) -> Callable[[Tensors], Tensors]:
    """The `sanitize` of the family's class, for lazy tensors."""
    return getattr(classes.build(arguments, where, _private_copy), "sanitize", dict)


def spellings(tensors: Tensors) -> Iterator[Tensors]:
    """The checkpoint as it is, then in the other ways that transformers reads and writes it."""
    turned_weights = functools.partial(_turned, ending=".weight")
    for arrange in (dict, _by_expert, _fused, _turned, turned_weights):
        layout = arrange(tensors)
        for rename in _RENAMES:
            if layout and len(renamed := {rename(k): v for k, v in layout.items()}) == len(layout):
                yield renamed


def _renaming(*pairs: tuple[str, str]) -> Callable[[str], str]:
    def rename(name: str) -> str:
        for pattern, replacement in pairs:
            name = re.sub(pattern, replacement, name)
        return name

    return rename


_UNWRAPPED = r"^(model\.language_model|language_model\.model)\.", "model."
_RENAMES = (
    _renaming(),
    _renaming((r"^(transformer|model)\.", "")),  # the class expects the model without its head
    _renaming((r"^(?!lm_head\.)", "model.")),  # the checkpoint is that
    _renaming((r"^(?!lm_head\.)", "transformer.")),
    _renaming(_UNWRAPPED, (r"^(?!language_model\.)", "language_model.")),
    _renaming(_UNWRAPPED, (r"^language_model\.", "")),
    _renaming(_UNWRAPPED, (r"^model\.", "model.language_model.")),
)


def _by_expert(tensors: Tensors) -> Tensors:
    """transformers 5 can save the experts fused, which most classes cannot take."""
    found = {}
    for name, tensor in tensors.items():
        if not (fused := _FUSED.fullmatch(name)) or tensor.ndim != 3:
            found[name] = tensor
            continue
        roles = ["down"] if fused[2] == "down_proj" else ["gate", "up"]
        for expert in range(tensor.shape[0]):
            parts = zip(roles, tensor[expert].split(len(roles)), strict=True)
            found |= {f"{fused[1]}.{expert}.{role}_proj.weight": part for role, part in parts}
    return found if len(found) != len(tensors) else {}


def _fused(tensors: Tensors) -> Tensors:
    """Separate experts as transformers' fused stacks: some classes take nothing else."""
    found = {name: tensor for name, tensor in tensors.items() if not _ONE_EXPERT.fullmatch(name)}
    parts = [match for name in tensors if (match := _ONE_EXPERT.fullmatch(name))]
    try:
        for stack, count in Counter(match[1] for match in parts if match[3] == "down").items():
            gate, up, down = (
                lazy.stack([tensors[f"{stack}.{n}.{role}_proj.weight"] for n in range(count)])
                for role in ("gate", "up", "down")
            )
            found[f"{stack}.gate_up_proj"] = lazy.concatenate([gate, up], axis=1)
            found[f"{stack}.down_proj"] = down
    except (KeyError, ValueError):
        return {}
    return found if parts else {}


def _turned(tensors: Tensors, ending: str = "") -> Tensors:
    """Fused experts are `[experts, in, out]` to some, and `[experts, out, in]` to others."""
    stacks = [name for name in tensors if _FUSED.fullmatch(name) and tensors[name].ndim == 3]
    turned = {name + ending: tensors[name].swapaxes(1, 2) for name in stacks}
    return turned and {name: tensors[name] for name in tensors if name not in stacks} | turned
