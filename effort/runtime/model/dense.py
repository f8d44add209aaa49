"""A source checkpoint as a model, unchanged or quantized by MLX: what buckets are judged by.

Matmuls run in NumPy's fp32, one matrix at a time. That is exact, takes little memory, and avoids
MLX's matmuls, which are very slow on Linux.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from effort import reference
from effort.backends.cpu.workspace import Workspace
from effort.checkpoint import Checkpoint
from effort.checkpoint.weights import Weight
from effort.errors import NonFiniteError
from effort.families.layout import Slot
from effort.io.arrays import F16, to_float32
from effort.runtime.cpu.route import ProgramRoute
from effort.runtime.model import graphs
from effort.runtime.model.base import Model
from effort.runtime.model.embeddings import as_mlx
from effort.runtime.model.layers import Projection, on_gpu
from effort.runtime.model.meter import Cost

GROUP_SIZE = 64

# How to get a matrix in fp32, and the bytes that a runtime would hold for it.
Held = tuple[Callable[[], mx.array | np.ndarray], int]


def unchanged(checkpoint: Checkpoint) -> Model:
    return with_matrices(checkpoint, on_disk)


def on_disk(weight: Weight) -> Held:
    return lambda: to_float32(weight.read()), weight.tensor.spec.nbytes


def through_mlx(weight: Weight, bits: int) -> Held:
    """The matrix as `mlx_lm convert -q` would quantize it."""
    if weight.tensor.spec.shape[1] % GROUP_SIZE:
        return on_disk(weight)
    packed, scales, biases = parts = mx.quantize(as_mlx(weight.read()), GROUP_SIZE, bits)
    mx.eval(parts)
    return (
        lambda: mx.dequantize(
            packed, scales.astype(mx.float32), biases.astype(mx.float32), GROUP_SIZE, bits
        ),
        sum(part.nbytes for part in parts),
    )


def with_matrices(checkpoint: Checkpoint, hold: Callable[[Weight], Held]) -> Model:
    def dense(slot: Slot) -> np.ndarray:
        weight = checkpoint.weights[slot.name]
        if slot.dtype != F16:
            return weight.read()
        try:
            return reference.to_half(weight.read())
        except NonFiniteError:
            raise NonFiniteError(weight.source_name) from None

    def project(slots: Sequence[Slot]) -> Projection:
        held = [hold(checkpoint.weights[slot.name]) for slot in slots]
        outputs, inputs = slots[0].shape

        def matmul(
            x: mx.array, experts: mx.array | None, effort: float
        ) -> tuple[mx.array, mx.array]:
            chosen = np.zeros(len(x), int) if experts is None else np.asarray(experts)
            vectors, y = np.asarray(x), np.empty((len(x), outputs), np.float32)
            for expert in np.unique(chosen):
                y[chosen == expert] = vectors[chosen == expert] @ np.asarray(held[expert][0]()).T
            return mx.array(y), mx.array(np.ones(len(x), np.uint32))

        cost = Cost(outputs * inputs, 1, held[0][1], 0, held[0][1])
        stacked = (len(slots),) if len(slots) > 1 else ()
        return Projection(matmul, cost, shape=(*stacked, outputs, inputs))

    model = graphs.build(checkpoint.config, dense, project)
    if not on_gpu():  # where MLX's own attention runs on an unoptimised BLAS
        model.choose_route(functools.partial(ProgramRoute, work=Workspace()))
    return model
