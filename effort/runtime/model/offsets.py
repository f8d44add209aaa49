"""Keeping a head's offset columns, which `families.offsets` explains, out of its buckets' error."""

import dataclasses
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from effort.families import offsets
from effort.io.arrays import to_float32
from effort.runtime.model.layers import Projection


def with_exact_columns(head: Projection, embeddings: np.ndarray, least_peak: float) -> Projection:
    """A tied head takes them from the embeddings, which are in memory anyway."""
    step = -(-len(embeddings) // offsets.SAMPLED_TOKENS)
    columns = offsets.columns_of(to_float32(embeddings[::step].copy()), least_peak)
    others = mx.array([i not in columns for i in range(embeddings.shape[1])])
    return _adding(head, columns, to_float32(embeddings[:, columns].T.copy()), others)


def with_means(head: Projection, means: Sequence[tuple[int, float]]) -> Projection:
    """An untied head is stored without these columns' means."""
    return _adding(head, [c for c, _ in means], np.array([[m] for _, m in means], np.float32), 1)


def _adding(
    head: Projection, columns: list[int], weights: np.ndarray, mask: mx.array | int
) -> Projection:
    """`head(x * mask) + x[:, columns] @ weights`."""
    if not columns:
        return head
    chosen, dense = mx.array(columns), mx.array(weights)

    def matmul(x: mx.array, experts: mx.array | None, effort: float) -> tuple[mx.array, mx.array]:
        y, rows_read = head.product(x * mask, experts, effort)
        return y + x[:, chosen] @ dense, rows_read

    cost = head.cost._replace(
        fixed_bytes=head.cost.fixed_bytes + dense.nbytes,
        resident_bytes=head.cost.resident_bytes + dense.nbytes,
    )
    return dataclasses.replace(head, product=matmul, cost=cost)
