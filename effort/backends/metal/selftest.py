"""Compares the kernels with the reference on this machine's GPU. A difference is a BackendError."""

from __future__ import annotations

import copy
import itertools
import mmap
from collections.abc import Sequence
from functools import cache
from typing import cast

import mlx.core as mx
import numpy as np

from effort import reference
from effort.backends import Encoder, Multiplier
from effort.backends.metal.compare import (
    MATMUL_TOLERANCE,
    TOLERANCE,
    expect,
    expect_close,
    expect_same,
)
from effort.backends.metal.multiplier import MetalMultiplier
from effort.backends.metal.rotated import BATCH_VECTORS, Fusion, RotatedMatmul, SharedRotated
from effort.formats import Fitted, Format, Matrix
from effort.io.arrays import BF16, cut_to_bf16
from effort.reference.fitted import at_depths

TALL = (1072, 67)  # two tiles of outputs, the second partial
WIDE = (16, 2100)  # several shares and parts, and more inputs than a threadgroup loads at once
SMALL = (144, 21)
PROMPT = BATCH_VECTORS + 1  # vectors: enough for every format to turn to MLX's matmuls
FEW_GROUPS = 4  # so that at a small size every loop of a kernel still takes several turns


def sample(shape: tuple[int, int] = (592, 37), dtype: type = np.float32) -> np.ndarray:
    """Weights of every exponent, with ties, both zeros and subnormals, in partial tiles."""
    rng = np.random.default_rng(0)
    weights = rng.normal(0, 0.02, shape)
    weights[:, 1::4] *= 2.0 ** rng.integers(-22, 19, weights[:, 1::4].shape)
    weights[:, 2::4] = weights[:, 2::4].round(2)
    weights[:, 3::4] *= 2.0**-14
    return weights.astype(np.float32).astype(dtype)


def check_encoder(encoder: Encoder, fmt: Format) -> None:
    """Whole conversions from each source type, the last read in place from whole pages."""
    pages = np.frombuffer(mmap.mmap(-1, 512 * 32 * 2), BF16).reshape(512, 32)
    pages[:] = cut_to_bf16(sample(pages.shape))
    for weights in (sample(), sample((80, 300), np.float16), pages):
        expect_same(encoder.encode(weights, fmt), reference.encode(weights, fmt))
        expect_same({"dense": encoder.to_half(weights)}, {"dense": reference.to_half(weights)})


@cache
def _experts(fmt: Format, shape: tuple[int, int]) -> list[Matrix]:
    rng = np.random.default_rng(1)
    weights = rng.standard_t(3, (2, *shape)).astype(np.float32) / 50
    if isinstance(fmt, Fitted):
        # The second expert has no column of eight bits, so the two differ in size.
        depths = [(rng.permutation(shape[1]) + 3) % count for count in (9, 8)]
        return list(map(at_depths, weights, depths))
    return [Matrix(fmt, *shape, reference.encode(each, fmt)) for each in weights]


class Case:
    """Two experts in one format, and vectors for them."""

    def __init__(self, fmt: Format, shape: tuple[int, int] = TALL, vectors: int = 3) -> None:
        self.matrices = copy.deepcopy(_experts(fmt, shape))
        self.x = np.random.default_rng(2).standard_t(3, (vectors, shape[1])).astype(np.float32)
        self.experts = np.arange(1, vectors + 1, dtype=np.uint32) % 2

    def check(
        self, result: Sequence[mx.array], effort: float, routed: bool, tolerance: float = TOLERANCE
    ) -> None:
        y, rows_read = result
        pairs = zip(self.experts * routed, self.x, strict=True)
        cases = [(self.matrices[expert], x, effort) for expert, x in pairs]
        counts = [reference.rows_read(*case) for case in cases]
        expect([rows_read], rows_read=np.array(counts, np.int32))
        expect_close(y, np.stack([reference.bucket_mul(*case) for case in cases]), tolerance)

    def run(
        self, multiplier: Multiplier, effort: float, routed: bool, tolerance: float = TOLERANCE
    ) -> None:
        product = multiplier.place(self.matrices)
        result = product(mx.array(self.x), mx.array(self.experts) if routed else None, effort)
        self.check(result, effort, routed, tolerance)


