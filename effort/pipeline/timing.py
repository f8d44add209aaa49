"""How long a plain conversion will take, from a short timing of this machine's own kernels."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from effort.backends import Encoder
from effort.pipeline.plan import Output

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
        each = seconds(partial(encoder.encode, trial, output.format)) / trial.size
        total += _WITH_READING_AND_WRITING * each * sum(math.prod(slot.shape) for slot in slots)
    return total
