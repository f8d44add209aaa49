"""What the Metal back end has for each format."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from effort.backends import Multiplier, Product
from effort.backends.metal import fp16, planes, q8, rotated
from effort.backends.metal.stages import Weights
from effort.backends.metal.stock import StockMultiplier
from effort.formats import FP16, Q8, ByFormat, Fitted, Matrix, Planes
from effort.io.arrays import Tensors


class MetalKernels(NamedTuple):
    # Weights, format and pipeline to launches: the tensors' bits, and `peaks` for the finite check.
    graph: Callable[[Weights, Any, str], dict[str, mx.array]]
    # The tensors that the host works out from those bits.
    on_host: Callable[[Tensors, Any], Tensors]
    # Compares a sample of a matrix's tensors with the reference's.
    spot_check: Callable[[np.ndarray, Any, Tensors, np.random.Generator], None]


class MetalProduct(NamedTuple):
    # Makes the experts of a projection resident, for products of about so many threadgroups.
    place: Callable[[Sequence[Matrix], int], Product]
    # A product that stays on the GPU if ours fails there.
    stand_in: Multiplier | None = None


KERNELS = ByFormat(
    "the Metal back end",
    {
        FP16: MetalKernels(fp16.graph, fp16.on_host, fp16.spot_check),
        Q8: MetalKernels(q8.graph, q8.on_host, q8.spot_check),
        Planes: MetalKernels(planes.graph, planes.on_host, planes.spot_check),
    },
)
PRODUCTS = ByFormat(
    "the Metal back end",
    {
        FP16: MetalProduct(fp16.place),
        Q8: MetalProduct(q8.place),
        Planes: MetalProduct(rotated.place, StockMultiplier()),
        Fitted: MetalProduct(rotated.place, StockMultiplier()),
    },
)
