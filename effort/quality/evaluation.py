"""How far a model's predictions move under buckets and under MLX's quantization."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from effort.checkpoint import Checkpoint
from effort.errors import EffortError
from effort.io import files
from effort.io.progress import Progress, time_text
from effort.runtime import dense, loading
from effort.runtime.layers import Meter
from effort.runtime.model import Model
from effort.store import Store


@dataclass(frozen=True)
class Score:
    method: str  # "source", "buckets" or "mlx"
    setting: float | None  # the effort, or MLX's bits
    kl: float
    top1: float
    perplexity: float
    bits_read: float
    share_read: float

    @property
    def label(self) -> str:
        return _label(self.method, self.setting)


def _label(method: str, setting: float | None) -> str:
    return {"source": "source", "buckets": "effort {:g}", "mlx": "MLX {}-bit"}[method].format(
        setting
    )


def token_windows(tokenizer: Any, text: str, count: int, length: int) -> np.ndarray:
    """The text's first `count` whole windows, or all of it as one if it is shorter than one."""
    tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)[: count * length]
    if len(tokens) < 2:
        raise EffortError("the text is too short: it needs at least two tokens")
    length = min(length, len(tokens))
    return np.array(tokens[: len(tokens) // length * length]).reshape(-1, length)


def log_probabilities(model: Model, window: np.ndarray) -> np.ndarray:
    """Of each token after the first."""
    logits = np.array(model(mx.array(window[None, :-1]))[0])
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def compare(truth: np.ndarray, ours: np.ndarray, window: np.ndarray) -> tuple[float, float, float]:
    """A window's mean KL divergence, top-1 agreement and negative log-likelihood."""
    kl = np.einsum("tv,tv->t", np.exp(truth), truth - ours).mean()
    top1 = (truth.argmax(axis=1) == ours.argmax(axis=1)).mean()
    return float(kl), float(top1), -float(ours[np.arange(len(ours)), window[1:]].mean())


def evaluate(
    store: Store,
    source: Checkpoint,
    windows: np.ndarray,
    efforts: Sequence[float],
    peers: Sequence[int],
    *,
    ranks: int | None,
    backend: str,
    progress: Progress,
) -> Iterator[Score]:
    """One model is in memory at a time. The source's predictions wait in a temporary folder."""
    runs = 1 + len(efforts) + len(peers)
    with tempfile.TemporaryDirectory() as scratch, progress.working(runs * len(windows), "window"):
        files.check_room((Path(scratch), 4 * windows.size * source.config["vocab_size"]))

        def score(model: Model, method: str, setting: float | None) -> Score:
            meter = model.dial.meter = Meter()
            results = []
            for number, window in enumerate(windows):
                ours, saved = log_probabilities(model, window), Path(scratch, f"{number}.npy")
                if method == "source":
                    np.save(saved, ours)
                results.append(compare(np.load(saved), ours, window))
                progress.advance(1)
                left = time_text(progress.step(1)[1])
                progress.say(
                    f"{_label(method, setting)}: window {number + 1}/{len(windows)}, ETA {left}"
                )
            kl, top1, loss = np.mean(results, axis=0).tolist()
            perplexity = math.exp(min(loss, 700))
            bits = 8 * meter.totals().bytes_read / meter.totals().weights
            return Score(method, setting, kl, top1, perplexity, bits, meter.share)

        yield score(dense.unchanged(source), "source", None)
        model = loading.load_buckets(store, ranks, backend)
        for effort in efforts:
            model.effort = effort
            yield score(model, "buckets", effort)
        del model
        for bits in peers:
            mx.clear_cache()
            yield score(dense.quantized(source, bits), "mlx", bits)
