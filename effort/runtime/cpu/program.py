"""All the layers of a decoder as one program for the CPU's threads.

A token of a small model is a few milliseconds of reading memory. Going back to Python or to MLX
between its hundreds of products would take longer than that. Only a product whose format has no
phases does.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from effort.backends.cpu.layers import attention, experts, rows
from effort.backends.cpu.multiplier import CpuProduct
from effort.backends.cpu.native import Launch
from effort.backends.cpu.pool import Phase, Program
from effort.backends.cpu.product import (
    BRIEF_TOKENS,
    Assignment,
    Operands,
    PhasedResident,
    results,
    strided,
)
from effort.backends.cpu.workspace import Workspace
from effort.runtime.cpu.decoder import Attention, Decoder, FeedForward, Linear, Mixture, Norm
from effort.runtime.model.layers import Projection
from effort.runtime.model.meter import Cost

_NO_WINDOW = 1 << 40


def phased(linear: Linear) -> PhasedResident | None:
    product = linear.weights.product if isinstance(linear.weights, Projection) else None
    resident = product.resident if isinstance(product, CpuProduct) else None
    return resident if isinstance(resident, PhasedResident) else None


class _Vectors(NamedTuple):
    """Those of a product: one for each token, or for each of a token's experts."""

    assignment: np.ndarray
    per_token: int = 1


