"""Puts the fit's attention, RoPE, SwiGLU and recurrences in place of MLX's while a layer runs.

The runtime's CPU kernels cannot serve here: they have no gradient. mlx-lm's families call these
functions by their global names and take no others, so the names are rebound, only for as long as
the layer runs, and calls from other threads still reach the originals.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
from mlx_lm.models import activations, bailing_moe_linear, gated_delta, switch_layers

from effort.backends.cpu.fitting import rope
from effort.quantize import attention, recurrences, swiglu

Function = Callable[..., Any]

# By name: the library's function, and ours.
_ANYWHERE: dict[str, tuple[Function, Function]] = {
    "gated_delta_ops": (gated_delta.gated_delta_ops, recurrences.gated_delta),
    "recurrent_gla": (bailing_moe_linear.recurrent_gla, recurrences.gated_linear),
}
_ON_CPU: dict[str, tuple[Function, Function]] = _ANYWHERE | {
    "scaled_dot_product_attention": (mx.fast.scaled_dot_product_attention, attention.attend),
    "rope": (rope.THEIRS, rope.rope),
    "swiglu": (activations.swiglu, swiglu.swiglu),
}


def installed(device: mx.DeviceType) -> contextlib.AbstractContextManager[None]:
    return _rebound(_ON_CPU if device == mx.cpu else _ANYWHERE)


@contextlib.contextmanager
def differentiable() -> Iterator[None]:
    """Gives every layer a gradient on a GPU, and the same one each time.

    mlx-lm's own Metal kernels have none, so its layers are told that they run on a CPU. Then they
    use plain operations, which MLX still puts on the GPU.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            _rebound({"default_device": (mx.default_device, lambda: mx.Device(mx.cpu))})
        )
        for block in (switch_layers.SwitchGLU, switch_layers.SwitchMLP):
            calls = block.__call__, _with_a_copy_for_each_expert(block.__call__)
            stack.enter_context(_rebound({"__call__": calls}, [block]))
        yield


def _with_a_copy_for_each_expert(theirs: Function) -> Function:
    """mlx-lm gathers a token once for each expert, and a GPU adds those gradients in any order."""

    def call(block: Any, x: mx.array, indices: mx.array) -> mx.array:
        each = mx.repeat(x[..., None, :], indices.shape[-1], axis=-2)
        return theirs(block, each, indices[..., None]).squeeze(-2)

    return call


@contextlib.contextmanager
def _rebound(
    functions: dict[str, tuple[Function, Function]], owners: list[Any] | None = None
) -> Iterator[None]:
    libraries = (m for n, m in sys.modules.copy().items() if n.startswith("mlx_lm."))
    modules = owners or [mx, mx.fast, *libraries]
    with contextlib.ExitStack() as undo:
        for name, (theirs, ours) in functions.items():
            for module in (each for each in modules if vars(each).get(name) is theirs):
                undo.callback(setattr, module, name, theirs)
                setattr(module, name, _in_this_thread(ours, theirs))
        yield


def _in_this_thread(ours: Function, theirs: Function) -> Function:
    thread = threading.get_ident()
    return lambda *args, **options: (ours if threading.get_ident() == thread else theirs)(
        *args, **options
    )
