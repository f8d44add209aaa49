"""What the Metal back end has for each format."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from effort.backends import Matmul, Multiplier
from effort.backends.metal import fp16, ordered, planes, q8, rotated
from effort.backends.metal.stages import Weights
from effort.backends.metal.stock import StockMultiplier
from effort.formats import FP16, Q8, ByFormat, Matrix, Ordered, Planes, Rotated
from effort.io.arrays import Tensors


class MetalKernels(NamedTuple):
    # Weights, format and pipeline to launches: the tensors' bits, and `peaks` for the finite check.
    graph: Callable[[Weights, Any, str], dict[str, mx.array]]
    # Compares a sample of a matrix's tensors with the reference's.
    spot_check: Callable[[np.ndarray, Any, Tensors, np.random.Generator], None]
    # The tensors that the host works out from those bits.
    on_host: Callable[[Tensors, Any], Tensors] = lambda bits, fmt: {}


class MetalMatmul(NamedTuple):
    # Packs a projection's experts, for launches of about so many threadgroups.
    place: Callable[[Sequence[Matrix], int], Matmul]
    # A matmul that stays on the GPU if ours fails there.
    stand_in: Multiplier | None = None


KERNELS = ByFormat(
    "the Metal back end",
    {
        FP16: MetalKernels(fp16.graph, fp16.spot_check),
        Q8: MetalKernels(q8.graph, q8.spot_check, q8.on_host),
        Planes: MetalKernels(planes.graph, planes.spot_check, planes.on_host),
    },
)
MATMULS = ByFormat(
    "the Metal back end",
    {Ordered: MetalMatmul(ordered.place), Rotated: MetalMatmul(rotated.place, StockMultiplier())},
)
