"""`evaluate`: how far the predictions of quantized models are from those of their reference."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from effort.backends import Multiplier, choose_multiplier
from effort.checkpoint import Checkpoint, precision
from effort.errors import EffortError
from effort.families import companions, layout
from effort.families.layout import Slot
from effort.formats import selection
from effort.formats.base import check_count
from effort.io import files
from effort.io.folders import PathLike
from effort.io.progress import Progress, time_text
from effort.quality.subjects import Subject, open_reference, open_subject
from effort.quantize import text as texts
from effort.quantize.divergence import Judge, Streamed, Verdict, log_softmax, streamed
from effort.runtime import device, loading, memory
from effort.runtime.engine import Engine, Sampled, Settings
from effort.runtime.matrices import check_ranks
from effort.runtime.model import dense
from effort.runtime.model.layers import BucketLinear, Dial
from effort.runtime.model.meter import Cost, Meter
from effort.runtime.model.route import Feed
from effort.store import Store
from effort.text.tokenizer import load_tokenizer

EFFORTS, MLX_BITS = (1.0, 0.7, 0.5, 0.3), (8, 6, 4, 3)  # beside a bucket folder
TIMED_TOKENS, TIMED_SECONDS = 64, 3.0  # a speed is from whichever ends first


@dataclass(frozen=True)
class Measurement:
    """One row of the table. Bits are per weight of the layers' matrices, or of a quantized head."""

    model: str  # as it was named
    format: str
    method: str  # "source", "file", "buckets", or "mlx" for the source rounded as MLX would
    setting: float | None  # the effort, or MLX's bits
    size: int | None  # the bytes of its weights' files
    kl: float
    kl_error: float  # the standard error
    top1: float
    perplexity: float
    bits_read: float  # for each token
    bits_resident: float  # held in memory
    share_read: float = 1.0
    head_bits_read: float | None = None
    head_bits_resident: float | None = None
    tokens_per_second: float | None = None  # of a bucket folder that fits in memory

    @property
    def label(self) -> str:
        if self.method == "mlx":
            return f"MLX {self.setting}-bit, simulated"
        suffix = {"source": " (reference)", "buckets": f", effort {self.setting or 1:g}"}
        return self.model + suffix.get(self.method, "")


@dataclass(frozen=True)
class Evaluation:
    """The reference's row comes first in `results`."""

    windows: int
    window_tokens: int
    results: list[Measurement]


def evaluate(
    model: PathLike | Sequence[PathLike],
    reference: PathLike | None = None,
    *,
    text: PathLike | None = None,
    windows: int = 8,
    window_tokens: int | None = None,
    efforts: Sequence[float] | None = None,
    mlx_bits: Sequence[int] | None = None,
    ranks: int | None = None,
    backend: str = "auto",
    threads: int | None = None,
    revision: str | None = None,
    quiet: bool = False,
) -> Evaluation:
    """Measure KL divergence, top-1 agreement and perplexity, as `effort evaluate` does.

    `model` is one or several bucket folders, MLX folders, GGUF files or checkpoints, each a path or
    a Hub name. `reference` is the checkpoint to compare them with: by default the one they record.
    The first `windows` of `window_tokens` tokens (512) are read from the UTF-8 file `text`, or from
    the built-in text. A bucket folder runs at each of `efforts`, with `ranks`, `backend` and
    `threads` as in `load`. `mlx_bits` adds rows for the reference as MLX would round it. No model
    has to fit in memory.
    """
    names = [model] if isinstance(model, str | os.PathLike) else list(model)
    _check(names, efforts, mlx_bits, ranks, threads)
    words, progress = None if text is None else files.read_text(files.expand(text)), Progress(quiet)
    subjects = [open_subject(name, revision) for name in names]
    has_buckets = any(isinstance(subject.model, Store) for subject in subjects)
    if not has_buckets and (efforts is not None or ranks is not None):
        raise EffortError("--efforts and --ranks are for bucket folders, and no model is one")
    efforts = efforts or EFFORTS
    mlx_bits = MLX_BITS * has_buckets if mlx_bits is None else mlx_bits
    source = open_reference(reference, subjects)
    tokens = _windows([source, *subjects], words, windows, window_tokens)
    progress.say(f"reference: {source.name}")

    def rows(judge: Judge) -> Iterator[Measurement]:
        yield _of_file(source, "source", judge.verdict())
        for subject in subjects:
            if isinstance(subject.model, Store):
                yield from _of_buckets(judge, subject, efforts, ranks, backend, threads, progress)
            else:
                yield _of_file(subject, "file", judge.verdict(subject.model))
        yield from (_as_mlx_rounds(judge, source, bits) for bits in mlx_bits)

    runs = 1 + sum(len(efforts) if isinstance(s.model, Store) else 1 for s in subjects)
    steps, results = source.model.config["num_hidden_layers"] + 1, []
    total = (runs + len(mlx_bits)) * steps
    with tempfile.TemporaryDirectory() as scratch, progress.working(total, "layer"):
        for row in rows(Judge(source.model, tokens, Path(scratch), lambda: progress.advance(1))):
            results.append(row)
            progress.say(f"{row.label}: KL {row.kl:.4f}, ETA {time_text(progress.step(steps)[1])}")
    return Evaluation(len(tokens), tokens.shape[1], results)


