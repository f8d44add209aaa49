"""How far a model's predictions move under buckets and under MLX's quantization."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from effort.checkpoint import Checkpoint
from effort.errors import EffortError
from effort.io import files
from effort.io.progress import Progress, time_text
from effort.runtime import loading
from effort.runtime.engine import Engine, PromptLogits, Sampled, Settings
from effort.runtime.model import dense
from effort.runtime.model.meter import Meter
from effort.store import Store

TIMED_TOKENS, TIMED_SECONDS = 64, 3.0  # a speed is from whichever ends first
_LABELS = {"source": "source", "buckets": "effort {:g}", "mlx": "MLX {}-bit"}


@dataclasses.dataclass(frozen=True)
class Measurement:
    """Bits are per weight: of the layers' matrices, and of a head that is not left dense."""

    method: str  # "source", "buckets" or "mlx"
    setting: float | None  # the effort, or MLX's bits
    kl: float
    top1: float
    perplexity: float
    bits_read: float
    share_read: float
    bits_resident: float
    head_bits_read: float | None
    head_bits_resident: float | None
    tokens_per_second: float | None = None  # the others are simulated, and have no speed

    @property
    def label(self) -> str:
        return _LABELS[self.method].format(self.setting)


def token_windows(tokenizer: Any, text: str, count: int, length: int) -> np.ndarray:
    """The text's first `count` whole windows, or all of it as one if it is shorter than one."""
    tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)[: count * length]
    if len(tokens) < 2:
        raise EffortError("the text is too short: it needs at least two tokens")
    length = min(length, len(tokens))
    return np.array(tokens[: len(tokens) // length * length]).reshape(-1, length)


def log_probabilities(model: Any, window: np.ndarray, meter: Meter | None = None) -> np.ndarray:
    """Of each token after the first."""
    events = Engine(model).run(
        window.tolist(), Settings(model.effort, 0, prompt_logits=True), meter
    )
    logits = np.concatenate([event.logits for event in events if isinstance(event, PromptLogits)])
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def compare(truth: np.ndarray, ours: np.ndarray, window: np.ndarray) -> tuple[float, float, float]:
    """A window's mean KL divergence, top-1 agreement and negative log-likelihood."""
    kl = np.einsum("tv,tv->t", np.exp(truth), truth - ours).mean()
    top1 = (truth.argmax(axis=1) == ours.argmax(axis=1)).mean()
    return float(kl), float(top1), -float(ours[np.arange(len(ours)), window[1:]].mean())


def reply_speed(model: Any, window: np.ndarray) -> float:
    """Tokens per second of a greedy reply to the text's first token."""
    times = [time.perf_counter()]
    with contextlib.closing(
        Engine(model, context=model.context).run(
            window[:1].tolist(), Settings(model.effort, TIMED_TOKENS)
        )
    ) as events:
        for _ in (event for event in events if isinstance(event, Sampled)):
            times.append(time.perf_counter())
            if times[-1] - times[0] > TIMED_SECONDS:
                break
    return 1 / float(np.median(np.diff(times)))


@dataclasses.dataclass(frozen=True)
class Judge:
    """Scores models against the source, which comes first. Its predictions wait in `folder`."""

    windows: np.ndarray
    folder: Path
    advanced: Callable[[str], None]

    def score(self, model: Any, method: str, setting: Any) -> Measurement:
        meter = Meter()
        results, label = [], _LABELS.get(method, "{}").format(setting)
        for number, window in enumerate(self.windows):
            ours, saved = log_probabilities(model, window, meter), self.folder / f"{number}.npy"
            if method == "source":
                np.save(saved, ours)
            results.append(compare(np.load(saved), ours, window))
            self.advanced(f"{label}: window {number + 1}/{len(self.windows)}")
        kl, top1, loss = np.mean(results, axis=0).tolist()
        layers, head = meter.totals(), meter.totals(head=True)
        return Measurement(
            method,
            setting,
            kl,
            top1,
            perplexity=math.exp(min(loss, 700)),
            bits_read=8 * layers.bytes_read / layers.weights,
            share_read=meter.share,
            bits_resident=8 * layers.bytes_resident / layers.weights,
            head_bits_read=8 * head.bytes_read / head.weights if head.weights else None,
            head_bits_resident=8 * head.bytes_resident / head.weights if head.weights else None,
        )


def evaluate(
    store: Store,
    source: Checkpoint,
    windows: np.ndarray,
    efforts: Sequence[float],
    peers: Sequence[int],
    *,
    ranks: int | None,
    backend: str,
    threads: int | None,
    progress: Progress,
) -> Iterator[Measurement]:
    """One model is in memory at a time."""

    def advanced(what: str) -> None:
        progress.advance(1)
        progress.say(f"{what}, ETA {time_text(progress.step(1)[1])}")

    runs = 1 + len(efforts) + len(peers)
    with tempfile.TemporaryDirectory() as scratch, progress.working(runs * len(windows), "window"):
        files.check_room((Path(scratch), 4 * windows.size * source.config["vocab_size"]))
        judge = Judge(windows, Path(scratch), advanced)
        yield judge.score(dense.unchanged(source), "source", None)
        model = loading.load_buckets(store, ranks, backend, threads)
        model.warm_up(progress.say)
        for model.effort in efforts:
            score = judge.score(model, "buckets", model.effort)
            yield dataclasses.replace(score, tokens_per_second=reply_speed(model, windows[0]))
        del model
        for bits in peers:
            mx.clear_cache()
            yield judge.score(dense.quantized(source, bits), "mlx", bits)
