"""A decoder's linear layers, rope and ends, in the forms that the CPU's kernels take."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.tuner.lora import LoRALinear, LoRASwitchLinear

from effort.backends.cpu.layers import LANES
from effort.backends.cpu.layers.attention import HeadShape
from effort.backends.cpu.layers.rows import DENSE_LANES, DENSE_STEP
from effort.families.rope import Rotation
from effort.runtime import decoder
from effort.runtime.decoder import Attention, Decoder, Mixture, no_step
from effort.runtime.model.embeddings import Embeddings
from effort.runtime.model.layers import BucketLinear, Projection
from effort.runtime.model.lora import refuse_gradient
from effort.runtime.model.rope import Rope


class Linear(NamedTuple):
    """A linear layer. Dense arrays are fp32, padded for `rows.dense`, and indexed by expert."""

    outputs: int
    inputs: int
    weights: Projection | np.ndarray
    bias: np.ndarray | None = None
    adapter: tuple[np.ndarray, np.ndarray] | None = None  # LoRA's two factors, the scale included


@dataclasses.dataclass(frozen=True)
class Positions:
    """How a layer's queries and keys depend on their positions. Layers share equal ones."""

    shape: HeadShape
    rotation: Rotation | None
    scale: float  # of the queries
    growth: tuple[float, float] | None  # of that scale: see `families.rope.query_growth`

    @classmethod
    def of(cls, layer: Attention) -> Positions:
        rope, growth = layer.rope, None
        if layer.growing is not None:
            growth = layer.growing.beta, layer.growing.period
        if rope is None:
            return cls(HeadShape(layer.size), None, layer.scale, growth)
        if not isinstance(rope, Rope):
            raise no_step(f"a {type(rope).__name__}")
        shape = HeadShape(layer.size, rope.dims, rope.traditional)
        return cls(shape, rope.rotation, layer.scale, growth)

    @functools.cached_property
    def _frequencies(self) -> np.ndarray:
        return self.rotation.speeds(1) if self.rotation else np.empty(0)

    def cos_sin(self, positions: np.ndarray, ends: list[int]) -> np.ndarray:
        """Rope's table for some tokens. `ends` has the length of each one's sequence."""
        rotation, speeds = self.rotation, self._frequencies
        if rotation and max(ends) > (steady := rotation.steady_length):
            speeds = np.array([speeds if end <= steady else rotation.speeds(end) for end in ends])
        magnitude = rotation.magnitude if rotation else 1.0
        return self.shape.cos_sin(positions[:, None] * speeds, magnitude)

    def scales(self, positions: np.ndarray) -> np.ndarray | float:
        if self.growth is None:
            return self.scale
        beta, period = self.growth
        return self.scale * (1 + beta * np.log1p(positions // period))


def read(model: Any) -> Decoder:
    found = decoder.read(model, _linear)
    _whole_vectors(found.width)
    for attention in found.attentions:
        _whole_vectors(attention.size)
    for body in (each.body for each in found.branches[1::2]):
        mlp = body.experts if isinstance(body, Mixture) else body
        if mlp.gated and len(mlp.inputs) == 1:  # the gates are followed by their values
            _whole_vectors(mlp.output.inputs)
    return found


def embed(model: Decoder, tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
    values = np.asarray(model.embeddings(mx.array(tokens))) * np.float32(model.embedding_scale)
    learned = model.learned_positions
    return values if learned is None else values + np.asarray(learned(mx.array(positions)))


def logits(model: Decoder, normed: np.ndarray) -> np.ndarray:
    ends: Any = model.embeddings if model.head is None else model.head
    head = ends.as_linear if model.head is None else ends
    if isinstance(ends, BucketLinear | Embeddings):
        y = np.asarray(head(normed))
    else:  # an adapter's matmuls are MLX's, whose rounding depends on the count of rows
        y = np.concatenate([head(mx.array(row[None])) for row in normed])
    if model.logit_scale != 1:
        y = y * np.float32(model.logit_scale)
    return np.tanh(y / model.logit_cap) * model.logit_cap if model.logit_cap else y


def _padded(values: Any, axes: int) -> np.ndarray:
    """In fp32, with its last `axes` axes in whole vectors."""
    array = np.array(mx.asarray(values).astype(mx.float32))
    sizes = [0] * (array.ndim - axes) + [-size % DENSE_LANES for size in array.shape[-axes:]]
    return np.ascontiguousarray(np.pad(array, [(0, size) for size in sizes]))


def _whole_vectors(width: int, lanes: int = LANES) -> None:
    if width % lanes:
        raise no_step(f"widths that are not multiples of {lanes}")


def _linear(module: Any) -> Linear:
    if isinstance(module, LoRALinear | LoRASwitchLinear):
        refuse_gradient(module.lora_b)
        down, up = module.lora_a, module.lora_b * module.scale
        down, up = (each[None] if each.ndim == 2 else each.swapaxes(1, 2) for each in (down, up))
        _whole_vectors(down.shape[1], DENSE_STEP)
        return _linear(module.linear)._replace(adapter=(_padded(down, 1), _padded(up, 2)))
    weights: Any
    if isinstance(module, BucketLinear):
        weights, shape = module.projection, module.projection.shape
    elif type(module) is nn.Linear:
        weights, shape = _padded(module.weight.T[None], 1), module.weight.shape
        _whole_vectors(shape[1], DENSE_STEP)
    else:
        raise no_step(f"a {type(module).__name__}")
    if (bias := module.get("bias", module.get("biases_by_expert"))) is not None:
        bias = _padded(mx.atleast_2d(bias), 1)
    return Linear(shape[-2], shape[-1], weights, bias)
