"""All the layers of a decoder as one program for the CPU's threads.

A token of a small model is a few milliseconds of reading memory. Going back to Python or to MLX
between its hundreds of matmuls would take longer than that. Only a matmul whose format has no
phases does.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from effort.backends.cpu.flow import Rows
from effort.backends.cpu.layers import attention, experts, functions, rows
from effort.backends.cpu.matmul import DECODE_TOKENS, Assignment, Operands, PhasedMatrices, results
from effort.backends.cpu.multiplier import CpuMatmul
from effort.backends.cpu.native import Launch
from effort.backends.cpu.pool import Phase, Program
from effort.backends.cpu.workspace import Workspace
from effort.runtime.cpu.parts import Linear, Positions
from effort.runtime.decoder import Attention, Decoder, FeedForward, Mixture, Norm
from effort.runtime.model.layers import Projection
from effort.runtime.model.meter import Cost

_NO_WINDOW = 1 << 40


def _phased(linear: Linear) -> PhasedMatrices | None:
    product = linear.weights.product if isinstance(linear.weights, Projection) else None
    packed = product.packed if isinstance(product, CpuMatmul) else None
    return packed if isinstance(packed, PhasedMatrices) else None


class _Vectors(NamedTuple):
    """The vectors of a matmul: one for each token, or for each of a token's experts."""

    assignment: Assignment
    per_token: int = 1


