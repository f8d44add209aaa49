"""Compares the kernels with the reference on this machine's GPU. A difference is a BackendError."""

from __future__ import annotations

import copy
import itertools
import mmap
from collections.abc import Sequence
from functools import cache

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
from effort.backends.metal.products import MATMUL_VECTORS
from effort.formats import Format, Matrix
from effort.io.arrays import BF16, cut_to_bf16

TALL = (1072, 67)  # two tiles of outputs, the second partial
WIDE = (16, 2100)  # several shares and parts, and more inputs than a threadgroup loads at once
SMALL = (144, 21)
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
    weights = np.random.default_rng(1).standard_t(3, (2, *shape)).astype(np.float32) / 50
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
        counts = [len(reference.select_rows(*case)) for case in cases]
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
    Case(fmt, TALL, 2).run(metal, 0.55, routed=True)
    Case(fmt, TALL, 1).run(metal, 1.0, routed=False)
    for multiplier in (metal, MetalMultiplier(FEW_GROUPS)):
        Case(fmt, WIDE, 1).run(multiplier, 0.55, routed=False)

    siblings = [Case(fmt, (outputs, TALL[1]), 2) for outputs in (TALL[0], 80, 16)]
    together = metal.together([metal.place(case.matrices) for case in siblings])
    results = together(mx.array(siblings[0].x), mx.array(siblings[0].experts), 0.4)
    for case, result in zip(siblings, results, strict=True):
        case.check(result, 0.4, routed=True)

    prompt = Case(fmt, SMALL, 2 * MATMUL_VECTORS)
    prompt.run(metal, 0.6, routed=False)
    for routed in (False, True):
        prompt.run(metal, 1.0, routed, MATMUL_TOLERANCE)


def check_stand_in(multiplier: Multiplier, fmt: Format) -> None:
    """MLX has kernels for a few vectors, for a few long ones, and for a prompt."""
    sizes = ((SMALL, 1), (WIDE, 2), (SMALL, 2 * MATMUL_VECTORS))
    for (shape, vectors), routed in itertools.product(sizes, (False, True)):
        Case(fmt, shape, vectors).run(multiplier, 0.55, routed, MATMUL_TOLERANCE)