class ProgramPass:
    """The program for so many tokens at one effort. Fill its arrays, `run` it, and read `normed`.

    In a brief pass each token is a run of its own, so they can come from any sequences.
    """

    def __init__(self, decoder: Decoder, work: Workspace, tokens: int, effort: float) -> None:
        self._decoder, self._work, self._tokens = decoder, work, tokens
        self.brief, self.effort = tokens <= BRIEF_TOKENS, np.array([effort])
        self.hidden, self.normed = (
            self._rows(name, decoder.width) for name in ("hidden", "normed")
        )
        self.turns = [np.empty((tokens, 2, p.shape.size), np.float32) for p in decoder.positions]
        self.scales = [np.empty(tokens, np.float32) for _ in decoder.positions]
        self.runs = np.empty((len(decoder.attentions), tokens if self.brief else 1, 3), np.int64)
        self.rows_read: dict[tuple[Cost, int], list[np.ndarray]] = {}  # by vectors per token too
        self._each_token = _Vectors(Assignment.array(tokens))
        self._phases, self._steps = list[Phase](), list[Callable[[], None]]()

        runs, x = iter(self.runs), self.hidden
        for branch in decoder.branches:
            if not branch.beside:
                x = (
                    self._norm(branch.before, self.hidden, self.normed)
                    if branch.before
                    else self.hidden
                )
            if isinstance(branch.body, Attention):
                change = self._attend(branch.body, x, next(runs))
            elif isinstance(branch.body, Mixture):
                change = self._mix(branch.body, x)
            else:
                change = self._feed_forward(branch.body, x, self._each_token)
            if branch.after:
                self._norm(branch.after, change, change)
            scale = decoder.residual_scale
            self._then(rows.add(*strided(self.hidden), *strided(change), decoder.width, scale))
            if not self.brief:  # back to Python, where Ctrl-C can stop it
                self._end_program()
        self._norm(decoder.norm, self.hidden, self.normed)
        self._end_program()

    def run(self) -> None:
        for step in self._steps:
            step()

    def _rows(self, name: str, width: int, per_token: int = 1) -> np.ndarray:
        return results(self._work, ("pass", name), self._tokens * per_token, width)[:, :width]

    def _then(self, job: Launch, tasks: int | None = None) -> None:
        self._phases.append([(job, tasks or self._tokens)])

    def _end_program(self) -> None:
        if self._phases:
            self._steps.append(
                functools.partial(self._work.start, Program(self._phases, self.brief))
            )
        self._phases = []

    def _norm(self, norm: Norm, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        centred = norm.biases is not None
        values = norm.weights, norm.weights if norm.biases is None else norm.biases, norm.eps
        sizes = len(norm.weights), norm.size
        self._then(rows.norm(*strided(x), *sizes, *values, *strided(y), centred=centred))
        return y

    def _products(
        self, name: str, linears: Sequence[Linear], x: np.ndarray, vectors: _Vectors
    ) -> list[np.ndarray]:
        """Products of one input go side by side, so that they share each wait."""
        each, ys = [], []
        for lane, linear in enumerate(linears):
            resident = phased(linear)
            width = resident.padded_outputs if resident else linear.outputs
            y = self._rows(f"{name} {lane}", width, vectors.per_token)[:, : linear.outputs]
            given = Operands(x, y, self.effort, np.zeros(len(y), np.uint32), *vectors, lane)
            each.append(self._product(linear, given) + self._additions(linear, given))
            ys.append(y)
        for together in itertools.zip_longest(*each, fillvalue=()):
            self._phases.append(list(itertools.chain(*together)))
        return ys

    def _product(self, linear: Linear, given: Operands) -> list[Phase]:
        if isinstance(linear.weights, np.ndarray):
            return [_dense(linear.weights, given, adds=False)]
        self.rows_read.setdefault((linear.weights.cost, given.per_token), []).append(
            given.rows_read
        )
        if resident := phased(linear):
            return resident.phases(given, resident.reads_all(float(self.effort[0])))
        self._end_program()
        self._steps.append(functools.partial(_in_python, linear.weights, given))
        return []

    def _additions(self, linear: Linear, given: Operands) -> list[Phase]:
        phases: list[Phase] = []
        if linear.bias is not None:
            biases = linear.bias, linear.bias.shape[1], given.assignment
            phases.append([(rows.add_bias(*strided(given.y), *biases), given.vectors)])
        if linear.adapter:
            down, up = linear.adapter
            narrow = self._rows(f"adapter {given.lane}", down.shape[2], given.per_token)
            phases.append(_dense(down, given._replace(y=narrow), adds=False))
            phases.append(_dense(up, given._replace(x=narrow), adds=True))
        return phases

    def _attend(self, layer: Attention, x: np.ndarray, runs: np.ndarray) -> np.ndarray:
        shape = self._decoder.positions[layer.positions].shape
        parts = self._products("qkv", layer.inputs, x, self._each_token)
        edges = np.cumsum([layer.heads, layer.kv_heads]) * shape.size
        q, k, v = parts if len(parts) > 1 else np.split(parts[0], edges, axis=1)
        for norm, values in zip(layer.norms, (q, k), strict=False):
            self._norm(norm, values, values)
        where = runs, self._tokens // len(runs), layer.kv_heads, self.turns[layer.positions]
        self._then(attention.remember(*strided(k), *strided(v), *where, shape=shape), len(runs))
        how = self.scales[layer.positions], layer.window or _NO_WINDOW, layer.cap, layer.sinks
        mixed = self._rows("mixed", layer.output.inputs)
        job = attention.attend(*strided(q), *where, layer.heads, *how, *strided(mixed), shape=shape)
        self._then(job, len(runs) * layer.heads)
        return self._products("change", [layer.output], mixed, self._each_token)[0]

    def _feed_forward(self, layer: FeedForward, x: np.ndarray, vectors: _Vectors) -> np.ndarray:
        parts, width = self._products("neurons", layer.inputs, x, vectors), layer.output.inputs
        gates, ups = parts[0][:, :width], parts[-1][:, -width:]
        gated = len(parts) > 1 or layer.inputs[0].outputs > width
        job = rows.activate(
            *strided(gates), *strided(ups), width, kind=layer.activation, gated=gated
        )
        self._then(job, len(gates) * -(-width // rows.ACTIVATION_RUN))
        return self._products("change", [layer.output], gates, vectors)[0]

    def _mix(self, layer: Mixture, x: np.ndarray) -> np.ndarray:
        count, per_token, width = layer.router.outputs, layer.per_token, self._decoder.width
        chosen = _Vectors(Assignment.array(self._tokens * per_token), per_token)
        shares = np.zeros(self._tokens * per_token, np.float32)
        (logits,) = self._products("router", [layer.router], x, self._each_token)
        rule = count, per_token, int(layer.softmax_of_all)
        self._then(experts.choose(*strided(logits), *rule, chosen.assignment, shares))
        self._then(
            experts.sort(chosen.assignment, len(shares), count, np.zeros(count, np.int32)), 1
        )
        each, mixed = self._feed_forward(layer.experts, x, chosen), self._rows("mixture", width)
        self._then(experts.mix(*strided(each), shares, per_token, width, *strided(mixed)))
        if layer.shared:
            shared = self._feed_forward(layer.shared[0], x, self._each_token)
            (gate,) = self._products("router", layer.shared[1:], x, self._each_token)
            self._then(experts.add_shared(*strided(mixed), *strided(shared), width, *strided(gate)))
        return mixed


def _dense(matrices: np.ndarray, given: Operands, adds: bool) -> Phase:
    x, y = (*strided(given.x), given.sharing), strided(given.y)
    job = rows.dense(matrices, *matrices.shape[1:], given.assignment, *x, *y, adds=adds)
    return [(job, given.vectors)]


def _in_python(projection: Projection, given: Operands) -> None:
    x, effort = given.x.repeat(given.sharing, axis=0), float(given.effort[0])
    if len(projection.shape) == 2:
        given.y[:], given.rows_read[:] = projection.product(mx.array(x), None, effort)
        return
    # A brief pass gives a token at a time, since a product rounds otherwise for many vectors.
    step, chosen = given.per_token if given.brief else len(x), given.assignment[0].astype(np.uint32)
    for some in (slice(start, start + step) for start in range(0, len(x), step)):
        y, rows_read = projection.product(mx.array(x[some]), mx.array(chosen[some]), effort)
        given.y[some], given.rows_read[some] = y, rows_read
