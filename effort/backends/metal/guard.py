"""Keeps a faulty GPU, driver or kernel from writing a wrong file or giving a wrong answer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from effort import reference
from effort.backends.metal import kernel, selftest
from effort.backends.metal.checks import fitting
from effort.backends.metal.compare import expect_same, spread
from effort.backends.metal.encoder import MetalEncoder
from effort.backends.metal.multiplier import MetalMultiplier
from effort.backends.metal.table import KERNELS, MATMULS
from effort.errors import BackendError, NonFiniteError
from effort.formats import FP16, Q8, Format, Matrix
from effort.io.arrays import Tensors

if TYPE_CHECKING:
    from effort.backends import Encoder, Matmul, Matmuls, Multiplier, Warn
    from effort.io.arrays import Allocate

T = TypeVar("T")

FAILED = "the Metal back end failed"
CHECKED_DENSE = 4096
MESSAGE_LENGTH = 300  # of a warning's cause. `effort doctor` prints the whole of it
SCAN = 1 << 22  # weights that the search for a non-finite one converts at a time


def describe(error: Exception) -> str:
    """One line. A compiler's report has many, and its first error says the most."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    first_error = [line for line in lines[1:] if "error" in line][:1]
    return ": ".join(lines[:1] + first_error)[:MESSAGE_LENGTH] or type(error).__name__


def _require_device() -> None:
    if not kernel.has_device():
        raise BackendError("this machine has no Metal device")


def _carrying_on(error: Exception, instead: str) -> str:
    return f"{FAILED}: {describe(error)}; carrying on with {instead} (see `effort doctor`)"


def _give_way(error: Exception, fallback: Callable[[], T] | None, warn: Warn) -> T:
    if fallback is None:
        advice = "use --backend cpu, and see `effort doctor`"
        raise BackendError(f"{FAILED}: {describe(error)}; {advice}") from error
    warn(_carrying_on(error, "the CPU back end"))
    return fallback()


class GuardedEncoder:
    """Metal until its first failure. From then on the fallback, which redoes the failed job."""

    def __init__(self, pipeline: str, fallback: Callable[[], Encoder] | None, warn: Warn) -> None:
        self._metal = MetalEncoder(pipeline)
        self._current: Encoder = self._metal
        self._fallback = fallback
        self._warn = warn
        self._tested: set[Format] = set()
        self._rng = np.random.default_rng(0)

    @property
    def name(self) -> str:
        return self._current.name

    def self_test(self, fmt: Format) -> None:
        if fmt not in self._tested:
            self.passes(lambda: selftest.check_encoder(self._metal, fmt))
            self._tested.add(fmt)

    def passes(self, check: Callable[[], object]) -> bool:
        """Run a check, unless one has failed. The result is whether Metal is still in use."""
        if self._current is self._metal:
            try:
                _require_device()
                check()
            except Exception as error:
                self._current = _give_way(error, self._fallback, self._warn)
        return self._current is self._metal

    def encode(self, weights: np.ndarray, fmt: Format, allocate: Allocate = np.empty) -> Tensors:
        fmt.check_shape(*weights.shape)
        self.self_test(fmt)

        def check(tensors: Tensors) -> None:
            KERNELS[fmt].spot_check(weights, fmt, tensors, self._rng)

        return self._run(weights, lambda encoder: encoder.encode(weights, fmt, allocate), check)

    def to_half(self, weights: np.ndarray, allocate: Allocate = np.empty) -> np.ndarray:
        def check(halves: np.ndarray) -> None:
            if weights.size:
                at = spread(self._rng, weights.size, CHECKED_DENSE)
                expected = reference.to_half(weights.flat[at])
                expect_same({"dense": halves.flat[at]}, {"dense": expected})

        return self._run(weights, lambda encoder: encoder.to_half(weights, allocate), check)

    def _run(
        self, weights: np.ndarray, job: Callable[[Encoder], T], check: Callable[[T], None]
    ) -> T:
        if self._current is self._metal:
            failure: Exception
            try:
                result = job(self._metal)
                check(result)
                return result
            except NonFiniteError:
                flat = weights.reshape(-1)
                for start in range(0, flat.size, SCAN):
                    reference.to_half(flat[start : start + SCAN])  # raises it again if it is true
                failure = BackendError("it took finite weights for infinite")
            except Exception as error:
                failure = error
            self._current = _give_way(failure, self._fallback, self._warn)
        return job(self._current)


def guarded_encoder(pipeline: str, fallback: Callable[[], Encoder] | None, warn: Warn) -> Encoder:
    """A self-tested Metal encoder. With no `fallback`, a failure raises BackendError.

    The default formats are tested now, so that `name` is right from the start; any other is tested
    before its first matrix.
    """
    encoder = GuardedEncoder(pipeline, fallback, warn)
    encoder.self_test(FP16())
    encoder.self_test(Q8())
    return encoder


def can_fit(encoder: Encoder | None) -> bool:
    """Self-test a fit's kernels. A failure raises BackendError, unless `encoder` has a fallback."""
    if not isinstance(encoder, GuardedEncoder):
        encoder = GuardedEncoder("fused", None, print)
    return encoder.passes(lambda: [check() for check in fitting.CHECKS.values()])


class GuardedMultiplier:
    """Tests each format's product once, before its first matrix, and finds another if it fails."""

    def __init__(self, fallback: Callable[[], Multiplier] | None, warn: Warn) -> None:
        self._metal = MetalMultiplier()
        self._fallback = None if fallback is None else cache(fallback)
        self._warn = warn
        self._chosen: dict[type[Format], Multiplier] = {}

    @property
    def name(self) -> str:
        return " and ".join(sorted({each.name for each in self._chosen.values()})) or "metal"

    def choose(self, fmt: Format) -> Multiplier:
        if type(fmt) not in self._chosen:
            self._chosen[type(fmt)] = self._test(fmt)
        return self._chosen[type(fmt)]

    def _test(self, fmt: Format) -> Multiplier:
        stand_in = None
        try:
            stand_in = MATMULS[fmt].stand_in
            selftest.check_kernels(type(fmt)())
            return self._metal
        except Exception as error:
            if stand_in and self._fallback and _passes(stand_in, type(fmt)()):
                self._warn(_carrying_on(error, "MLX's quantized_matmul, which reads every row"))
                return stand_in
            return _give_way(error, self._fallback, self._warn)

    def place(self, matrices: Sequence[Matrix]) -> Matmul:
        return self.choose(matrices[0].format).place(matrices)

    def together(self, products: Sequence[Matmul]) -> Matmuls:
        return self._metal.together(products)


def _passes(stand_in: Multiplier, fmt: Format) -> bool:
    try:
        selftest.check_stand_in(stand_in, fmt)
    except Exception:
        return False
    return True


def guarded_multiplier(
    fallback: Callable[[], Multiplier] | None, warn: Warn, formats: Iterable[Format] = ()
) -> Multiplier:
    """A self-tested Metal multiplier. With no `fallback`, a failure raises BackendError.

    `formats` are tested now: if none of them can stay on the GPU, this returns the fallback itself.
    """
    try:
        _require_device()
    except BackendError as error:
        return _give_way(error, fallback, warn)
    guarded = GuardedMultiplier(fallback, warn)
    chosen = [guarded.choose(fmt) for fmt in formats]
    on_gpu = [each for each in chosen if each.name.startswith("metal")]
    return chosen[0] if chosen and not on_gpu else guarded