def _check(
    names: Sequence[PathLike],
    efforts: Sequence[float] | None,
    mlx_bits: Sequence[int] | None,
    ranks: int | None,
    threads: int | None,
) -> None:
    if not names:
        raise EffortError("there is no model to evaluate")
    for effort in efforts or ():
        selection.check_effort(effort)
    for bits in mlx_bits or ():
        if type(bits) is not int or bits not in (2, 3, 4, 5, 6, 8):
            raise EffortError(f"MLX quantizes to 2, 3, 4, 5, 6 or 8 bits, not {bits!r}")
    check_ranks(ranks)
    loading.check_threads(threads)


def _windows(
    subjects: Sequence[Subject], text: str | None, count: int, length: int | None
) -> np.ndarray:
    """By the first subject's context, and the first tokenizer that any of them has."""
    models = [subject.model for subject in subjects]
    owner = next((m for m in models if companions.has_tokenizer(m.folder)), models[0])
    tokenizer = load_tokenizer(owner.folder, owner.config)
    context = models[0].config["max_position_embeddings"] or 1 << 20
    count = check_count(count, 1, 1 << 20, "--windows")
    length = min(texts.WINDOW, context) if length is None else length
    length = check_count(length, 2, context, "--window-tokens")
    if text is None:
        return texts.held_out(tokenizer, count * length, context, length)
    return token_windows(tokenizer, text, count, length)


def token_windows(tokenizer: Any, text: str, count: int, length: int) -> np.ndarray:
    """The text's first `count` whole windows, or all of it as one if it is shorter than one."""
    opening = texts.prompt_opening(tokenizer)
    body = length - len(opening)
    tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)[: count * body]
    if len(opening + tokens) < 2:
        raise EffortError("the text is too short: it needs at least two tokens")
    body = min(body, len(tokens))
    starts = range(0, len(tokens) - body + 1, body)
    return np.array([opening + tokens[start : start + body] for start in starts])


def _row(subject: Subject, method: str, verdict: Verdict, **fields: Any) -> Measurement:
    known = {key: getattr(verdict, key) for key in ("kl", "kl_error", "top1", "perplexity")}
    known |= {"format": subject.format, "setting": None, "size": subject.size}
    return Measurement(model=subject.name, method=method, **known | fields)


def _of_file(subject: Subject, method: str, verdict: Verdict) -> Measurement:
    checkpoint = subject.model
    assert isinstance(checkpoint, Checkpoint)
    weights = checkpoint.weights
    stored = weights[layout.matrices(checkpoint.config)[0].name].tensor.spec.dtype
    bits = checkpoint.precision.bits if checkpoint.precision else 8.0 * stored.itemsize
    head = precision.measure("", [weights.get(layout.HEAD) or weights[layout.EMBEDDINGS]])
    of_head = dict.fromkeys(("head_bits_read", "head_bits_resident"), head and head.bits)
    return _row(subject, method, verdict, bits_read=bits, bits_resident=bits, **of_head)


