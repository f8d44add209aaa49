"""Running mlx-lm's `sanitize`, which renames and rearranges tensors, without reading any."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx

from effort.checkpoint import deferred
from effort.checkpoint.deferred import Deferred
from effort.families.generic import classes

Tensors = dict[str, Deferred]

_FUSED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")
_ONE_EXPERT = re.compile(r"(.*\.experts)\.([0-9]+)\.(gate|up|down)_proj\.weight")
_JOINS = {"stack": deferred.stack, "concatenate": deferred.concatenate}
_patching = threading.Lock()


class _Functions:
    """Stands in for `mx`: a function of a deferred array is that array's method."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        real = getattr(self._real, name)
        if name == "linalg":
            return _Functions(real)
        if not callable(real) or isinstance(real, type):
            return real

        def either(*args: Any, **options: Any) -> Any:
            if args and isinstance(args[0], Deferred):
                return getattr(args[0], name)(*args[1:], **options)
            if name in _JOINS and isinstance(args[0][0], Deferred):
                return _JOINS[name](*args, **options)
            return real(*args, **options)

        return either


@contextlib.contextmanager
def _deferring() -> Iterator[None]:
    """A wrapper's `sanitize` calls other modules'. Real arrays pass through as ever."""
    loaded = [m for name, m in list(sys.modules.items()) if name.startswith(classes.PACKAGE)]
    with _patching:
        users = [vars(module) for module in loaded if vars(module).get("mx") is mx]
        for names in users:
            names["mx"] = _Functions(mx)
        try:
            yield
        finally:
            for names in users:
                names["mx"] = mx


def sanitize(graph: Any, tensors: Tensors) -> Tensors:
    with _deferring():
        return graph.sanitize(dict(tensors)) if hasattr(graph, "sanitize") else dict(tensors)


def spellings(tensors: Tensors) -> Iterator[Tensors]:
    """The checkpoint as it is, then in the other ways that transformers reads and writes it."""
    for arrange in (
        dict,
        _by_expert,
        _fused,
        _turned,
        functools.partial(_turned, ending=".weight"),
    ):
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
    """Some classes take nothing else."""
    found = {name: tensor for name, tensor in tensors.items() if not _ONE_EXPERT.fullmatch(name)}
    parts = [match for name in tensors if (match := _ONE_EXPERT.fullmatch(name))]
    try:
        for stack, count in Counter(match[1] for match in parts if match[3] == "down").items():
            gate, up, down = (
                deferred.stack([tensors[f"{stack}.{n}.{role}_proj.weight"] for n in range(count)])
                for role in ("gate", "up", "down")
            )
            found[f"{stack}.gate_up_proj"] = deferred.concatenate([gate, up], axis=1)
            found[f"{stack}.down_proj"] = down
    except (KeyError, ValueError):
        return {}
    return found if parts else {}


def _turned(tensors: Tensors, ending: str = "") -> Tensors:
    """Fused experts are `[experts, in, out]` to some, and `[experts, out, in]` to others."""
    stacks = [name for name in tensors if _FUSED.fullmatch(name) and tensors[name].ndim == 3]
    turned = {name + ending: tensors[name].swapaxes(1, 2) for name in stacks}
    return turned and {name: tensors[name] for name in tensors if name not in stacks} | turned
