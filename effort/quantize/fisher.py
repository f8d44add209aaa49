"""What an error in each output of each matrix costs: one pass back through the model.

To second order, KL divergence grows by half the square of an error times the Fisher information of
the output that it is in. That is the mean squared gradient there, when the gradient at the logits
is noise with the covariance of the model's own prediction.
"""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import mlx.core as mx
import numpy as np

from effort.errors import EffortError
from effort.families import layout
from effort.quantize import coupling, hessian, substitutes
from effort.quantize.arrays import Array, beside, detached, in_mlx, joined, library, sums_of_squares
from effort.quantize.coupling import Coupling
from effort.quantize.layers import Batch, Stack, Stages, by_expert
from effort.quantize.sinks import Candidates, Sinks
from effort.quantize.weights import SourceMatrices, SourceMatrix

WINDOWS, WINDOW_TOKENS = 8, 128
EVEN_SHARE = 0.5  # of the mean, added to each output's information, which is from few tokens
_MOST_OF_A_WINDOW = 2  # times the median window's information


@dataclass(eq=False)
class Sensitivity:
    """A squared error in a weight costs its output's figure times its input's, in KL."""

    outputs: np.ndarray  # Fisher information, its experts pooled
    inputs: np.ndarray  # an estimate of `Factor.costs`
    sinks: Sinks = field(default_factory=dict)  # whose share `outputs` leaves out
    coupling: np.ndarray | None = None  # see `Coupling.blocks`
    is_reached: bool = True  # by a gradient
    as_embeddings: float = 0.0  # what a tied head's second role adds to each input's cost


def sample(windows: np.ndarray) -> np.ndarray:
    """Few tokens will do, since each figure is a mean over a matrix's many outputs."""
    chosen = np.unique(np.linspace(0, len(windows) - 1, WINDOWS).round().astype(int))
    return windows[chosen, :WINDOW_TOKENS]


class Gradients:
    """At one projection's outputs, in one stage."""

    def __init__(self, stack: Stack, windows: int) -> None:
        self._squares = np.zeros((windows, stack[0].shape[0]))
        self._candidates = Candidates()
        is_coupled = len(stack) == 1 and coupling.may_have(stack[0])
        self.coupling = Coupling(stack[0].shape[0]) if is_coupled else None
        self.inputs: list[Array] = []

    def add(self, window: int, inputs: Array, gradients: Array, experts: np.ndarray) -> None:
        self._squares[window] += sums_of_squares(gradients, 0)
        if not np.isfinite(self._squares[window]).all():
            raise EffortError("the model's activations are not finite on the calibration text")
        self.inputs.append(detached(inputs))
        self._candidates.add(window, inputs, gradients, experts)
        if self.coupling:
            self.coupling.add(window, gradients)

    def summed(self) -> tuple[np.ndarray, Sinks]:
        """Each output's squares, and the inputs of the sinks that those leave out.

        One window, such as a text that the model knows by heart, can outweigh all the others. It
        would draw the bits to the layers that it needs, so its share is capped.
        """
        sizes = self._squares.sum(axis=1)
        most = _MOST_OF_A_WINDOW * np.median(sizes[sizes > 0]) if sizes.any() else 1
        weights = most / np.maximum(sizes, most)
        return self._candidates.split(weights @ self._squares, weights)


def measure(
    stages: Stages,
    source: SourceMatrices,
    windows: np.ndarray,
    stacks: Sequence[Stack],
    scratch: Path,
    advanced: Callable[[], None],
) -> dict[Stack, Sensitivity]:
    """Of each of `stacks`, which may be embedding tables too, from a sample of the `windows`.

    `advanced` hears of each stage, forward and back. The layers' inputs wait in `scratch`.
    """
    found, embeddings = _backpropagate(stages, source, windows, scratch, advanced)
    costs = [each.outputs.mean() * each.inputs.mean() for each in found.values()]
    typical = float(np.median(costs)) if costs else 1.0
    for stack in stacks:
        slot = stack[0]
        if stack not in found:  # a matrix that does nothing on this text may on another
            outputs, inputs = np.ones(slot.shape[0]), np.full(slot.shape[1], typical)
            found[stack] = Sensitivity(outputs, inputs, is_reached=False)
        if not slot.bucketed or (slot.name == layout.HEAD_MATRIX and source.is_tied):
            rows, fisher = SourceMatrix(source, slot, found[stack].outputs).sample()
            cost = embeddings / (fisher * float(np.square(rows).sum()) or 1)
            if slot.bucketed:
                found[stack].as_embeddings = cost
            else:
                found[stack].inputs[:] = cost or typical
    return found


