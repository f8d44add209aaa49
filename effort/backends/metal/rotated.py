"""The product of Planes and Fitted: two launches for all the matrices that share an input.

`planesMul` sums the rotated rows, and `turnBack` turns the sums back. Between them they can also do
the norm before a product, and the bias, SwiGLU and residual after it. A prompt's sums come from
MLX's `quantized_matmul` instead, which reaches the GPU's matrix units.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from effort.backends.metal import products, resident
from effort.backends.metal.kernel import LANES, SIMDS, THREADS, Launch, ceil_div, prepare
from effort.backends.metal.products import TILE, Result
from effort.backends.metal.resident import BUCKET, ResidentWords
from effort.backends.metal.shared import MAX_MEMBERS, Form, checked
from effort.formats import Matrix, Planes

BITS_OF_ONE = int(np.float32(1).view(np.uint32))
LEAST_TURNS = 16  # columns per SIMD group, or adding up the parts would cost as much as they do
# How many vectors a threadgroup can take, and the outputs of its tile then. A lane keeps 64 sums.
TILES = {1: TILE, 4: TILE // 2, 8: TILE // 4}

# By a count of operations, widening a matrix for MLX pays above about so many vectors.
BATCH_VECTORS = 32
BATCH_VECTORS_PER_EXPERT = 8  # these go one by one, so it pays sooner
WIDENED_BYTES = 32 << 20  # of weights at a time
WIDENED_STEP = 64  # inputs: MLX's kernels are at their plainest on whole tiles
PLANS = 16  # kept for each group of matrices


class Fusion(NamedTuple):
    """What the launches do besides the products."""

    norm: mx.array | None = None  # the fp32 weights of an RMS norm of the input
    epsilon: float = 0.0
    bias: mx.array | None = None  # fp32, the members' side by side
    gated: bool = False  # the result is silu(first) * second
    dtype: mx.Dtype = mx.float32


class RotatedProduct:
    """One projection. `groups` is how many threadgroups its launches aim for."""

    def __init__(self, matrices: ResidentWords, groups: int = products.GROUPS) -> None:
        self.resident, self.groups, self.outputs = matrices, groups, matrices.outputs
        ranks = Planes.all_ranks  # members may differ in the ranks that they have loaded
        self.form = Form(SharedRotated, ranks, len(matrices.blocks), ranks, matrices.inputs)

    @cached_property
    def _alone(self) -> SharedRotated:
        return SharedRotated([self])

    def __call__(self, x: mx.array, experts: mx.array | None, effort: float) -> Result:
        return self._alone(x, experts, effort)[0]


def place(matrices: Sequence[Matrix], groups: int) -> RotatedProduct:
    return RotatedProduct(resident.load(matrices), groups)


# A product, with all that is the same for each token worked out: from x, the experts and the
# residual to the result and the rows read.
Plan = Callable[[mx.array, mx.array | None, mx.array | None], list[mx.array]]


class SharedRotated:
    """One to three projections of one input."""

    def __init__(self, members: Sequence[RotatedProduct], fusion: Fusion | None = None) -> None:
        self.members = [each.resident for each in members]
        self.groups, self.fusion = members[0].groups, fusion or Fusion()
        self.inputs, self.expert_count = members[0].form.inputs, members[0].form.expert_count
        self.outputs = [each.outputs for each in members]
        self.buckets = sum(ceil_div(outputs, BUCKET) for outputs in self.outputs)
        # A kernel always takes three members. The first stands in for any that is missing.
        self.data = [each.data for each in (self.members + self.members[:1] * 2)[:MAX_MEMBERS]]
        self._sizes: dict[str, Any] = {"expert_count": self.expert_count}
        for at, outputs in enumerate([*self.outputs, 0, 0][:MAX_MEMBERS]):
            self._sizes[f"outputs{at}"] = outputs
        self._most = products.vectors_per_launch(BUCKET * self.buckets, self.inputs)
        self._unread = products.zeros(np.float32)
        self._gains = self._unread if self.fusion.norm is None else self.fusion.norm
        self._bias = self._unread if self.fusion.bias is None else self.fusion.bias
        self._plans: dict[tuple[int, int, float, bool, bool, bool], Plan] = {}

    def __call__(self, x: mx.array, experts: mx.array | None, effort: float) -> list[Result]:
        x, experts = checked(x, experts, self.inputs)
        if not len(x):
            return [(mx.zeros((0, n)), mx.zeros((0,), mx.int32)) for n in self.outputs]
        y, rows_read = self.run(x, experts, effort)
        if len(self.members) == 1:
            return [(y, rows_read)]
        edges = list(itertools.accumulate(self.outputs[:-1]))
        counts = mx.split(rows_read, len(self.members))
        return list(zip(mx.split(y, edges, axis=1), counts, strict=True))

    def run(
        self,
        x: mx.array,
        experts: mx.array | None,
        effort: float,
        residual: mx.array | None = None,
        steady: bool = False,
    ) -> Sequence[mx.array]:
        """The members' results side by side, `[T, out]`, and the rows read, `[members * T]`.

        Nothing is checked. `x` holds fp32 or fp16 vectors, in any shape. With uint32 `experts`,
        `[T]`, each of those goes to the same number of experts. A few vectors each get the very
        bits that they would alone, and with `steady` so do any number.
        """
        given = x.size // self.inputs
        vectors = given if experts is None else experts.size
        routed, added = experts is not None, residual is not None
        few = steady or vectors <= self._batch_vectors(routed)
        most = self._most
        if not few and vectors > most and self.reads_all(effort):
            most = max(products.MAX_RESULTS // (BUCKET * self.buckets), most)
        if vectors > most:
            return self._in_pieces(x, experts, effort, residual, few, most)

        key = vectors, vectors // given, effort, routed, added, few
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._make_plan(*key)
        return plan(x, experts, residual)

    def _batch_vectors(self, routed: bool) -> int:
        return max(BATCH_VECTORS, BATCH_VECTORS_PER_EXPERT * self.expert_count * routed)

    def _in_pieces(
        self,
        x: mx.array,
        experts: mx.array | None,
        effort: float,
        residual: mx.array | None,
        steady: bool,
        most: int,
    ) -> list[mx.array]:
        x = self._one_for_each(x, experts)
        results, counts = [], []
        for cut in (slice(at, at + most) for at in range(0, len(x), most)):
            its_experts, its_residual = (a if a is None else a[cut] for a in (experts, residual))
            y, rows_read = self.run(x[cut], its_experts, effort, its_residual, steady)
            results.append(y)
            counts.append(rows_read.reshape(len(self.members), -1))
        return [mx.concatenate(results), mx.concatenate(counts, axis=1).flatten()]

    def _one_for_each(self, x: mx.array, experts: mx.array | None) -> mx.array:
        x = x.reshape(-1, self.inputs)
        return x if experts is None else mx.repeat(x, experts.size // len(x), axis=0)

    def tables(self, effort: float) -> np.ndarray:
        return np.stack([each.tables(effort) for each in self.members])

    def reads_all(self, effort: float) -> bool:
        return not self.tables(effort)[..., resident.WANTED].any()

    def _make_plan(
        self, vectors: int, fan: int, effort: float, routed: bool, added: bool, few: bool
    ) -> Plan:
        tables, choosing = mx.array(self.tables(effort)), not self.reads_all(effort)
        if not few and not choosing:
            return partial(self._launches, tables, None, self.turn_back(vectors, 1, added))
        # Each threadgroup finds the cutoff again, and a token has several experts to fill the GPU.
        groups = ceil_div(self.groups, 2 if choosing or routed else 1)
        parts = ceil_div(groups, self._tiles(TILE) * (1 if few else vectors))
        parts = min(parts, ceil_div(self.inputs, LEAST_TURNS * SIMDS))
        fitting = min((size for size in TILES if size >= vectors), default=max(TILES))
        multiply = self.planes_mul(vectors, parts, 1 if choosing or routed else fitting, fan)
        plan = partial(self._launches, tables, multiply, self.turn_back(vectors, parts, added))
        # MLX writes a kernel's whole source anew for each launch, unless it replays a graph.
        return mx.compile(plan) if few else plan

    def _launches(
        self,
        tables: mx.array,
        multiply: Launch | None,
        turn_back: Launch,
        x: mx.array,
        experts: mx.array | None,
        residual: mx.array | None,
    ) -> list[mx.array]:
        """Without `multiply`, the sums are left to MLX."""
        if (routes := experts) is None:
            vectors = x.size // self.inputs
            many = vectors > products.MAX_VECTORS
            routes = mx.zeros(vectors, mx.uint32) if many else products.zeros()
        if multiply:
            sums, rows_read = multiply([x, self._gains, routes, tables, *self.data])
        else:
            sums, rows_read = self._through_mlx(x, experts, tables)
        extra = [self._bias, self._unread if residual is None else residual]
        return [turn_back([sums, routes, tables, *self.data, *extra])[0], rows_read]

    def _tiles(self, tile: int) -> int:
        return sum(ceil_div(outputs, tile) for outputs in self.outputs)

    def planes_mul(self, vectors: int, parts: int, together: int, fan: int = 1) -> Launch:
        return prepare(
            "planesMul",
            [
                ((vectors, parts, self.buckets * BUCKET), mx.float32),
                ((len(self.members) * vectors,), mx.int32),
            ],
            (ceil_div(vectors, together), self._tiles(TILES[together]), parts),
            template=[("VECTORS", together)],
            inputs=self.inputs, vectors=vectors, parts=parts, fan=fan, one=BITS_OF_ONE,
            normed=self.fusion.norm is not None,
            epsilon=int(np.float32(self.fusion.epsilon).view(np.uint32)), **self._sizes,
        )  # fmt: skip

    def turn_back(self, vectors: int, parts: int, added: bool = False) -> Launch:
        fusion, share = self.fusion, 2 if self.fusion.gated else 1
        return prepare(
            "turnBack",
            [((vectors, sum(self.outputs) // share), fusion.dtype)],
            (self.buckets // share, vectors),
            LANES,
            template=[("Result", fusion.dtype)],
            parts=parts, biased=fusion.bias is not None, gated=fusion.gated, added=added,
            **self._sizes,
        )  # fmt: skip

    @property
    def _height(self) -> int:
        return ceil_div(self.inputs, WIDENED_STEP) * WIDENED_STEP

    def widen(self, tables: mx.array, expert_count: int, first: int, count: int) -> list[mx.array]:
        """Some buckets of the first experts, as MLX's 8-bit codes, scales and biases."""
        rows = (expert_count, self._height)
        return prepare(
            "widenPlanes",
            [((*rows, count * BUCKET // 4), mx.uint32), *[((*rows, count), mx.float32)] * 2],
            (ceil_div(self._height * count * resident.ROW_WORDS, THREADS), expert_count),
            inputs=self.inputs, height=self._height, first=first, count=count, **self._sizes,
        )([tables, *self.data])  # fmt: skip

    def _through_mlx(
        self, x: mx.array, experts: mx.array | None, tables: mx.array
    ) -> tuple[mx.array, mx.array]:
        x = x.reshape(-1, self.inputs).astype(mx.float32)
        if self.fusion.norm is not None:
            x = mx.fast.rms_norm(x, self.fusion.norm, self.fusion.epsilon)
        if self._height > self.inputs:
            x = mx.pad(x, [(0, 0), (0, self._height - self.inputs)])
        loaded = tables[..., resident.LOADED] // tables[..., resident.ROW_BITS]
        if experts is None:
            expert_count, rows_read = 1, mx.repeat(loaded[:, 0], len(x))
        else:
            # gather_qmm is a true matmul only on vectors that are sorted by expert.
            expert_count, experts = self.expert_count, mx.minimum(experts, self.expert_count - 1)
            order, rows_read = mx.argsort(experts), loaded[:, experts].flatten()
            x, experts = x[order // (experts.size // len(x)), None], experts[order]

        most = max(WIDENED_BYTES // (expert_count * self._height * BUCKET), 1)
        count = ceil_div(self.buckets, ceil_div(self.buckets, most))
        as_widened: dict[str, Any] = {"transpose": False, "group_size": BUCKET, "bits": 8}
        pieces = [x]
        for first in range(0, self.buckets, count):
            # Left free, MLX could widen every piece before it multiplies by the first.
            (due,) = mx.depends([tables], [pieces[-1]])
            wide = self.widen(due, expert_count, first, min(count, self.buckets - first))
            codes, steps, biases = wide if experts is not None else (a.squeeze(0) for a in wide)
            if experts is None:
                pieces.append(mx.quantized_matmul(x, codes, steps, biases, **as_widened))
            else:
                routing: dict[str, Any] = {"rhs_indices": experts, "sorted_indices": True}
                pieces.append(mx.gather_qmm(x, codes, steps, biases, **routing, **as_widened))
        sums = mx.concatenate(pieces[1:], axis=-1)
        return sums if experts is None else sums[mx.argsort(order)], rows_read.astype(mx.int32)
