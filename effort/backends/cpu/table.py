"""What the CPU back end has for each format."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from effort.backends.cpu.fitted.packed import PackedFitted
from effort.backends.cpu.fitted.stored import decode_fitted
from effort.backends.cpu.ordered import decode, encode
from effort.backends.cpu.ordered.packed import PackedOrdered
from effort.backends.cpu.planes.decode import decode_planes
from effort.backends.cpu.planes.encode import encode_planes
from effort.backends.cpu.planes.packed import PackedPlanes
from effort.backends.cpu.workspace import Workspace
from effort.formats import ByFormat, Fitted, Matrix, Ordered, Planes, fitted
from effort.io.arrays import Tensors


class Packed(Protocol):
    """A projection's matrices, one for each expert, as their kernels take them."""

    def __call__(
        self, x: np.ndarray, experts: np.ndarray | None, effort: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """For fp32 `x[T, in]`: `y[T, out]`, and the rows read for each vector."""

    def compile(self) -> None:
        """Compile what prefill and decoding would run."""


class CpuKernels(NamedTuple):
    encode: Callable[[Workspace, np.ndarray, Any, Tensors], None]  # fills the tensors
    decode: Callable[[Matrix], np.ndarray]  # to fp32 `[in, out]`
    pack: Callable[[Workspace, Sequence[Matrix]], Packed]


KERNELS = ByFormat(
    "the CPU back end",
    {
        Ordered: CpuKernels(encode.encode, decode.columns, PackedOrdered),
        Planes: CpuKernels(encode_planes, decode_planes, PackedPlanes),
        Fitted: CpuKernels(fitted.refuse_encoding, decode_fitted, PackedFitted),
    },
)