def _backpropagate(
    stages: Stages,
    source: SourceMatrices,
    calibration: np.ndarray,
    scratch: Path,
    advanced: Callable[[], None],
) -> tuple[dict[Stack, Sensitivity], float]:
    """What a gradient reaches, and the KL of an error in the embeddings as large as they are."""
    windows, found = sample(calibration), dict[Stack, Sensitivity]()
    of_stage: dict[Stack, Gradients] = {}
    array, device = source.arithmetic.array, source.arithmetic.device
    forward = functools.partial(source.forward, finish=detached)

    def hook(stack: Stack, x: mx.array, experts: np.ndarray, window: int = 0) -> mx.array:
        @mx.custom_function
        def product(x: mx.array) -> mx.array:
            return in_mlx(by_expert(stack, array(x), experts, forward))

        @product.vjp
        def _(x: mx.array, cotangent: mx.array, _: mx.array) -> mx.array:
            gradient, vectors = array(cotangent), array(x)
            if stack not in of_stage:
                of_stage[stack] = Gradients(stack, len(windows))
            of_stage[stack].add(window, vectors, gradient, experts)
            return in_mlx(by_expert(stack, gradient, experts, source.backward))

        return product(x)  # type: ignore[return-value]

    batches = [Batch(window[None]) for window in windows]
    plain = contextlib.nullcontext() if device == mx.cpu else substitutes.differentiable()
    with tempfile.TemporaryFile(dir=scratch) as file, mx.stream(device), plain:
        places = []
        for stage in range(stages.layers + 1):
            places.append(file.tell())
            for batch in batches:
                np.save(file, np.asarray(batch.hidden))
                if stage < stages.layers:
                    stages.advance(stage, batch, hook)
            source.release()
            advanced()
        gradients = [mx.array(0.0)] * len(batches)
        for stage in reversed(range(stages.layers + 1)):
            file.seek(places[stage])
            for n in range(len(batches)):
                hidden = mx.array(np.load(file)) if stage else mx.zeros_like(gradients[n])

                def weighed(h: mx.array, stage: int = stage, n: int = n) -> mx.array:
                    output = stages.run(stage, batches[n], h, functools.partial(hook, window=n))
                    gradient = gradients[n]
                    assert output is not None
                    if stage == stages.layers:
                        gradient = in_mlx(_noise(array(mx.stop_gradient(output)), seed=n))
                    return (output * gradient).sum()

                gradients[n] = mx.grad(weighed)(hidden)
                mx.eval(gradients[n])
            while of_stage:
                stack, its = of_stage.popitem()
                outputs, sinks = its.summed()
                if outputs.any():
                    outputs = (outputs + EVEN_SHARE * outputs.mean()) / (1 + EVEN_SHARE)
                    outputs = outputs / (2 * windows.size) + (
                        found[stack].outputs if stack in found else 0
                    )
                    x = hessian.capped(joined(its.inputs))
                    tokens = calibration.size * len(x) / windows.size / len(stack)
                    blocks = its.coupling.blocks() if its.coupling else None
                    found[stack] = Sensitivity(
                        outputs, hessian.estimated_costs(x, tokens), sinks, blocks
                    )
            source.release()
            advanced()
    each = [
        float(g.square().sum()) * b.input_power for g, b in zip(gradients, batches, strict=True)
    ]
    return found, float(np.median(each)) / (2 * windows.shape[1])


def _noise(logits: Array, seed: int) -> Array:
    """Of covariance `diag(p) - p p.T`, as a drawn token's gradient has, but far steadier."""
    kind = library(logits)
    p = kind.exp(kind.maximum(logits - logits.max(axis=-1, keepdims=True), -40))
    p /= p.sum(axis=-1, keepdims=True)
    signs = beside(p, np.random.default_rng(seed).integers(0, 2, p.shape, np.int8)) * 2 - 1
    noise = kind.sqrt(p) * signs
    return noise - p * noise.sum(axis=-1, keepdims=True)
