"""The speed of encoding and of a matvec on one matrix, for `effort doctor`, checked first."""

import copy
import timeit
from collections.abc import Callable, Sequence
from functools import partial

import mlx.core as mx
import numpy as np

from effort.backends import Matmul, choose_encoder, choose_multiplier
from effort.backends.metal.table import KERNELS
from effort.errors import BackendError
from effort.formats import FP16, Q8, Format, Matrix, Planes
from effort.io.arrays import cut_to_bf16, to_float32
from effort.io.terminal import warn
from effort.runtime.model.dense import GROUP_SIZE

RUNS = 3
REFERENCE_COLUMNS = 128  # the reference is too slow for a whole matrix
MOST_ERROR = 0.15  # of a matvec that reads every row: 4-bit quantization itself costs about 0.09

Step = Callable[[mx.array], mx.array]


def _seconds(job: Callable[[], object]) -> float:
    """The best of a few runs."""
    return min(timeit.repeat(job, number=1, repeat=RUNS))


def _step(matvec: Matmul, effort: float) -> Step:
    return lambda x: matvec(x, None, effort)[0]


class Bench:
    """A square matrix that keeps a vector's length, so that one matvec can feed the next."""

    def __init__(self, side: int, copies: int) -> None:
        rng = np.random.default_rng(0)
        self.weights = cut_to_bf16(rng.standard_normal((side, side), np.float32) / side**0.5)
        self.x = rng.standard_normal((1, side), np.float32)
        self.copies = copies
        self._placed: dict[tuple[str, Format], list[Matmul]] = {}

    def converting(self, backend: str, pipeline: str = "fused") -> str:
        encoder = choose_encoder(backend, pipeline, warn)
        weights = self.weights
        if backend == "reference":
            weights = weights[:, :REFERENCE_COLUMNS].copy()
        rates = []
        for fmt in (FP16(), Q8(), Planes()):
            job = partial(encoder.encode, weights, fmt)
            KERNELS[fmt].spot_check(weights, fmt, job(), np.random.default_rng(0))
            rates.append(f"{fmt.name} {weights.nbytes / _seconds(job) / 1e9:.3g} GB/s")
        return ", ".join(rates)

    def reading_q8(self, backend: str) -> str:
        return f"{self.weights.size / self._ours(backend, Q8(), 1.0) / 1e9:.3g} GB/s"

    def planes(self, backend: str, effort: float) -> str:
        return f"{self._ours(backend, Planes(), effort) * 1e6:.0f} us"

    def quantized(self, bits: int) -> str:
        """As mlx-lm runs a quantized model: with fp16 activations."""
        halves = mx.array(to_float32(self.weights).astype(np.float16))

        def step(parts: Sequence[mx.array], x: mx.array) -> mx.array:
            packed, scales, biases = parts
            return mx.quantized_matmul(x, packed, scales, biases, True, GROUP_SIZE, bits)

        steps = [partial(step, mx.quantize(halves, GROUP_SIZE, bits)) for _ in range(self.copies)]
        x = mx.array(self.x, mx.float16)
        self._check(steps[0](x))
        return f"{self._chained(steps, x) * 1e6:.0f} us"

    def _ours(self, backend: str, fmt: Format, effort: float) -> float:
        if (backend, fmt) not in self._placed:
            matrix = Matrix.whole(choose_encoder("cpu", "fused", warn).encode(self.weights, fmt))
            multiplier = choose_multiplier(backend, warn)
            placed = [multiplier.place([copy.deepcopy(matrix)]) for _ in range(self.copies)]
            self._placed = {(backend, fmt): placed}
        matvecs, x = self._placed[backend, fmt], mx.array(self.x)
        self._check(matvecs[0](x, None, 1.0)[0])
        return self._chained([_step(matvec, effort) for matvec in matvecs], x)

    def _check(self, y: mx.array) -> None:
        expected = self.x @ to_float32(self.weights).T
        mx.eval(y)
        error = np.linalg.norm(np.asarray(y) - expected) / np.linalg.norm(expected)
        if not error < MOST_ERROR:
            raise BackendError(f"a matvec is off by {error:.0%}")

    @staticmethod
    def _chained(steps: Sequence[Step], x: mx.array) -> float:
        """Seconds per matvec. Each waits for the one before, as a model's layers do."""

        def job() -> None:
            y = x
            for step in steps:
                y = step(y)
            mx.eval(y)

        job()
        return _seconds(job) / len(steps)
