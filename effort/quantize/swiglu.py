"""SwiGLU in a kernel, with its gradient. On a CPU, MLX takes an exponential one at a time."""

from __future__ import annotations

import mlx.core as mx
import numpy as np

from effort.backends.cpu.fitting import layers
from effort.backends.cpu.workspace import Workspace


@mx.custom_function
def _gated(gate: mx.array, x: mx.array) -> mx.array:
    return layers.swiglu(Workspace(), np.asarray(gate), np.asarray(x))


@_gated.vjp
def _(arrays: tuple[mx.array, ...], cotangent: mx.array, _: mx.array) -> tuple[mx.array, ...]:
    both = layers.swiglu_gradients(Workspace(), *map(np.asarray, (*arrays, cotangent)))
    return both[0], both[1]


def swiglu(gate: mx.array, x: mx.array) -> mx.array:
    return _gated(*mx.broadcast_arrays(gate.astype(mx.float32), x.astype(mx.float32)))  # type: ignore[return-value]