class ProgramPass:
    """The program for so many tokens at one effort. Fill its arrays, `run` it, and read `normed`.

    In a decode step each token is a run of its own, so they can come from any sequences.
    """

    def __init__(
        self, decoder: Decoder, kinds: list[Positions], work: Workspace, tokens: int, effort: float
    ) -> None:
        self._decoder, self._kinds, self._work, self._tokens = decoder, kinds, work, tokens
        self.decoding, self.effort = tokens <= DECODE_TOKENS, np.array([effort])
        self.hidden = self._rows("hidden", decoder.width)
        self.normed = self._rows("normed", decoder.width)
        self.cos_sin = [np.empty((tokens, 2, each.shape.size), np.float32) for each in kinds]
        self.scales = [np.empty(tokens, np.float32) for _ in kinds]
        self.runs = np.empty((len(decoder.attentions), tokens if self.decoding else 1, 3), np.int64)
        self.rows_read: dict[tuple[Cost, int], list[np.ndarray]] = {}  # by vectors per token too
        self._each_token = _Vectors(Assignment.to_first_expert(tokens))
        self._phases, self._steps = list[Phase](), list[Callable[[], None]]()

        runs, x = iter(self.runs), self.hidden
        for branch in decoder.branches:
            if not branch.parallel:
                x = self._norm(branch.before, self.hidden, self.normed)
            if isinstance(branch.body, Attention):
                change = self._attend(branch.body, x, next(runs))
            elif isinstance(branch.body, Mixture):
                change = self._mix(branch.body, x)
            else:
                change = self._feed_forward(branch.body, x, self._each_token)
            both = Rows.of(self.hidden), Rows.of(self._norm(branch.after, change, change))
            self._then(rows.add(*both, decoder.width, decoder.residual_scale))
            if not self.decoding:  # back to Python, where Ctrl-C can stop it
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
            program = Program(self._phases, self.decoding)
            self._steps.append(functools.partial(self._work.start, program))
        self._phases = []

    def _norm(self, norm: Norm | None, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        if norm is None:
            return x
        centred = norm.biases is not None
        how = rows.Norm(norm.size, norm.weights, norm.biases if centred else norm.weights, norm.eps)
        self._then(rows.norm(Rows.of(x), Rows.of(y), len(norm.weights), how, centred=centred))
        return y

    def _matmuls(
        self, name: str, linears: Sequence[Linear], x: np.ndarray, vectors: _Vectors
    ) -> list[np.ndarray]:
        """Matmuls of one input go side by side, so that they share each wait."""
        each, ys = [], []
        for lane, linear in enumerate(linears):
            packed = _phased(linear)
            width = packed.padded_outputs if packed else linear.outputs
            y = self._rows(f"{name} {lane}", width, vectors.per_token)[:, : linear.outputs]
            given = Operands(x, y, self.effort, np.zeros(len(y), np.uint32), *vectors, lane)
            each.append(self._matmul(linear, given) + self._additions(linear, given))
            ys.append(y)
        for together in itertools.zip_longest(*each, fillvalue=()):
            self._phases.append(list(itertools.chain(*together)))
        return ys

    def _matmul(self, linear: Linear, given: Operands) -> list[Phase]:
        if isinstance(linear.weights, np.ndarray):
            return [_dense(linear.weights, given, adds=False)]
        kind = linear.weights.cost, given.per_token
        self.rows_read.setdefault(kind, []).append(given.rows_read)
        if packed := _phased(linear):
            return packed.phases(given, packed.reads_all(float(self.effort[0])))
        self._end_program()
        self._steps.append(functools.partial(_in_python, linear.weights, given))
        return []

    def _additions(self, linear: Linear, given: Operands) -> list[Phase]:
        phases: list[Phase] = []
        if linear.bias is not None:
            job = rows.add_bias(given.batch(), linear.bias, linear.bias.shape[1])
            phases.append([(job, given.vectors)])
        if linear.adapter:
            down, up = linear.adapter
            narrow = self._rows(f"adapter {given.lane}", down.shape[2], given.per_token)
            phases.append(_dense(down, given._replace(y=narrow), adds=False))
            phases.append(_dense(up, given._replace(x=narrow), adds=True))
        return phases

    def _attend(self, layer: Attention, x: np.ndarray, runs: np.ndarray) -> np.ndarray:
        kind = self._kinds.index(Positions.of(layer))
        parts = self._matmuls("qkv", layer.inputs, x, self._each_token)
        edges = np.cumsum([layer.heads, layer.kv_heads]) * layer.size
        qkv = parts if len(parts) > 1 else np.split(parts[0], edges, axis=1)
        for norm, values in zip(layer.norms, qkv, strict=False):
            self._norm(norm, values, values)
        (q, k, v), shape = map(Rows.of, qkv), self._kinds[kind].shape
        where = attention.Runs(runs, self._tokens // len(runs), layer.kv_heads, self.cos_sin[kind])
        self._then(attention.update_cache(k, v, where, shape=shape), len(runs))
        sinks = np.full(layer.heads, functions.LOWEST, "f4") if layer.sinks is None else layer.sinks
        how = attention.Softmax(self.scales[kind], layer.window or _NO_WINDOW, layer.cap, sinks)
        mixed = self._rows("mixed", layer.output.inputs)
        job = attention.attend(q, Rows.of(mixed), where, layer.heads, how, shape=shape)
        self._then(job, len(runs) * layer.heads)
        return self._matmuls("change", [layer.output], mixed, self._each_token)[0]

    def _feed_forward(self, layer: FeedForward, x: np.ndarray, vectors: _Vectors) -> np.ndarray:
        parts, width = self._matmuls("neurons", layer.inputs, x, vectors), layer.output.inputs
        gates, ups = parts[0][:, :width], Rows.of(parts[-1][:, -width:])
        job = rows.activate(Rows.of(gates), ups, width, kind=layer.activation, gated=layer.gated)
        self._then(job, len(gates) * -(-width // rows.ACTIVATION_RUN))
        return self._matmuls("change", [layer.output], gates, vectors)[0]

    def _mix(self, layer: Mixture, x: np.ndarray) -> np.ndarray:
        count, top_k, width = layer.router.outputs, layer.top_k, self._decoder.width
        shares, mixed = np.zeros(self._tokens * top_k, np.float32), self._rows("mixture", width)
        chosen = Assignment.to_first_expert(len(shares))
        (logits,) = self._matmuls("router", [layer.router], x, self._each_token)
        rule = count, top_k, int(layer.softmax_of_all)
        self._then(experts.choose(Rows.of(logits), *rule, chosen.experts, shares))
        self._then(experts.sort(chosen, len(shares), count, np.zeros(count, np.int32)), 1)
        each = self._feed_forward(layer.experts, x, _Vectors(chosen, top_k))
        self._then(experts.mix(Rows.of(each), Rows.of(mixed), width, shares, top_k))
        if layer.shared:
            shared = self._feed_forward(layer.shared[0], x, self._each_token)
            (gate,) = self._matmuls("router", layer.shared[1:], x, self._each_token)
            self._then(experts.add_shared(Rows.of(mixed), Rows.of(shared), width, Rows.of(gate)))
        return mixed


def _dense(matrices: np.ndarray, given: Operands, adds: bool) -> Phase:
    return [(rows.dense(given.batch(), matrices, *matrices.shape[1:], adds=adds), given.vectors)]


def _in_python(projection: Projection, given: Operands) -> None:
    x, effort = given.x.repeat(given.sharing, axis=0), float(given.effort[0])
    if len(projection.shape) == 2:
        given.y[:], given.rows_read[:] = projection.product(mx.array(x), None, effort)
        return
    # A decode step gives a token at a time, since a matmul rounds otherwise for many vectors.
    step = given.per_token if given.decoding else len(x)
    chosen = given.assignment.experts.astype(np.uint32)
    for some in (slice(start, start + step) for start in range(0, len(x), step)):
        y, rows_read = projection.product(mx.array(x[some]), mx.array(chosen[some]), effort)
        given.y[some], given.rows_read[some] = y, rows_read
