"""Rotary positions in a kernel. On a CPU, MLX makes them of several strided passes."""

from __future__ import annotations

from typing import Any

import mlx.core as mx
import numpy as np

from effort.backends.cpu.fitting import layers
from effort.backends.cpu.workspace import Workspace

THEIRS = mx.fast.rope


def rope(x: mx.array, dims: int, **options: Any) -> mx.array:
    """As `mx.fast.rope`, which gives the cosines and sines by turning one vector at each place."""
    is_usual = x.ndim == 4 and x.shape[3] == dims and isinstance(options["offset"], int)
    if (
        not is_usual
        or options["traditional"]
        or dims % (2 * layers.TURNED)
        or x.dtype != mx.float32
    ):
        return THEIRS(x, dims, **options)
    unit = mx.broadcast_to(mx.arange(dims) < dims // 2, (1, 1, *x.shape[2:])).astype(mx.float32)
    turns = np.array(THEIRS(unit, dims, **options), order="C")

    @mx.custom_function
    def turned(x: mx.array) -> mx.array:
        return layers.turn(Workspace(), np.asarray(x), turns, 1.0)

    @turned.vjp
    def _(x: mx.array, cotangent: mx.array, _: mx.array) -> mx.array:
        return layers.turn(Workspace(), np.asarray(cotangent), turns, -1.0)

    return turned(x)  # type: ignore[return-value]
