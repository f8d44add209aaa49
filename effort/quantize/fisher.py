"""What an error in each output of each matrix costs: one pass back through the model.

To second order, KL divergence grows by half the square of an error times the Fisher information of
the output that it is in. That is the mean squared gradient there, when the gradient at the logits
is noise with the covariance of the model's own prediction.
"""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np

from effort.errors import EffortError
from effort.quantize.layers import Batch, Stack, Stages, by_expert
from effort.quantize.sinks import Candidates
from effort.quantize.weights import SourceMatrices

WINDOWS, WINDOW_TOKENS = 8, 192
_MOST_OF_A_WINDOW = 2  # times the median window's information


@dataclass
class Sensitivity:
    """Of a projection, its experts pooled."""

    outputs: np.ndarray  # the KL of a unit of squared error in each output
    inputs: np.ndarray  # the sum of each input's squares, over `vectors`
    vectors: int = 0
    sinks: np.ndarray | None = None  # their inputs, whose share `outputs` leaves out


def sample(windows: np.ndarray) -> np.ndarray:
    """Few tokens will do, since each figure is a mean over a matrix's many outputs."""
    chosen = np.unique(np.linspace(0, len(windows) - 1, WINDOWS).round().astype(int))
    return windows[chosen, :WINDOW_TOKENS]


class Gradients:
    """At one projection's outputs, in one stage."""

    def __init__(self, stack: Stack, windows: int) -> None:
        self._squares = np.zeros((windows, stack[0].shape[0]))
        self._candidates = Candidates() if len(stack) == 1 else None

    def add(self, window: int, inputs: np.ndarray, gradients: np.ndarray) -> None:
        self._squares[window] += np.einsum("to,to->o", gradients, gradients)
        if not np.isfinite(self._squares[window]).all():
            raise EffortError("the model's activations are not finite on the calibration text")
        if self._candidates:
            self._candidates.add(window, inputs, gradients)

    def summed(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Each output's squares, and the inputs of the sinks that those leave out.

        One window, such as a text that the model knows by heart, can outweigh all the others. It
        would draw the bits to the layers that it needs, so its share is capped.
        """
        sizes = self._squares.sum(axis=1)
        most = _MOST_OF_A_WINDOW * np.median(sizes[sizes > 0]) if sizes.any() else 1
        weights = most / np.maximum(sizes, most)
        total = weights @ self._squares
        return self._candidates.split(total, weights) if self._candidates else (total, None)


def measure(
    stages: Stages,
    source: SourceMatrices,
    windows: np.ndarray,
    scratch: Path,
    advanced: Callable[[], None],
) -> dict[Stack, Sensitivity]:
    """`advanced` hears of each stage, forward and back. The layers' inputs wait in `scratch`."""
    found = {
        s: Sensitivity(np.zeros(s[0].shape[0]), np.zeros(s[0].shape[1])) for s in stages.stacks
    }
    of_stage: dict[Stack, Gradients] = {}

    def hook(stack: Stack, x: mx.array, experts: np.ndarray, window: int = 0) -> mx.array:
        @mx.custom_function
        def product(x: mx.array) -> mx.array:
            return mx.array(by_expert(stack, np.asarray(x), experts, source.forward))

        @product.vjp
        def _(x: mx.array, cotangent: mx.array, _: mx.array) -> mx.array:
            gradient, vectors = np.asarray(cotangent), np.asarray(x)
            found[stack].inputs += np.einsum("ti,ti->i", vectors, vectors)
            found[stack].vectors += len(vectors)
            if stack not in of_stage:
                of_stage[stack] = Gradients(stack, len(windows))
            of_stage[stack].add(window, vectors, gradient)
            return mx.array(by_expert(stack, gradient, experts, source.backward))

        return product(x)  # type: ignore[return-value]

    batches = [Batch(window[None]) for window in windows]
    with tempfile.TemporaryFile(dir=scratch) as file, mx.stream(mx.cpu):
        places = []
        for stage in range(stages.layers + 1):
            places.append(file.tell())
            for batch in batches:
                np.save(file, np.asarray(batch.hidden))
                if stage < stages.layers:
                    stages.advance(stage, batch, hook)
            source.release()
            advanced()
        gradients: list[mx.array | None] = [None] * len(batches)
        for stage in reversed(range(stages.layers + 1)):
            file.seek(places[stage])
            for n in range(len(batches)):
                hidden = mx.array(np.load(file))

                def weighed(h: mx.array, stage: int = stage, n: int = n) -> mx.array:
                    output = stages.run(stage, batches[n], h, functools.partial(hook, window=n))
                    gradient = gradients[n]
                    assert output is not None
                    if gradient is None:
                        gradient = mx.array(_noise(np.asarray(output), seed=n))
                    return (output * gradient).sum()

                gradients[n] = mx.grad(weighed)(hidden)
                mx.eval(gradients[n])
            while of_stage:
                stack, its = of_stage.popitem()
                outputs, found[stack].sinks = its.summed()
                found[stack].outputs += outputs
            source.release()
            advanced()
    for each in found.values():
        each.outputs /= 2 * windows.size
    return found


def _noise(logits: np.ndarray, seed: int) -> np.ndarray:
    """Of covariance `diag(p) - p p.T`, as a drawn token's gradient has, but far steadier."""
    p = np.exp(np.maximum(logits - logits.max(axis=-1, keepdims=True), -40))
    p /= p.sum(axis=-1, keepdims=True)
    signs = np.random.default_rng(seed).integers(0, 2, p.shape, np.int8) * 2 - 1
    noise = np.sqrt(p) * signs
    return noise - p * noise.sum(axis=-1, keepdims=True)
