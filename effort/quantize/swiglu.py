"""SwiGLU through NumPy, with its gradient. On a CPU, MLX takes an exponential one at a time."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

import mlx.core as mx
import numpy as np
from mlx_lm.models import activations

_STRIP = 1 << 15  # values at once, which fit the cache


@contextlib.contextmanager
def in_numpy() -> Iterator[None]:
    """Each family's module has imported mlx-lm's function under its own name."""
    own = activations.swiglu
    families = [vars(m) for name, m in sys.modules.copy().items() if name.startswith("mlx_lm.")]
    families = [names for names in families if names.get("swiglu") is own]
    try:
        for names in families:
            names["swiglu"] = swiglu
        yield
    finally:
        for names in families:
            names["swiglu"] = own


def _sigmoid(values: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(np.minimum(-values, 60)))  # denormal results would slow what follows


@mx.custom_function
def _gated(gate: mx.array, x: mx.array) -> mx.array:
    gates, values = np.asarray(gate).ravel(), np.asarray(x).ravel()
    out = np.empty_like(values)
    for start in range(0, len(out), _STRIP):
        some = slice(start, start + _STRIP)
        np.multiply(gates[some] * _sigmoid(gates[some]), values[some], out=out[some])
    return mx.array(out.reshape(x.shape))


@_gated.vjp
def _(arrays: tuple[mx.array, ...], cotangent: mx.array, _: mx.array) -> tuple[mx.array, ...]:
    gate, x, d_out = map(np.asarray, (*arrays, cotangent))
    passed = _sigmoid(gate)
    d_gate = d_out * x * passed * (1 + gate * (1 - passed))
    return mx.array(d_gate), mx.array(d_out * gate * passed)


def swiglu(gate: mx.array, x: mx.array) -> mx.array:
    return _gated(*mx.broadcast_arrays(gate.astype(mx.float32), x.astype(mx.float32)))  # type: ignore[return-value]
