"""Measuring each neuron's activity by running a model over a text."""

from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from effort.errors import EffortError
from effort.io.progress import Progress

WINDOW = 512
_LONGEST_TOKEN = 256  # in characters: a whole corpus is not tokenized for its first pages


class _Tap(nn.Module):
    """Stands before a down projection, where the input is the neurons' output.

    Each token shares one unit among a layer's neurons by their magnitudes. The raw magnitudes
    would give a budget to the few layers and tokens whose values run largest.
    """

    def __init__(self, projection: Any) -> None:
        super().__init__()
        self.projection = projection
        self.shares = mx.zeros(())

    def __call__(self, x: mx.array) -> mx.array:
        sizes = mx.abs(mx.asarray(x)).reshape(-1, x.shape[-1])
        self.shares = (sizes / mx.maximum(sizes.sum(axis=1, keepdims=True), 1e-30)).sum(axis=0)
        return self.projection(x)


def measure(
    model: Any, tokenizer: Any, text: str, path: Path, limit: int, progress: Progress
) -> list[np.ndarray]:
    """The activity over the first `limit` tokens of `text`, which was read from `path`."""
    tokens = tokenizer.encode(text[: limit * _LONGEST_TOKEN], verbose=False)[:limit]
    if not tokens:
        raise EffortError(f"{path} has no tokens")
    if max(tokens) >= model.args.vocab_size:
        raise EffortError(
            f"{path} has the token {max(tokens)}, for which the model has no embedding"
        )
    taps = [_Tap(layer.mlp.down_proj) for layer in model.layers]
    for layer, tap in zip(model.layers, taps, strict=True):
        layer.mlp.down_proj = tap
    totals = np.zeros((len(taps), model.args.intermediate_size))
    with progress.working(len(tokens), "token"):
        for start in range(0, len(tokens), WINDOW):
            window = tokens[start : start + WINDOW]
            model.model(mx.array([window]))  # without the head
            totals += np.array(mx.stack([tap.shares for tap in taps]))
            progress.advance(len(window))
    if broken := np.flatnonzero(~np.isfinite(totals).all(axis=1)).tolist():
        raise EffortError(f"layer {broken[0]} gave a NaN or an infinity on {path}")
    progress.say(f"measured {len(tokens)} tokens of {path}")
    return list(totals)
