"""How long a fit will take: its work is counted, and each kind is timed on a small matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from effort.families import layout
from effort.families.config import architecture
from effort.families.layout import Slot
from effort.io.arrays import F32, cut_to_bf16
from effort.pipeline.sizes import Sizes
from effort.pipeline.timing import seconds
from effort.quantize import fisher
from effort.quantize.arithmetic import PlainArithmetic
from effort.quantize.arrays import evaluated
from effort.quantize.codebooks import Codebook
from effort.quantize.fit import Target
from effort.quantize.ldlq import Factor
from effort.quantize.weights import ROWS, SourceMatrix

_TRIAL = 2048  # the most tokens, inputs and outputs that are timed
# A token's pass over a matrix's inputs and outputs, in copies of them: norms, attention, and
# rounding to bytes. Both are rough estimates.
_COPIES, _COPIES_WITH_GRADIENTS = 1.5, 8
_SHARING = ("wk", "wv", "w3", "k_proj", "v_proj", "up_proj")  # the Hessian of q, or of the gate


class FitTimes(NamedTuple):
    """In seconds."""

    first_pass: float
    stages: list[float]  # each layer's, and the head's
    replays: list[float]
    judging: float

    @property
    def total(self) -> float:
        return self.first_pass + sum(self.stages) + self.judging


class Rates(NamedTuple):
    """The seconds that one unit of each kind of work takes."""

    matmul: float = 1  # a multiply-add of the calibration's matmul
    gram: float = 1
    factor: float = 1
    fp32: float = 1
    copy: float = 1  # a value
    hold: float = 1  # a weight, made ready for matmuls


class Trial(SourceMatrix):
    """Weights that are already in memory."""

    def __init__(self, weights: np.ndarray, arithmetic: PlainArithmetic) -> None:
        self.slot, self.arithmetic = Slot("", "", "", weights.shape, 0), arithmetic
        self.fisher, self.stored = np.ones(len(weights)), np.arange(weights.shape[1])
        self.coupling, self.cache, self._weights = None, {}, weights

    def band(self, start: int, stop: int) -> np.ndarray:
        return self._weights[start:stop]


def _measure(
    width: int, codebooks: set[Codebook], arithmetic: PlainArithmetic
) -> tuple[Rates, dict[Codebook, tuple[float, float]]]:
    """With each codebook's seconds to code a weight, and to price an input."""
    values = np.random.default_rng(0).standard_normal((width, width), np.float32)
    weights, order = cut_to_bf16(values / 50), np.arange(width)
    x, multiply = arithmetic.array(mx.array(values)), arithmetic.hold(weights)
    pieces = [x[start : start + 512] for start in range(0, width, 512)]
    blocks = [arithmetic.narrow(piece, np.ones(len(piece))) for piece in pieces]
    diagonal = np.full(width, 2.0 * width, F32)
    gram = seconds(lambda: arithmetic.gram(blocks, order).diagonal(), 2)
    both = seconds(lambda: arithmetic.factor(arithmetic.gram(blocks, order), diagonal), 2)
    rates = Rates(
        matmul=seconds(lambda: evaluated(multiply(x))) / width**3,
        gram=gram / (width**3 / 2),
        factor=max(both - gram, gram / 4) / (width**3 / 6),
        fp32=seconds(lambda: evaluated(x[: width // 2] @ x)) / (width**3 / 2),
        copy=seconds(lambda: evaluated(x * x)) / width**2,
        hold=seconds(lambda: arithmetic.hold(weights)) / width**2,
    )
    factor = Factor(order, *arithmetic.factor(arithmetic.gram(blocks, order), diagonal))

    def coding(codebook: Codebook) -> tuple[float, float]:
        few, some = weights[:ROWS], weights[: 8 * ROWS]
        items, options = codebook.losses(Trial(few, arithmetic), factor.costs).shape
        pricing = seconds(lambda: codebook.losses(Trial(few, arithmetic), factor.costs), 1)
        choice = np.full(items, options // 2)
        took = seconds(lambda: codebook.quantize(Trial(some, arithmetic), choice, factor), 2)
        return max(took / some.size - rates.gram * width / 2, 0), pricing / width

    return rates, {codebook: coding(codebook) for codebook in codebooks}


def estimate(
    sizes: Sizes,
    targets: Sequence[Target],
    windows: np.ndarray,
    held_out: np.ndarray,
    arithmetic: PlainArithmetic | None,
) -> FitTimes:
    """Without `arithmetic` nothing is timed, and the figures mean nothing."""
    config, codebooks = sizes.config, {target.codebook for target in targets}
    rates, coding = Rates(), dict.fromkeys(codebooks, (1.0, 1.0))
    if arithmetic:
        with mx.stream(arithmetic.device):
            width = min(max(config["hidden_size"] // 64 * 64, 64), _TRIAL)
            rates, coding = _measure(width, codebooks, arithmetic)
    count, sampled = config["num_hidden_layers"], fisher.sample(windows).size
    stages, replays, first_pass, judging = np.zeros(count + 1), np.zeros(count + 1), 0.0, 0.0
    routed = min((architecture(config).experts_per_token or 1) / sizes.experts, 1)
    for slot in sizes.matrices:
        (outputs, inputs), is_head = slot.shape, slot.name == layout.HEAD_MATRIX
        weights, stage = outputs * inputs, count if is_head else slot.layer
        share = routed if ".experts." in slot.name else 1
        matmul, copies = share * weights * rates.matmul, share * (outputs + inputs) * rates.copy
        replay = weights * rates.hold + windows.size * (matmul + _COPIES * copies) * (not is_head)
        hessian = share * windows.size * inputs**2 / 2 * rates.gram + inputs**3 / 6 * rates.factor
        feedback = weights * inputs / 2 * rates.gram
        replays[stage] += replay
        stages[stage] += replay + hessian * (not slot.name.endswith(_SHARING))
        stages[stage] += sum(feedback + weights * coding[t.codebook][0] for t in targets)
        first_pass += 4 * weights * rates.hold + sampled * (
            3 * matmul + _COPIES_WITH_GRADIENTS * copies
        )
        first_pass += sum(inputs * pricing for _, pricing in coding.values()) * share
        judged = held_out.size * (share * weights * rates.fp32 + _COPIES * copies)
        judging += (1 + len(targets)) * (judged + weights * rates.hold)
    return FitTimes(first_pass, stages.tolist(), replays.tolist(), judging)
