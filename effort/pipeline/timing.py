"""How long a conversion will take, from a short timing of this machine's own kernels."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from effort.backends import Encoder
from effort.pipeline.plan import Output

if TYPE_CHECKING:
    from effort.pipeline.sizes import Sizes
    from effort.quantize.arithmetic import PlainArithmetic
    from effort.quantize.fit import Target

_WITH_READING_AND_WRITING = 2  # a conversion's time, over that of its encoding alone


def seconds(work: Callable[[], object], runs: int = 3) -> float:
    """The best of some runs, after one that loads the kernels."""
    times = []
    for _ in range(1 + runs):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def of_rounding(outputs: Sequence[Output], layers: range, encoder: Encoder) -> float:
    total = 0.0
    for output in outputs:
        slots = [slot for n in layers for slot in output.slots(n)]
        rows, columns = next(slot.shape for slot in reversed(slots) if slot.bucketed)
        trial = np.random.default_rng(0).random((rows, min(columns, 512)), np.float32) - 0.5
        each = seconds(lambda t=trial, f=output.format: encoder.encode(t, f), 1) / trial.size
        total += _WITH_READING_AND_WRITING * each * sum(math.prod(slot.shape) for slot in slots)
    return total


class FitTimes(NamedTuple):
    first_pass: float
    stages: list[float]  # each layer's, and the head's
    replays: list[float]
    judging: float

    @property
    def total(self) -> float:
        return self.first_pass + sum(self.stages) + self.judging


def of_fit(
    sizes: Sizes,
    targets: Sequence[Target],
    windows: np.ndarray,
    held_out: np.ndarray,
    arithmetic: PlainArithmetic | None,
) -> FitTimes:
    count = sizes.config["num_hidden_layers"] + 1
    each = sizes.seconds(windows.size) / count
    return FitTimes(0, [each] * count, [each / 3] * count, each)
