"""What a decoder's layers do, in the terms and arrays that the CPU's program takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from effort.backends.cpu.layers.attention import HeadShape
from effort.families.rope import Rotation
from effort.runtime.model.layers import Projection


class Linear(NamedTuple):
    """Dense arrays are fp32, padded for `rows.dense`, with a first axis for the experts."""

    outputs: int
    inputs: int
    weights: Projection | np.ndarray
    bias: np.ndarray | None = None
    adapter: tuple[np.ndarray, np.ndarray] | None = None  # its two factors, the scale included


class Norm(NamedTuple):
    """Of each `size` values of a row. With `biases` it is a layer norm, and without an RMS norm."""

    size: int
    weights: np.ndarray  # for the whole row
    biases: np.ndarray | None
    eps: float


class Positions(NamedTuple):
    """How a layer's queries and keys depend on their positions. Layers share equal ones."""

    shape: HeadShape
    rotation: Rotation | None
    scale: float  # of the queries
    growth: tuple[float, float] | None  # of that scale: see `families.rope.query_growth`


class Attention(NamedTuple):
    inputs: tuple[Linear, ...]  # q, k and v, or the three as one
    output: Linear
    heads: int
    kv_heads: int
    norms: tuple[Norm, ...]  # of the queries and of the keys, or none
    positions: int  # among the decoder's
    window: int | None
    cap: float  # of the scores, or zero
    sinks: np.ndarray


class FeedForward(NamedTuple):
    inputs: tuple[Linear, ...]  # the gate and the values that it scales, the two as one, or no gate
    output: Linear
    activation: str


class Mixture(NamedTuple):
    router: Linear
    per_token: int
    softmax_of_all: bool
    experts: FeedForward
    shared: tuple[FeedForward, Linear] | None  # an expert for every token, and its gate


class Branch(NamedTuple):
    """What adds to the hidden state. With `beside` it takes the last branch's input."""

    before: Norm | None
    body: Attention | FeedForward | Mixture
    after: Norm | None
    beside: bool = False


class Decoder(NamedTuple):
    width: int
    embed: Callable[[np.ndarray, np.ndarray], np.ndarray]  # from tokens and their positions
    branches: list[Branch]
    residual_scale: float
    positions: list[Positions]
    norm: Norm
    head: Callable[[np.ndarray], Any]
    logit_scale: float
    logit_cap: float

    @property
    def attentions(self) -> list[Attention]:
        return [each.body for each in self.branches if isinstance(each.body, Attention)]
