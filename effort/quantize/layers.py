"""Any family's model, run one layer at a time.

The model's own code makes the masks and calls the layers, so each stage runs all of it. But each
layer stands behind a gate: those before the stage hand on the state that they left earlier, and
the stage's own ends the run. The last stage, after the layers, is the head.
"""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from effort.backends.cpu.encoder import CpuEncoder
from effort.checkpoint import Checkpoint
from effort.errors import NonFiniteError
from effort.families import layout
from effort.families.layout import Slot
from effort.io.arrays import F16
from effort.quantize import recurrences, substitutes
from effort.quantize.arrays import Array, joined, library, take
from effort.runtime.model import graphs
from effort.runtime.model.layers import Projection
from effort.runtime.model.meter import Cost

Stack = tuple[Slot, ...]  # one projection's matrices: one, or one for each expert
# What stands in for a projection: from its stack, `x[T, in]` and each vector's expert, `y[T, out]`.
Hook = Callable[[Stack, mx.array, np.ndarray], mx.array]

_MAPPED_WEIGHTS = 1 << 24


class EndOfStage(Exception):
    """Stops the model's forward pass: raised after the stage's layer, or by a hook that is done."""

    def __init__(self, output: mx.array | None = None) -> None:
        self.output = output


@dataclass
class Batch:
    """Some windows of tokens, with their hidden states after the layers that have run so far."""

    tokens: np.ndarray
    hidden: mx.array = field(default_factory=lambda: mx.array(0.0))  # at first, added to the input
    shared: dict[int, tuple[Any, ...]] = field(default_factory=dict)  # by layer, for later layers
    lent: dict[int, Any] = field(default_factory=dict)  # likewise, the states of their caches
    input_power: float = 0.0  # the mean square of the first layer's input


class Gate:
    """A proxy for a layer that intercepts its calls. A model still reads the layer's attributes."""

    def __init__(self, layer: Any, through: Callable[..., Any]) -> None:
        self._layer, self._through = layer, through

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, *args: Any, **options: Any) -> Any:
        args = args or (options.pop(next(iter(options))),)  # GPT-J names even the hidden states
        return self._through(self._layer, *args, **options)


