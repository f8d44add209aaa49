"""SwiGLU in a kernel, with its gradient. On a CPU, MLX takes an exponential one at a time."""

from __future__ import annotations

import mlx.core as mx
import numpy as np

from effort.backends.cpu.fitting import layers
from effort.backends.cpu.workspace import Workspace


def _sigmoid(values: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(np.minimum(-values, 60)))  # denormal results would slow what follows


@mx.custom_function
def _gated(gate: mx.array, x: mx.array) -> mx.array:
    return layers.swiglu(Workspace(), np.asarray(gate), np.asarray(x))


@_gated.vjp
def _(arrays: tuple[mx.array, ...], cotangent: mx.array, _: mx.array) -> tuple[mx.array, ...]:
    gate, x, d_out = map(np.asarray, (*arrays, cotangent))
    passed = _sigmoid(gate)
    d_gate = d_out * x * passed * (1 + gate * (1 - passed))
    return mx.array(d_gate), mx.array(d_out * gate * passed)


def swiglu(gate: mx.array, x: mx.array) -> mx.array:
    return _gated(*mx.broadcast_arrays(gate.astype(mx.float32), x.astype(mx.float32)))  # type: ignore[return-value]
