"""The interfaces that every back end implements, and the choice of one."""

from __future__ import annotations

import functools
import platform
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Protocol

from effort.errors import EffortError

if TYPE_CHECKING:
    import mlx.core as mx
    import numpy as np

    from effort.formats import Format, Matrix
    from effort.io.arrays import Allocate, Tensors

BACKENDS = ("auto", "metal", "cpu", "reference")
PIPELINES = ("fused", "staged")

Warn = Callable[[str], None]


class Encoder(Protocol):
    """Weights in, bucket tensors out. Every encoder gives the same bytes.

    Weights are C-contiguous fp16, fp32 or bf16 (see `io.arrays.is_bf16`); one that is not finite
    as fp16 raises `NonFiniteError`. A result may be placed in memory from `allocate`, which lets
    the caller reuse buffers. It never shares memory with the weights.
    """

    @property
    def name(self) -> str: ...

    def encode(self, weights: np.ndarray, fmt: Format, allocate: Allocate = ...) -> Tensors:
        """The tensors of `fmt.specs`, in that order, for an `[out, in]` matrix."""

    def to_half(self, weights: np.ndarray, allocate: Allocate = ...) -> np.ndarray:
        """A dense tensor of any shape, rounded to fp16."""


class Matmul(Protocol):
    """The matmul with one projection's packed matrices, one for each expert."""

    def __call__(
        self, x: mx.array, experts: mx.array | None, effort: float
    ) -> tuple[mx.array, mx.array]:
        """For fp32 `x[T, in]` and uint32 `experts[T]`: fp32 `y[T, out]` and the rows read, `[T]`.

        Without `experts`, every vector goes to the first matrix.
        """


class Matmuls(Protocol):
    """Matmuls that take the same input, as q, k and v do: each one's result, in order."""

    def __call__(
        self, x: mx.array, experts: mx.array | None, effort: float
    ) -> list[tuple[mx.array, mx.array]]: ...


def one_by_one(products: Sequence[Matmul]) -> Matmuls:
    return lambda x, experts, effort: [product(x, experts, effort) for product in products]


class Multiplier(Protocol):
    """Packs matrices for matmuls. Results agree between multipliers within a tolerance."""

    @property
    def name(self) -> str: ...

    def place(self, matrices: Sequence[Matrix]) -> Matmul:
        """Pack matrices of one shape and format."""

    def together(self, products: Sequence[Matmul]) -> Matmuls:
        """Share what work can be shared. Some of the matmuls may not be this multiplier's."""


def _wants_metal(backend: str) -> bool:
    if backend not in BACKENDS:
        raise EffortError(f"the back end is one of {', '.join(BACKENDS)}, not {backend!r}")
    apple_silicon = sys.platform == "darwin" and platform.machine() == "arm64"
    return backend == "metal" or (backend == "auto" and apple_silicon)


def _cpu_encoder() -> Encoder:
    from effort.backends.cpu.encoder import CpuEncoder

    return CpuEncoder()


def _cpu_multiplier(threads: int | None) -> Multiplier:
    from effort.backends.cpu.multiplier import CpuMultiplier

    return CpuMultiplier(threads)


def choose_encoder(backend: str, pipeline: str, warn: Warn) -> Encoder:
    """A back end's encoder. Metal's is self-tested, and under `auto` falls back to the CPU."""
    if pipeline not in PIPELINES:
        raise EffortError(f"the pipeline is one of {', '.join(PIPELINES)}, not {pipeline!r}")
    if _wants_metal(backend):
        from effort.backends.metal.guard import guarded_encoder

        return guarded_encoder(pipeline, _cpu_encoder if backend == "auto" else None, warn)
    if backend == "reference":
        from effort.backends.plain import ReferenceEncoder

        return ReferenceEncoder()
    return _cpu_encoder()


def choose_multiplier(
    backend: str, warn: Warn, threads: int | None = None, formats: Iterable[Format] = ()
) -> Multiplier:
    """As `choose_encoder`, to run a model. `formats` are tested now, and others when placed."""
    on_cpu = functools.partial(_cpu_multiplier, threads)
    if _wants_metal(backend):
        from effort.backends.metal.guard import guarded_multiplier

        return guarded_multiplier(on_cpu if backend == "auto" else None, warn, formats)
    if backend == "reference":
        from effort.backends.plain import ReferenceMultiplier

        return ReferenceMultiplier()
    return on_cpu()
