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
from mlx_lm.models import activations, bailing_moe_linear, gated_delta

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


@contextlib.contextmanager
def installed(device: mx.DeviceType) -> Iterator[None]:
    modules = [mx.fast, *(m for n, m in sys.modules.copy().items() if n.startswith("mlx_lm."))]
    with contextlib.ExitStack() as undo:
        for name, (theirs, ours) in (_ON_CPU if device == mx.cpu else _ANYWHERE).items():
            for module in (each for each in modules if vars(each).get(name) is theirs):
                undo.callback(setattr, module, name, theirs)
                setattr(module, name, _in_this_thread(ours, theirs))
        yield


def _in_this_thread(ours: Function, theirs: Function) -> Function:
    thread = threading.get_ident()
    return lambda *args, **options: (ours if threading.get_ident() == thread else theirs)(
        *args, **options
    )
