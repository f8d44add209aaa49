"""The matmul of the rotated formats: two launches for all the matrices that share an input.

`planesMul` sums the rotated rows, and `inverseRotation` applies the inverse rotation. The two can
also do the norm before, and the bias, SwiGLU and residual after. In prefill the sums come from
MLX's `quantized_matmul` instead, which reaches the GPU's matrix units.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from effort.backends.metal import packed, products
from effort.backends.metal.kernel import LANES, SIMDS, THREADS, Launch, ceil_div, prepare
from effort.backends.metal.packed import BUCKET, PackedWords
from effort.backends.metal.products import TILE, Result
from effort.backends.metal.shared import Form, Shared, numbered, of_three
from effort.formats import Matrix

BITS_OF_ONE = int(np.float32(1).view(np.uint32))
LEAST_TURNS = 16  # columns per SIMD group, or adding up the parts would cost as much as they do
# How many vectors a threadgroup can take, and the outputs of its tile then. A lane keeps 64 sums.
TILES = {1: TILE, 4: TILE // 2, 8: TILE // 4}

# By a count of operations, widening a matrix for MLX pays above about so many vectors.
BATCH_VECTORS = 32
BATCH_VECTORS_PER_EXPERT = 8  # these go one by one, so it pays sooner
WIDENED_BYTES = 32 << 20  # of weights at a time
WIDENED_STEP = 64  # inputs: MLX's kernels are at their plainest on whole tiles
_AS_WIDENED = {"transpose": False, "group_size": BUCKET, "bits": 8}
PLANS = 16  # cached for each group of matrices


class Fusion(NamedTuple):
    """What the launches do besides the matmuls."""

    norm: mx.array | None = None  # the fp32 weights of an RMS norm of the input
    epsilon: float = 0.0
    bias: mx.array | None = None  # fp32, the members' side by side
    gated: bool = False  # the result is silu(first) * second
    dtype: mx.Dtype = mx.float32


class RotatedMatmul:
    """One packed projection. `groups` is how many threadgroups its launches aim for."""

    def __init__(self, matrices: PackedWords, groups: int = products.GROUPS) -> None:
        self.packed, self.groups, self.outputs = matrices, groups, matrices.outputs
        self.form = Form(SharedRotated, BUCKET, len(matrices.layouts), matrices.inputs)

    @cached_property
    def _alone(self) -> SharedRotated:
        return SharedRotated([self])

    def __call__(self, x: mx.array, experts: mx.array | None, effort: float) -> Result:
        return self._alone(x, experts, effort)[0]


def place(matrices: Sequence[Matrix], groups: int) -> RotatedMatmul:
    return RotatedMatmul(packed.load(matrices), groups)


# A matmul with its launches prepared: from x, the experts and the residual to the result and the
# rows read.
Plan = Callable[[mx.array, mx.array | None, mx.array | None], list[mx.array]]


class SharedRotated(Shared):
    """The launches of one to three rotated projections, with the steps that `fusion` names."""

    def __init__(self, members: Sequence[RotatedMatmul], fusion: Fusion | None = None) -> None:
        super().__init__(members)
        self.members, self.fusion = [each.packed for each in members], fusion or Fusion()
        self.buckets, self.data = self.tiles(BUCKET), of_three([m.data for m in self.members])
        self._sizes = {"expert_count": self.expert_count, **numbered("outputs", self.outputs)}
        self._most = products.vectors_per_launch(BUCKET * self.buckets, self.inputs)
        self._unread = products.zeros(np.float32)
        self._gains = self._unread if self.fusion.norm is None else self.fusion.norm
        self._bias = self._unread if self.fusion.bias is None else self.fusion.bias
        self._plan = lru_cache(PLANS)(self._make_plan)

    def run(
        self,
        x: mx.array,
        experts: mx.array | None,
        effort: float,
        residual: mx.array | None = None,
        batch_invariant: bool = False,
    ) -> Sequence[mx.array]:
        """The members' results side by side, `[T, out]`, and the rows read, `[members * T]`.

        Nothing is checked. `x` holds fp32 or fp16 vectors, in any shape. With uint32 `experts`,
        `[T]`, each of those goes to the same number of experts. In a small batch, or with
        `batch_invariant`, each vector's result is the same as it would be alone.
        """
        given = x.size // self.inputs
        vectors = given if experts is None else experts.size
        routed, added = experts is not None, residual is not None
        batch = max(BATCH_VECTORS, BATCH_VECTORS_PER_EXPERT * self.expert_count * routed)
        few, most = batch_invariant or vectors <= batch, self._most
        if not few and vectors > most and self.reads_all(effort):
            most = max(products.MAX_RESULTS // (BUCKET * self.buckets), most)
        if vectors > most:
            x = x.reshape(-1, self.inputs)
            x = mx.repeat(x, vectors // given, axis=0) if routed else x
            return products.in_chunks(
                lambda x, e, r: self.run(x, e, effort, r, few), most, x, experts, residual
            )

        plan = self._plan(vectors, vectors // given, effort, routed, added, few)
        return plan(x, experts, residual)

    def tables(self, effort: float) -> np.ndarray:
        return np.stack([each.tables(effort) for each in self.members])

    def reads_all(self, effort: float) -> bool:
        return not self.tables(effort)[..., packed.WANTED].any()

    def _make_plan(
        self, vectors: int, fan: int, effort: float, routed: bool, added: bool, few: bool
    ) -> Plan:
        tables, choosing = mx.array(self.tables(effort)), not self.reads_all(effort)
        if not few and not choosing:
            return partial(self._launches, tables, None, self.inverse_rotation(vectors, 1, added))
        # Each threadgroup finds the cutoff again, and a token has several experts to fill the GPU.
        groups = ceil_div(self.groups, 2 if choosing or routed else 1)
        parts = ceil_div(groups, self.tiles(TILE) * (1 if few else vectors))
        parts = min(parts, ceil_div(self.inputs, LEAST_TURNS * SIMDS))
        together = min((size for size in TILES if size >= vectors), default=max(TILES))
        multiply = self.planes_mul(vectors, parts, 1 if choosing or routed else together, fan)
        plan = partial(
            self._launches, tables, multiply, self.inverse_rotation(vectors, parts, added)
        )
        # MLX writes a kernel's whole source anew for each launch, unless it replays a graph.
        return mx.compile(plan) if few else plan

    def _launches(
        self,
        tables: mx.array,
        multiply: Launch | None,
        inverse_rotation: Launch,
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
        return [inverse_rotation([sums, routes, tables, *self.data, *extra])[0], rows_read]

    def planes_mul(self, vectors: int, parts: int, together: int, fan: int = 1) -> Launch:
        return prepare(
            "planesMul",
            [
                ((vectors, parts, self.buckets * BUCKET), mx.float32),
                ((len(self.members) * vectors,), mx.int32),
            ],
            (ceil_div(vectors, together), self.tiles(TILES[together]), parts),
            template=[("VECTORS", together)],
            inputs=self.inputs, vectors=vectors, parts=parts, fan=fan, one=BITS_OF_ONE,
            normed=self.fusion.norm is not None,
            epsilon=int(np.float32(self.fusion.epsilon).view(np.uint32)), **self._sizes,
        )  # fmt: skip

    def inverse_rotation(self, vectors: int, parts: int, added: bool = False) -> Launch:
        fusion, share = self.fusion, 2 if self.fusion.gated else 1
        return prepare(
            "inverseRotation",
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
            (ceil_div(self._height * count * packed.ROW_WORDS, THREADS), expert_count),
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
        loaded = tables[..., packed.LOADED] // tables[..., packed.ROW_BITS]
        if experts is None:
            expert_count, rows_read = 1, mx.repeat(loaded[:, 0], len(x))
        else:
            expert_count, experts = self.expert_count, mx.minimum(experts, self.expert_count - 1)
            rows_read = loaded[:, experts].flatten()
        most = max(WIDENED_BYTES // (expert_count * self._height * BUCKET), 1)
        count = ceil_div(self.buckets, ceil_div(self.buckets, most))

        def band(x: mx.array, tables: mx.array, first: int, routing: Any) -> mx.array:
            wide = self.widen(tables, expert_count, first, min(count, self.buckets - first))
            codes, steps, biases = wide if routing else (each.squeeze(0) for each in wide)
            matmul: Any = mx.gather_qmm if routing else mx.quantized_matmul
            return matmul(x, codes, steps, biases, **routing, **_AS_WIDENED)

        sums = products.through_mlx(band, range(0, self.buckets, count), tables, x, experts)
        return sums, rows_read.astype(mx.int32)
