"""Columns of a tied head that are nearly the same for every token.

A model such as GPT-2 uses them to shift all its logits at once, with inputs in the hundreds. The
shift changes no prediction, but a bucket's error is in proportion to it, and does. The embeddings
are in memory anyway, so these few columns are taken from them. A fit needs none of this: it gives
such columns more bits, and passes on their errors.
"""

import dataclasses

import mlx.core as mx
import numpy as np

from effort.io.arrays import to_float32
from effort.runtime.model.layers import Projection

MOST_COLUMNS = 16
_LEAST_MEAN = 2  # in standard deviations of the column
_SAMPLED_TOKENS = 1024


def with_exact_offsets(head: Projection, embeddings: np.ndarray) -> Projection:
    sample = to_float32(embeddings[:: -(-len(embeddings) // _SAMPLED_TOKENS)].copy())
    excess = np.abs(sample.mean(axis=0)) / np.maximum(sample.std(axis=0), 1e-30) - _LEAST_MEAN
    columns = [int(i) for i in np.argsort(-excess, kind="stable")[:MOST_COLUMNS] if excess[i] > 0]
    if not columns:
        return head
    exact = mx.array(to_float32(embeddings[:, columns].T.copy()))
    chosen, others = mx.array(columns), mx.array([i not in columns for i in range(len(excess))])

    def product(x: mx.array, experts: mx.array | None, effort: float) -> tuple[mx.array, mx.array]:
        y, rows_read = head.product(x * others, experts, effort)
        return y + x[:, chosen] @ exact, rows_read

    cost = head.cost._replace(
        fixed_bytes=head.cost.fixed_bytes + exact.nbytes,
        resident_bytes=head.cost.resident_bytes + exact.nbytes,
    )
    return dataclasses.replace(head, product=product, cost=cost)