def _as_mlx_rounds(judge: Judge, source: Subject, bits: int) -> Measurement:
    """The layers' matrices as `mlx_lm convert -q` would quantize them. The head stays as it is."""
    plain, meter = streamed(source.model), Meter()

    def matmul(slot: Slot, x: np.ndarray) -> np.ndarray:
        if slot.name == layout.HEAD_MATRIX:
            return plain.matmul(slot, x)
        matrix, size = dense.through_mlx(plain.checkpoint.weights[slot.name], bits)
        meter.count(len(x), len(x), Cost(math.prod(slot.shape), 1, size, 0, size))
        return x @ np.asarray(matrix()).T

    verdict = judge.verdict(replace(plain, matmul=matmul))
    described = {"format": f"MLX {bits}-bit", "setting": bits, "size": None}
    return _row(source, "mlx", verdict, **described, **bits_of(meter))


def _of_buckets(
    judge: Judge,
    subject: Subject,
    efforts: Sequence[float],
    ranks: int | None,
    backend: str,
    threads: int | None,
    progress: Progress,
) -> Iterator[Measurement]:
    """Through the runtime's own kernels. It is loaded if it fits in memory, to time it too."""
    opened = subject.model
    assert isinstance(opened, Store)
    row = functools.partial(_row, subject, "buckets")
    if memory.shortage(opened, ranks):
        multiplier = choose_multiplier(backend, progress.warn, threads, opened.formats.values())
        for effort in efforts:
            meter = Meter()
            verdict = judge.verdict(_one_matrix_at_a_time(opened, multiplier, effort, ranks, meter))
            yield row(verdict, setting=effort, **bits_of(meter))
        return
    model = loading.load_buckets(opened, ranks, backend, threads)
    model.warm_up(progress.say)
    for model.effort in efforts:
        meter = Meter()
        verdict = judge.compare(log_probabilities(model, each, meter) for each in judge.windows)
        speed = decode_speed(model, judge.windows[0])
        progress.advance(opened.config["num_hidden_layers"] + 1)
        yield row(verdict, setting=model.effort, tokens_per_second=speed, **bits_of(meter))


def _one_matrix_at_a_time(
    opened: Store, multiplier: Multiplier, effort: float, ranks: int | None, meter: Meter
) -> Streamed:
    decoded, default = streamed(opened), mx.default_device()

    def matmul(slot: Slot, x: np.ndarray) -> np.ndarray:
        if slot not in opened.formats:  # a dense head
            return decoded.matmul(slot, x)
        with mx.stream(default):
            projection = loading.project(opened, multiplier, ranks, [slot])
            y = np.array(BucketLinear(projection, Dial(effort, meter))(x))
            meter.totals()  # a count that is left lazy would keep the matrix in memory
            return y

    return replace(decoded, matmul=matmul)


def bits_of(meter: Meter) -> dict[str, float]:
    """The fields of a `Measurement` that say what the matmuls read."""
    found = {"share_read": meter.share}
    for prefix, totals in (("", meter.totals()), ("head_", meter.totals(head=True))):
        if totals.weights:
            found[f"{prefix}bits_read"] = 8 * totals.bytes_read / totals.weights
            found[f"{prefix}bits_resident"] = 8 * totals.bytes_resident / totals.weights
    return found


def log_probabilities(model: Any, window: np.ndarray, meter: Meter | None = None) -> np.ndarray:
    """A loaded model's predictions `[tokens, vocabulary]` of each token after the first."""
    with device.generating(model):
        feed = Feed(mx.array(window[None, :-1].tolist()), model.route.new_cache(), meter)
        return log_softmax(np.array(model.route.prefill(feed, model.effort, logits=True)))


def decode_speed(model: Any, window: np.ndarray) -> float:
    """Tokens per second of greedy decoding from the window's first token."""
    times, engine = [time.perf_counter()], Engine(model, context=model.context)
    events = engine.run(window[:1].tolist(), Settings(model.effort, TIMED_TOKENS))
    with contextlib.closing(events):
        for _ in (event for event in events if isinstance(event, Sampled)):
            times.append(time.perf_counter())
            if times[-1] - times[0] > TIMED_SECONDS:
                break
    return 1 / float(np.median(np.diff(times)))
