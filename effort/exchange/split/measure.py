"""Measuring each neuron's activity by running a model over a text."""

from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from effort.errors import EffortError
from effort.io import files
from effort.io.progress import Progress
from effort.runtime import loading

WINDOW = 512
_LONGEST_TOKEN = 256  # in characters: a whole corpus is not tokenized for its first pages


class _Hook(nn.Module):
    """Records the input of a down projection, which is the neurons' output.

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
    name: str, is_buckets: bool, ranks: int | None, path: Path, limit: int, progress: Progress
) -> list[np.ndarray]:
    """The activity of the model `name` over the first `limit` tokens of the text at `path`."""
    if ranks and not is_buckets:
        raise EffortError(f"--ranks applies to bucket files, and {name} is a checkpoint")
    if not (text := files.read_text(path)).strip():
        raise EffortError(f"{path} is empty")
    model, tokenizer = loading.load(name, ranks=ranks) if is_buckets else loading.load_dense(name)
    progress.say(f"source: {model.description if is_buckets else name}")
    tokens = tokenizer.encode(text[: limit * _LONGEST_TOKEN], verbose=False)[:limit]
    if not tokens:
        raise EffortError(f"{path} has no tokens")
    if max(tokens) >= model.args.vocab_size:
        raise EffortError(f"{path} has the token {max(tokens)}, which the model lacks")
    hooks = [_Hook(layer.mlp.down_proj) for layer in model.layers]
    for layer, hook in zip(model.layers, hooks, strict=True):
        layer.mlp.down_proj = hook
    totals = np.zeros((len(hooks), model.args.intermediate_size))
    with progress.working(len(tokens), "token"):
        for start in range(0, len(tokens), WINDOW):
            window = tokens[start : start + WINDOW]
            model.model(mx.array([window]))  # without the head
            totals += np.array(mx.stack([hook.shares for hook in hooks]))
            progress.advance(len(window))
    if broken := np.flatnonzero(~np.isfinite(totals).all(axis=1)).tolist():
        raise EffortError(f"layer {broken[0]} gave a NaN or an infinity on {path}")
    progress.say(f"measured {len(tokens)} tokens of {path}")
    return list(totals)
