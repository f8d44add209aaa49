"""From logits to a token, and to the log probabilities that a caller asks for.

mlx-lm's samplers are compiled anew for each value of a setting, share one random state, and on a
CPU take longer than a small model's token. These run in NumPy there, and stay lazy on a GPU.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.sample_utils import make_logits_processors

_COLDEST, _HOTTEST = 1e-6, 1e6  # past these, fp32 tells no temperature from the next


@dataclass(frozen=True)
class Sampling:
    """The settings have mlx-lm's names and meanings."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    logit_bias: dict[int, float] | None = None
    repetition_penalty: float = 0.0
    repetition_context_size: int = 20
    presence_penalty: float = 0.0
    presence_context_size: int = 20
    frequency_penalty: float = 0.0
    frequency_context_size: int = 20
    seed: int | Sequence[int] | None = None


class Sampler:
    """Picks the tokens of one reply.

    Each position has its own random numbers, so picking there twice, as drafting does, changes
    nothing. Rows from `token_count` on are padding. XTC never removes the `spared` tokens.
    """

    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        token_count: int,
        spared: Sequence[int] = (),
        lazy: bool = False,
    ) -> None:
        self.lazy = lazy
        self._xp: Any = mx if lazy else np
        self._sampling, self.token_count = sampling, token_count
        self._processors = make_logits_processors(
            sampling.logit_bias,
            sampling.repetition_penalty,
            sampling.repetition_context_size,
            sampling.presence_penalty,
            sampling.presence_context_size,
            sampling.frequency_penalty,
            sampling.frequency_context_size,
        )
        self._history = mx.array(list(prompt))
        self._random = np.random.default_rng(sampling.seed)
        self._first, self._draws = len(prompt) - 1, list[list[float]]()
        if sampling.xtc_probability:
            self._spared = self._xp.array(np.isin(np.arange(token_count), spared))

    def pick(
        self, logits: Any, fed: mx.array, position: int, allowed: np.ndarray | None = None
    ) -> tuple[mx.array, Any]:
        """What follows the token `fed` at `position`, and the logits after any penalties.

        Tokens are `[1, 1]`, as the model takes them. `allowed` has a bool for each token.
        """
        if self._processors:
            self._history = mx.concatenate([self._history[:position], fed[0]])
            logits = mx.asarray(logits).reshape(1, -1)
            for process in self._processors:
                logits = process(self._history, logits)
        row = self._xp.asarray(logits).reshape(-1)
        real = row[: self.token_count]
        if allowed is not None:
            real = self._xp.where(self._xp.asarray(allowed[: len(real)]), real, -math.inf)
        greedy = self._sampling.temperature < _COLDEST or self._sampling.top_p == 0
        token = real.argmax() if greedy else self._draw(real, position)
        return token.astype(mx.int32).reshape(1, 1) if self.lazy else mx.array([[int(token)]]), row

    def _draw(self, logits: Any, position: int) -> Any:
        xp = self._xp
        while len(self._draws) <= position - self._first:
            self._draws.append(self._random.random(2).tolist())
        place, xtc = self._draws[position - self._first]
        logits = self._shortlist(logits - logits.max(), xtc < self._sampling.xtc_probability)
        weights = xp.exp((logits - logits.max()) / min(self._sampling.temperature, _HOTTEST))
        sums = xp.cumsum(weights)
        # A GPU's running sums are rounded in no fixed order, so they may rise at a weight of 0.
        return ((sums >= sums[-1] * min(place, 1 - 1e-6)) & (weights > 0)).argmax()

    def _shortlist(self, logits: Any, exclude_top: bool) -> Any:
        """`logits` peak at 0. The filters come in mlx-lm's order, before the temperature."""
        xp, settings = self._xp, self._sampling
        if settings.top_p < 1:
            weights = xp.exp(logits)
            total, contenders = weights.sum(), logits
            if not self.lazy:
                # Lighter tokens hold less than 1 - top_p between them, and need no sorting.
                contenders = logits[weights >= (1 - settings.top_p) * total / len(logits)]
            falling = -xp.sort(-contenders)
            kept = (xp.cumsum(xp.exp(falling))[:-1] < settings.top_p * total).sum()
            least = falling[kept]
            logits = xp.where(logits >= least, logits, -math.inf)
        if settings.min_p:
            logits = xp.where(logits >= math.log(settings.min_p), logits, -math.inf)
        if exclude_top:
            weights = xp.exp(logits)
            likely = weights > settings.xtc_threshold * weights.sum()
            last_likely = xp.where(likely, logits, math.inf).min()
            logits = xp.where((logits <= last_likely) | self._spared, logits, -math.inf)
        if settings.top_k > 0:
            # NumPy's partition is slow among many equal values, as the filters above leave.
            left = logits if self.lazy else logits[logits > -math.inf]
            if (cut := len(left) - settings.top_k) > 0:
                logits = xp.where(logits >= xp.partition(left, cut)[cut], logits, -math.inf)
        return logits


class Logprobs(NamedTuple):
    """A token's log probability, and the likeliest tokens in its place with theirs."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


def score(logits: Any, token: int, top: int, token_count: int) -> Logprobs:
    row = np.asarray(logits, np.float32)
    row = row - row.max()
    row -= np.log(np.exp(row).sum())
    top = min(top, token_count)
    best = np.argpartition(row[:token_count], -top)[-top:].tolist() if top else []
    best.sort(key=lambda other: (-row[other], other))
    return Logprobs(token, float(row[token]), [(other, float(row[other])) for other in best])