class Stages:
    """A model without its matrices: a hook does every matmul. Stage `n` is layer `n`, and stage
    `layers` is the final norm and the head. `stacks` lists the projections."""

    def __init__(
        self, checkpoint: Checkpoint, device: mx.DeviceType, scratch: Path | None = None
    ) -> None:
        self._checkpoint, self._device, self._scratch = checkpoint, device, scratch
        self.stacks: list[Stack] = []
        slots = layout.with_head_matrix(layout.layer_slots(checkpoint.config, 0))
        head = next(slot for slot in slots if slot.name == layout.HEAD_MATRIX)
        with mx.stream(device):
            self._model = graphs.build(
                checkpoint.config, self.dense, self._project, self._project([head])
            )
        self.layers = len(self._model.layers)
        recurrences.replace_mixers(self._model)
        self._install_gates()
        # What each layer returns beside its output, and the layers whose extras a later one takes.
        self._extras: dict[int, tuple[Any, ...] | None] = {}
        self._sharing: set[int] = set()
        # The first layer to take each cache, and the layers whose cache a later one reads.
        self._owners: dict[int, int] = {}
        self._lending: set[int] = set()
        self._pass = self._survey
        self._hook: Hook = _zeros
        with mx.stream(device):
            self._model.logits(mx.zeros((1, 2), mx.int32), None)

    def run(self, stage: int, batch: Batch, hidden: mx.array, hook: Hook) -> mx.array | None:
        """The stage's output for the input `hidden`: logits for the last, or None if cut short."""

        def through(number: int, layer: Any, x: mx.array, *args: Any, **options: Any) -> Any:
            extras = batch.shared.get(number, self._extras[number])
            lent = _caches_in([args, options]) if number in self._lending else []
            if number < stage:
                for cache in lent:
                    cache.state = batch.lent[number]
                return hidden if extras is None else (hidden, *extras)
            if not stage:
                batch.input_power = float(mx.stop_gradient(x).square().mean())
            output = layer(x if stage else x + hidden, *args, **options)
            if number in self._sharing:
                batch.shared[number] = tuple(output[1:])
            for cache in lent:
                batch.lent[number] = cache.state
            raise EndOfStage(output if extras is None else output[0])

        self._pass, self._hook = through, hook
        try:
            with mx.stream(self._device), substitutes.installed(self._device):
                return self._model.logits(mx.array(batch.tokens), None)
        except EndOfStage as end:
            return end.output
        finally:
            self._pass, self._hook = self._survey, _zeros  # or they would keep the batch alive

    def advance(self, stage: int, batch: Batch, hook: Hook) -> None:
        """Run a stage on the batch's hidden states, and replace them with its output."""
        output = self.run(stage, batch, batch.hidden, hook)
        if output is not None:
            batch.hidden = output
            mx.eval(output, _arrays_in([*batch.shared.values(), *batch.lent.values()]))

    def _survey(self, number: int, layer: Any, *args: Any, **options: Any) -> Any:
        """Run a layer of the trial pass, and note what it takes from earlier layers."""
        given = set(map(id, _arrays_in([args[1:], options])))
        for earlier, extras in self._extras.items():
            if given.intersection(map(id, _arrays_in(extras or ()))):
                self._sharing.add(earlier)
        owners = {self._owners.setdefault(id(c), number) for c in _caches_in([args, options])}
        self._lending |= owners - {number}
        output = layer(*args, **options)
        self._extras[number] = tuple(output[1:]) if isinstance(output, tuple) else None
        return output

    def _install_gates(self) -> None:
        """Put each layer's gate in every list that holds it: `model.layers` may be a copy."""

        def gate(number: int, layer: Any) -> Gate:
            return Gate(layer, lambda *args, **options: self._pass(number, *args, **options))

        gates = {id(layer): gate(n, layer) for n, layer in enumerate(self._model.layers)}
        for module in self._model.modules():
            for value in module.values():
                if isinstance(value, list):
                    value[:] = [gates.get(id(item), item) for item in value]

    def dense(self, slot: Slot) -> np.ndarray:
        """A tensor that is not quantized, in its stored type. A large table is memory-mapped."""
        weight = self._checkpoint.weights[slot.name]
        if slot.dtype != F16:
            return weight.read()
        if math.prod(slot.shape) < _MAPPED_WEIGHTS:
            return _halves(weight.read(), weight.source_name).reshape(slot.shape)
        with tempfile.TemporaryFile(dir=self._scratch) as file:
            for piece in weight.scan():
                file.write(_halves(piece, weight.source_name).data)
            file.flush()
            return np.memmap(file, F16, "r", shape=slot.shape)

    def _project(self, slots: Sequence[Slot]) -> Projection:
        stack = tuple(slots)
        self.stacks.append(stack)

        def matmul(
            x: mx.array, experts: mx.array | None, effort: float
        ) -> tuple[mx.array, mx.array]:
            chosen = np.zeros(len(x), int) if experts is None else np.asarray(experts)
            return self._hook(stack, x, chosen), mx.ones(len(x), mx.uint32)

        shape = (len(stack),) * (len(stack) > 1) + stack[0].shape
        return Projection(matmul, Cost(1, 1, 0, 0, 0), shape=shape, is_fitted=True)


def _halves(values: np.ndarray, name: str) -> np.ndarray:
    try:
        return CpuEncoder().to_half(values.reshape(-1, *values.shape[1:][-1:]))
    except NonFiniteError:
        raise NonFiniteError(name) from None


def _arrays_in(tree: Any) -> list[mx.array]:
    return [leaf for leaf in dict(tree_flatten(tree)).values() if isinstance(leaf, mx.array)]


def _caches_in(tree: Any) -> list[Any]:
    return [leaf for leaf in dict(tree_flatten(tree)).values() if hasattr(leaf, "update_and_fetch")]


def _zeros(stack: Stack, x: mx.array, experts: np.ndarray) -> mx.array:
    return mx.zeros((len(x), stack[0].shape[0]))


def by_expert(
    stack: Stack, x: Array, experts: np.ndarray, multiply: Callable[[Slot, Array], Array]
) -> Array:
    """Multiply each vector of `x` by the matrix of the expert that it is routed to."""
    if len(stack) == 1:
        return multiply(stack[0], x)
    if library(x) is mx:  # which may copy all of an array to change a part
        parts = [
            multiply(stack[n], take(x, np.flatnonzero(experts == n))) for n in np.unique(experts)
        ]
        return take(joined(parts), np.argsort(np.argsort(experts, kind="stable")))
    y = None
    for expert in np.unique(experts):
        its = experts == expert
        part = multiply(stack[expert], x[its])
        y = np.empty((len(x), part.shape[1]), np.float32) if y is None else y
        y[its] = part
    assert y is not None
    return y
