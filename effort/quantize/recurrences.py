"""Linear attention and Mamba's selective scan in NumPy, with a gradient that needs little memory.

mlx-lm spells a recurrence out token by token, so MLX holds dozens of copies of the state for each
token: 11 GB for one layer of Qwen3.5. Here the backward pass keeps the state at every 16th token,
and computes the others again.
"""

from __future__ import annotations

import functools
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models import jamba, mamba

from effort.quantize.swiglu import swiglu

_SEGMENT = 16  # tokens between stored states


def scan(
    q: mx.array, k: mx.array, v: mx.array, steps: mx.array, rates: Any, beta: mx.array | None = None
) -> mx.array:
    """The outputs `[B, T, H, V]` of a recurrence whose state `S[H, V, K]` starts at zero.

    For each token, `S = S * exp(steps * rates) + outer(u, k)`, and the output is `S @ q`. `u` is
    `v`, or by the delta rule `beta * (v - S @ k)` with the decayed `S`. `q` and `k` are
    `[B, T, H, K]` and `beta` is `[B, T, H]`. A token's `steps`, and `rates`, broadcast to `S`.
    """
    rule = functools.partial(_Recurrence, np.asarray(rates, np.float32))

    @mx.custom_function
    def run(*arrays: mx.array) -> mx.array:
        windows = zip(*map(np.asarray, arrays), strict=True)
        return mx.array(np.stack([rule(*window).forward() for window in windows]))

    @run.vjp
    def _(arrays: tuple[mx.array, ...], cotangent: mx.array, _: mx.array) -> tuple[mx.array, ...]:
        windows = zip(*map(np.asarray, (cotangent, *arrays)), strict=True)
        found = [rule(*window).backward(d_y) for d_y, *window in windows]
        return tuple(mx.array(np.stack(each)) for each in zip(*found, strict=True))

    given = (q, k, v, steps) if beta is None else (q, k, v, steps, beta[..., None])
    return run(*(each.astype(mx.float32) for each in given))  # type: ignore[return-value]


class _Recurrence:
    """`scan` for one window. Vectors are held as columns, `[T, H, size, 1]`."""

    def __init__(self, rates: np.ndarray, *arrays: np.ndarray) -> None:
        q, k, v, self.steps, *beta = arrays
        self.q, self.k, self.v, self.rates = q[..., None], k[..., None], v[..., None], rates
        self.beta = beta[0][..., None] if beta else None
        self.start = np.zeros((*v.shape[1:], k.shape[2]), np.float32)

    def _decay(self, t: int) -> np.ndarray:
        return np.exp(np.maximum(self.steps[t] * self.rates, -40))  # denormals would be slow

    def _step(self, state: np.ndarray, t: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The decayed state, `u`, and the new state."""
        decayed = state * self._decay(t)
        u = self.v[t] if self.beta is None else self.beta[t] * (self.v[t] - decayed @ self.k[t])
        state = u * self.k[t].mT
        state += decayed
        return decayed, u, state

    def forward(self) -> np.ndarray:
        y, state = np.empty_like(self.v), self.start
        for t in range(len(y)):
            state = self._step(state, t)[2]
            y[t] = state @ self.q[t]
        return y[..., 0]

    def backward(self, d_y: np.ndarray) -> list[np.ndarray]:
        """The gradient for each of the arrays given."""
        q, k, v, beta, d_y = self.q, self.k, self.v, self.beta, d_y[..., None]
        stored, state = {}, self.start
        for t in range(len(v)):
            if not t % _SEGMENT:
                stored[t] = state
            state = self._step(state, t)[2]
        d_q, d_k, d_v, d_steps = (np.empty(a.shape, np.float32) for a in (q, k, v, self.steps))
        d_beta, d_state = np.empty((*v.shape[:2], 1), np.float32), np.zeros_like(state)
        shared = tuple(axis for axis, size in enumerate(self.steps.shape[1:]) if size == 1)
        while stored:
            (first, state), segment = stored.popitem(), []
            for t in range(first, min(first + _SEGMENT, len(v))):
                decayed, u, state = self._step(state, t)
                segment.append((t, decayed, u))
            for t, decayed, u in reversed(segment):
                d_state += d_y[t] * q[t].mT
                d_q[t] = decayed.mT @ d_y[t] + k[t] * (u.mT @ d_y[t])
                d_k[t], d_v[t] = d_state.mT @ u, d_state @ k[t]
                if beta is not None:
                    d_beta[t] = (d_v[t] * (v[t] - decayed @ k[t])).sum(axis=1)
                    d_v[t] *= beta[t]
                    d_k[t] -= decayed.mT @ d_v[t]
                    d_state -= d_v[t] * k[t].mT
                d_steps[t] = (d_state * decayed * self.rates).sum(axis=shared, keepdims=True)
                d_state *= self._decay(t)
        return [d_q[..., 0], d_k[..., 0], d_v[..., 0], d_steps, *[d_beta] * (beta is not None)]


def gated_delta(
    q: mx.array, k: mx.array, v: mx.array, g: mx.array, beta: mx.array, state: Any, mask: Any
) -> tuple[mx.array, Any]:
    """As mlx-lm's `gated_delta_ops`, for whole windows: they have no earlier state or padding."""
    q, k = (mx.repeat(each, v.shape[2] // each.shape[2], axis=2) for each in (q, k))
    steps = mx.log(mx.maximum(g, 1e-17)).reshape(*g.shape[:3], 1, -1)
    return scan(q, k, v, steps, 1, beta), state


def gated_linear(
    q: mx.array, k: mx.array, v: mx.array, g: mx.array, scale: float, h: Any = None
) -> tuple[mx.array, Any]:
    """As mlx-lm's `recurrent_gla`, likewise."""
    q, k, v = (each.swapaxes(1, 2) for each in (q * scale, k, v))
    return scan(q, k, v, mx.ones((*v.shape[:3], 1, 1)), g[:, None, None]).swapaxes(1, 2), h


def replace_mixers(model: nn.Module) -> None:
    """Make the first Mamba's layers, and Jamba's, use `scan`. Their loops are in methods."""
    for module in model.modules():
        if isinstance(module, mamba.MambaBlock | jamba.JambaMambaMixer):
            vars(module)["_process_sequence"] = functools.partial(_mamba, module)


def _mamba(mixer: Any, x: mx.array, *states: Any) -> tuple[mx.array, Any]:
    x, gate = mixer.in_proj(x).split(2, axis=-1)
    x = nn.silu(mixer.conv1d(mx.pad(x, [(0, 0), (mixer.conv_kernel_size - 1, 0), (0, 0)])))
    rank, size = mixer.time_step_rank, mixer.ssm_state_size
    dt, b, c = mixer.x_proj(x).split([rank, rank + size], axis=-1)
    if "dt_layernorm" in mixer:
        dt, b, c = mixer.dt_layernorm(dt), mixer.b_layernorm(b), mixer.c_layernorm(c)
    elif mixer.use_bcdt_rms:
        dt, b, c = (mx.fast.rms_norm(each, None, mixer.args.mixer_rms_eps) for each in (dt, b, c))
    dt = nn.softplus(mixer.dt_proj(dt))
    q, k, v, steps = (each[:, :, None] for each in (c, b, dt * x, dt[..., None]))  # one head
    y = scan(q, k, v, steps, -mx.exp(mixer.A_log))[:, :, 0] + mixer.D * x
    return mixer.out_proj(swiglu(gate, y)), states
