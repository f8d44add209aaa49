"""Puts the fit's attention, SwiGLU and recurrences in place of MLX's while a layer runs.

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

from effort.quantize import attention, recurrences, swiglu

Function = Callable[..., Any]

# By name: the library's function, and ours.
_ANYWHERE: dict[str, tuple[Function, Function]] = {
    "gated_delta_ops": (gated_delta.gated_delta_ops, recurrences.gated_delta),
    "recurrent_gla": (bailing_moe_linear.recurrent_gla, recurrences.gated_linear),
}
_ON_CPU: dict[str, tuple[Function, Function]] = _ANYWHERE | {
    "scaled_dot_product_attention": (mx.fast.scaled_dot_product_attention, attention.attend),
    "swiglu": (activations.swiglu, swiglu.swiglu),
}


def installed(device: mx.DeviceType) -> contextlib.AbstractContextManager[None]:
    return _rebound(_ON_CPU if device == mx.cpu else _ANYWHERE)


def differentiable() -> contextlib.AbstractContextManager[None]:
    """Gives every layer a gradient on a GPU, and the same one each time.

    mlx-lm's own Metal kernels have none, so its layers are told that they run on a CPU. Then they
    use plain operations, which MLX still puts on the GPU.
    """
    on_cpu = mx.default_device, lambda: mx.Device(mx.cpu)
    return _rebound({"default_device": on_cpu, "_gather_sort": (switch_layers._gather_sort, _sort)})


def _sort(x: mx.array, indices: mx.array) -> tuple[mx.array, mx.array, mx.array]:
    """mlx-lm's takes a token once for each expert, and a GPU adds those gradients in any order."""
    order = mx.argsort(indices.flatten())
    each = mx.repeat(x.flatten(0, -3), indices.shape[-1], axis=0)
    return each[order], indices.flatten()[order], mx.argsort(order)


@contextlib.contextmanager
def _rebound(functions: dict[str, tuple[Function, Function]]) -> Iterator[None]:
    modules = [mx, mx.fast, *(m for n, m in sys.modules.copy().items() if n.startswith("mlx_lm."))]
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
