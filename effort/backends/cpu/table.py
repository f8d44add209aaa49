"""What the CPU back end has for each format."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from effort.backends.cpu.fitted.resident import FittedResident
from effort.backends.cpu.fitted.stored import decode_fitted
from effort.backends.cpu.ordered import decode as ordered_decode
from effort.backends.cpu.ordered import encode as ordered_encode
from effort.backends.cpu.ordered.resident import OrderedResident
from effort.backends.cpu.planes.decode import decode_planes
from effort.backends.cpu.planes.encode import encode_planes
from effort.backends.cpu.planes.resident import PlanesResident
from effort.backends.cpu.workspace import Workspace
from effort.errors import EffortError
from effort.formats import FP16, Q8, ByFormat, Fitted, Matrix, Planes
from effort.io.arrays import Tensors


class Resident(Protocol):
    """A projection's matrices, one for each expert, as their kernels take them."""

    def __call__(
        self, x: np.ndarray, experts: np.ndarray | None, effort: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """For fp32 `x[T, in]`: `y[T, out]`, and the rows read for each vector."""

    def compile(self) -> None:
        """Compile what a prompt or a reply would run."""


class CpuKernels(NamedTuple):
    encode: Callable[[Workspace, np.ndarray, Any, Tensors], None]  # fills the tensors
    decode: Callable[[Matrix], np.ndarray]  # to fp32 `[in, out]`
    resident: Callable[[Workspace, Sequence[Matrix]], Resident]


def _needs_a_fit(*_: Any) -> None:
    raise EffortError("Fitted matrices come from a model's inputs: convert with --bits or --memory")


KERNELS = ByFormat(
    "the CPU back end",
    {
        FP16: CpuKernels(ordered_encode.fp16, ordered_decode.columns, OrderedResident),
        Q8: CpuKernels(ordered_encode.q8, ordered_decode.columns, OrderedResident),
        Planes: CpuKernels(encode_planes, decode_planes, PlanesResident),
        Fitted: CpuKernels(_needs_a_fit, decode_fitted, FittedResident),
    },
)