def check_kernels(fmt: Format) -> None:
    """Every route that a product can take."""
    metal = MetalMultiplier()
    far_apart = Case(fmt, TALL, 3)
    far_apart.x *= np.exp2([[0], [-30], [30]], dtype=np.float32)
    far_apart.run(metal, 0.55, routed=True)
    Case(fmt, TALL, 1).run(metal, 1.0, routed=False)
    for multiplier in (metal, MetalMultiplier(FEW_GROUPS)):
        Case(fmt, WIDE, 1).run(multiplier, 0.55, routed=False)

    siblings = [Case(fmt, (outputs, TALL[1]), 2) for outputs in (TALL[0], 80, 16)]
    together = metal.together([metal.place(case.matrices) for case in siblings])
    results = together(mx.array(siblings[0].x), mx.array(siblings[0].experts), 0.4)
    for case, result in zip(siblings, results, strict=True):
        case.check(result, 0.4, routed=True)

    prompt = Case(fmt, SMALL, PROMPT)
    prompt.run(metal, 0.6, routed=False)
    for routed in (False, True):
        prompt.run(metal, 1.0, routed, MATMUL_TOLERANCE)

    if isinstance(together, SharedRotated):
        check_fusions(fmt)


def check_fusions(fmt: Format) -> None:
    """A decoder's steps around the products, for each size of batch that has its own kernel."""
    FusedCase(fmt, 1, WIDE).run(0.55, dtype=mx.float16)
    FusedCase(fmt, 2).run(0.55, gated=True, fan=2)
    FusedCase(fmt, PROMPT).run(1.0, gated=True)
    for vectors, halves in itertools.product((1, 3, 9), (False, True)):
        FusedCase(fmt, vectors).run(1.0, gated=not halves, halves=halves)


class FusedCase:
    """Two matrices between a norm and a bias, with a residual."""

    EPSILON = 0.25

    def __init__(self, fmt: Format, vectors: int, shape: tuple[int, int] = SMALL) -> None:
        matrices, rng = _experts(fmt, shape), np.random.default_rng(3)
        self.members = [matrices, matrices[::-1]]
        self.x, self.gains, self.bias = (
            rng.standard_normal(size, np.float32)
            for size in ((vectors, shape[1]), shape[1], 2 * shape[0])
        )

    def run(
        self,
        effort: float,
        gated: bool = False,
        dtype: mx.Dtype = mx.float32,
        halves: bool = False,
        fan: int = 0,
    ) -> None:
        """`halves` is for the input. With `fan`, each vector goes to so many experts."""
        given = self.x.astype(np.float16) if halves else self.x
        x = given.astype(np.float32).repeat(max(fan, 1), axis=0)
        experts = np.arange(len(x), dtype=np.uint32) % max(fan, 1)
        x = x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + self.EPSILON) * self.gains
        expected = self.bias + np.array([
            np.hstack([reference.bucket_mul(each[expert], vector, effort) for each in self.members])
            for expert, vector in zip(experts, x, strict=True)
        ])  # fmt: skip
        if gated:
            gate, up = np.split(expected.astype(np.float64), 2, axis=1)
            expected = gate / (1 + np.exp(-gate)) * up
        residual = np.random.default_rng(4).standard_normal(expected.shape, np.float32)

        placed = [MetalMultiplier().place(each) for each in self.members]
        fusion = Fusion(mx.array(self.gains), self.EPSILON, mx.array(self.bias), gated, dtype)
        shared = SharedRotated(cast(list[RotatedMatmul], placed), fusion)
        routes = mx.array(experts) if fan else None
        y, _ = shared.run(mx.array(given), routes, effort, mx.array(residual))
        exact = dtype == mx.float32 and len(x) < PROMPT
        expect_close(y, expected + residual, TOLERANCE if exact else MATMUL_TOLERANCE)


def check_stand_in(multiplier: Multiplier, fmt: Format) -> None:
    """MLX has kernels for a few vectors, for a few long ones, and for a prompt."""
    sizes = ((SMALL, 1), (WIDE, 2), (SMALL, PROMPT))
    for (shape, vectors), routed in itertools.product(sizes, (False, True)):
        Case(fmt, shape, vectors).run(multiplier, 0.55, routed, MATMUL_TOLERANCE)
