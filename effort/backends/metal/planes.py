"""Planes on Metal: two launches to encode, and three for the products that share an input."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from effort import reference
from effort.backends.metal import products
from effort.backends.metal.compare import expect_same, spread
from effort.backends.metal.kernel import LANES, SIMDS, THREADS, ceil_div, launch
from effort.backends.metal.products import Result
from effort.backends.metal.shared import Form, Shared
from effort.backends.metal.stages import Weights
from effort.formats import Matrix, Planes, planes
from effort.io.arrays import Tensors

BUCKET = Planes.size
BUCKET_BYTES = BUCKET // 4  # of one row
BITS_OF_ONE = int(np.float32(1).view(np.uint32))
CHECKED_BUCKETS = 3
LEAST_TURNS = 16  # columns per SIMD group, or adding up the parts would cost as much as they do


@cache
def _reciprocals() -> mx.array:
    return mx.array(planes.RECIPROCALS)


def find_gains(weights: Weights) -> list[mx.array]:
    """The gains and the peaks."""
    outputs = weights.shape[0]
    results = [((outputs,), mx.uint8), ((outputs,), mx.uint32)]
    groups = (ceil_div(outputs, SIMDS),)
    return launch("findGains", [weights.words], results, groups, **weights.sizes)


def encode_planes(weights: Weights, gains: mx.array, ranks: int) -> list[mx.array]:
    """The planes, as words, and the scales."""
    outputs, inputs = weights.shape
    n = ceil_div(outputs, BUCKET)
    return launch(
        "encodePlanes",
        [weights.words, gains, _reciprocals()],
        [((ranks * inputs, n * BUCKET_BYTES // 4), mx.uint32), ((inputs, n), mx.uint8)],
        (ceil_div(inputs, LANES), ceil_div(n, SIMDS)),
        ranks=ranks,
        **weights.sizes,
    )


def graph(weights: Weights, fmt: Planes, pipeline: str) -> dict[str, mx.array]:
    """Both pipelines are the same here: there is no sort to take apart."""
    gains, peaks = find_gains(weights)
    rows, scales = encode_planes(weights, gains, fmt.ranks)
    return {"planes": rows, "scales": scales, "gains": gains, "peaks": peaks}


def on_host(bits: Tensors, fmt: Planes) -> Tensors:
    return {"norms": planes.norms_of(bits["scales"])}


def spot_check(
    weights: np.ndarray, fmt: Planes, tensors: Tensors, rng: np.random.Generator
) -> None:
    """A gain comes from a whole output, so the sample is a few buckets of every column."""
    for bucket in spread(rng, ceil_div(len(weights), BUCKET), CHECKED_BUCKETS):
        expected = reference.encode(weights[bucket * BUCKET :][:BUCKET], fmt)
        for part, items in (("gains", BUCKET), ("scales", 1), ("planes", BUCKET_BYTES)):
            actual = tensors[part][..., bucket * items : (bucket + 1) * items]
            expect_same({part: actual}, {part: expected[part]})


class PlanesProduct(NamedTuple):
    """The experts of one projection, stacked as the kernels read them."""

    planes: mx.array  # uint64 [E, ranks, in, 2 * n]
    scales: mx.array  # uint8 [E, in, n]
    norms: mx.array  # float32 [E, in]
    factors: mx.array  # float32 [E, 64 * n]: all that is left to do after the Hadamard sums
    outputs: int
    groups: int = products.GROUPS

    @property
    def form(self) -> Form:
        return Form(SharedPlanes, Planes.all_ranks, *self.planes.shape[:3])

    def __call__(self, x: mx.array, experts: mx.array | None, effort: float) -> Result:
        return SharedPlanes([self])(x, experts, effort)[0]

    def decode(self, rows: mx.array, first: int, width: int) -> mx.array:
        expert_count, ranks, inputs, _ = rows.shape
        return launch(
            "decodePlanes",
            [rows.view(mx.uint8), self.scales],
            [((expert_count, inputs, width), mx.float32)],
            (ceil_div(inputs * width // 4, THREADS), expert_count),
            inputs=inputs, ranks=ranks, n=self.scales.shape[2], first=first, width=width,
        )[0]  # fmt: skip

    def every_row(self, x: mx.array, experts: mx.array | None) -> mx.array:
        width = self.factors.shape[1]

        def piece(x: mx.array, experts: mx.array | None) -> list[mx.array]:
            rotated = products.through_matmul(self.decode, self.planes, width, x, experts)
            routes = mx.zeros(len(x), mx.uint32) if experts is None else experts
            return [SharedPlanes([self]).turn_back(rotated[:, None], routes)]

        return products.in_pieces(piece, x, experts, max(products.MAX_RESULTS // width, 1))[0]


def place(matrices: Sequence[Matrix], groups: int) -> PlanesProduct:
    first = matrices[0]
    inputs, n = first.tensors["scales"].shape

    def stack(part: str, dtype: mx.Dtype, *shape: int) -> mx.array:
        return products.stack([matrix.tensors[part] for matrix in matrices], dtype, shape)

    gains = np.stack([matrix.tensors["gains"] for matrix in matrices])
    factors = planes.OUTPUT_FACTORS[np.pad(gains, ((0, 0), (0, n * BUCKET - first.outputs)))]
    return PlanesProduct(
        stack("planes", mx.uint64, first.ranks, inputs, n * BUCKET_BYTES // 8),
        stack("scales", mx.uint8, inputs, n),
        stack("norms", mx.float32, inputs),
        mx.array(factors * np.tile(planes.SIGNS, n) / np.float32(BUCKET**0.5)),
        first.outputs,
        groups,
    )


class SharedPlanes(Shared[PlanesProduct]):
    def __init__(self, members: Sequence[PlanesProduct]) -> None:
        super().__init__(members)
        self.width = sum(each.factors.shape[1] for each in members)  # with whole buckets
        self._sizes = self.numbered("outputs") | {"expert_count": self.form.expert_count}

    def launches(self, x: mx.array, experts: mx.array, wanted: int) -> Sequence[mx.array]:
        listed, ends, rows_read = self.choose_columns(x, experts, wanted)
        return self.turn_back(self.planes_mul(experts, listed, ends), experts), rows_read

    def choose_columns(self, x: mx.array, experts: mx.array, wanted: int) -> list[mx.array]:
        lists = (len(x), len(self.members))
        return launch(
            "chooseColumns",
            [x, experts, *self.three("norms")],
            [
                ((*lists, self.form.inputs), mx.uint64),
                ((*lists, Planes.all_ranks), mx.uint32),
                ((len(self.members) * len(x),), mx.int32),
            ],
            lists,
            inputs=self.form.inputs, ranks=self.form.ranks, members=len(self.members),
            vectors=len(x), wanted=wanted, **self._sizes,
        )  # fmt: skip

    def planes_mul(self, experts: mx.array, listed: mx.array, ends: mx.array) -> mx.array:
        vectors = len(listed)
        parts = ceil_div(self.members[0].groups, vectors * self.tiles)
        parts = min(parts, ceil_div(self.form.inputs, LEAST_TURNS * SIMDS))
        return launch(
            "planesMul",
            [experts, listed, ends, *self.three("planes", "scales")],
            [((vectors, parts, self.width), mx.float32)],
            (vectors, self.tiles, parts),
            inputs=self.form.inputs, ranks=self.form.ranks, members=len(self.members),
            parts=parts, one=BITS_OF_ONE, **self._sizes,
        )[0]  # fmt: skip

    def turn_back(self, rotated: mx.array, experts: mx.array) -> mx.array:
        vectors, parts, _ = rotated.shape
        return launch(
            "turnBack",
            [rotated, experts, *self.three("factors")],
            [((vectors, sum(self.outputs)), mx.float32)],
            (self.width // BUCKET, vectors),
            LANES,
            parts=parts,
            **self._sizes,
        )[0]
