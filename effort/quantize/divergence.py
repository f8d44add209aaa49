"""KL divergence of quantized models from their reference, a layer at a time.

    reference, windows = open_model("org/name"), text.held_out(tokenizer, 768, context)
    for verdict in judge(reference, [open_model("fit"), open_model("name-Q4_K_M.gguf")], windows):
        print(verdict.kl, verdict.kl_error, verdict.top1)

Weights are decoded and multiplied in fp32, so that a figure is the file's and no kernel's. The
fit's 8-bit matmul would not do: its own error is as large as a good 6-bit file's.
"""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import mlx.core as mx
import numpy as np

from effort import store
from effort.backends.cpu.decoder import decode
from effort.checkpoint import Checkpoint, open_checkpoint
from effort.checkpoint.weights import Weight
from effort.errors import EffortError
from effort.families import layout
from effort.families.layout import Slot
from effort.io import files, sources
from effort.io.arrays import to_float32
from effort.io.folders import PathLike
from effort.quantize.arrays import Array, evaluated, floats, in_mlx, joined, library
from effort.quantize.layers import Batch, Stack, Stages, by_expert
from effort.store import Store

BATCH_TOKENS = 2048  # a matrix is decoded once for each batch
BAND_WEIGHTS = 1 << 24  # of a matrix, in fp32 at once
MOST_LOGITS = 1 << 25  # at once
RUN_TOKENS = 32  # neighbouring tokens err together, so a run of them counts as one sample


@dataclass(frozen=True)
class Verdict:
    """How a model's next-token predictions compare with the reference's, over all the windows."""

    kl: float  # the mean for a token, in nats
    kl_error: float  # its standard error
    top1: float  # the share of tokens at which both rank the same token first
    perplexity: float
    window_kls: tuple[float, ...]


@dataclass(frozen=True)
class Streamed:
    """A model as it is judged. `checkpoint` gives its config, embeddings, norms and biases."""

    checkpoint: Checkpoint
    matmul: Callable[[Slot, Array], Array]  # fp32 `x @ W.T`, for the head too


Model = Checkpoint | Store | Streamed


def open_model(name: PathLike, revision: str | None = None) -> Checkpoint | Store:
    """A bucket folder, an MLX folder, a GGUF file or a plain checkpoint, by path or Hub name."""
    is_gguf = sources.is_gguf(files.expand(name))
    folder, index = (sources.locate(name), None) if is_gguf else store.locate(name, revision)
    return store.open_index(folder, index) if index else open_checkpoint(folder).fetched()


def judge(
    reference: Model,
    candidates: Sequence[Model],
    windows: np.ndarray,
    scratch: Path | None = None,
    advanced: Callable[[], None] | None = None,
    device: mx.DeviceType = mx.cpu,
) -> list[Verdict]:
    """Each candidate's verdict on `windows[count, tokens]`. No model is ever whole in memory.

    The reference runs once, and its predictions wait in a temporary folder inside `scratch`, at 4
    bytes for each token and each entry of the vocabulary. `advanced` is called after each layer
    and each head: `(1 + len(candidates)) * (layers + 1)` times. The layers run on `device`.
    """
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        against = Judge(reference, windows, Path(folder), advanced, device)
        return [against.verdict(candidate) for candidate in candidates]


class Judge:
    """Compares models with one reference, whose predictions are cached in `folder`.

    A folder that already holds predictions must hold those of this reference on these windows.
    """

    def __init__(
        self,
        reference: Model,
        windows: np.ndarray,
        folder: Path,
        advanced: Callable[[], None] | None = None,
        device: mx.DeviceType = mx.cpu,
    ) -> None:
        self._device = device
        self.windows, self._folder, self._advanced = windows, folder, advanced or (lambda: None)
        self._path, model = folder / "log_probabilities.f32", streamed(reference)
        self._vocabulary = model.checkpoint.config["vocab_size"]
        if windows.max() >= self._vocabulary:
            raise EffortError(f"the text has token {windows.max()}, for which the model has no row")
        if not self._path.exists():
            files.check_room((folder, 4 * windows.size * self._vocabulary))
            with files.AtomicFile(self._path) as out:
                for chunk in self._predictions(model):
                    out.write(chunk.data)

    def verdict(self, model: Model | None = None) -> Verdict:
        """Without a model, the reference's own, which gives its perplexity."""
        if model is None:
            return self.compare(self._cached())
        model = streamed(model)
        if (size := model.checkpoint.config["vocab_size"]) != self._vocabulary:
            raise EffortError(
                f"{model.checkpoint.folder.label} has a vocabulary of {size} tokens, "
                f"and the reference one of {self._vocabulary}"
            )
        return self.compare(self._predictions(model))

    def _cached(self) -> Iterator[np.ndarray]:
        step = max(MOST_LOGITS // self._vocabulary, 1) * self._vocabulary
        with self._path.open("rb") as file:
            while (chunk := np.fromfile(file, np.float32, step)).size:
                yield chunk.reshape(-1, self._vocabulary)

    def compare(self, predictions: Iterable[np.ndarray]) -> Verdict:
        """The verdict on log-probabilities `[tokens, vocabulary]` that come in chunks, in order."""
        targets, done = self.windows[:, 1:].ravel(), 0
        kl, top1, loss = np.empty((3, len(targets)))
        with self._path.open("rb") as file:
            for ours in predictions:
                truth = np.fromfile(file, np.float32, ours.size).reshape(ours.shape)
                these, done = slice(done, done + len(ours)), done + len(ours)
                kl[these] = (np.exp(truth) * (truth - ours)).sum(axis=1)
                top1[these] = truth.argmax(axis=1) == ours.argmax(axis=1)
                loss[these] = -ours[np.arange(len(ours)), targets[these]]
        return Verdict(
            kl=max(float(kl.mean()), 0.0),
            kl_error=_standard_error(kl),
            top1=float(top1.mean()),
            perplexity=math.exp(min(loss.mean(), 700)),
            window_kls=tuple(kl.reshape(len(self.windows), -1).mean(axis=1).tolist()),
        )

    def _predictions(self, model: Streamed) -> Iterator[np.ndarray]:
        """Log-probabilities `[tokens, vocabulary]` of all but each window's first, in chunks."""

        def hook(stack: Stack, x: mx.array, experts: np.ndarray) -> mx.array:
            vectors = np.asarray(x) if self._device == mx.cpu else x
            return in_mlx(by_expert(stack, vectors, experts, model.matmul))

        stages, inputs = Stages(model.checkpoint, self._device, self._folder), self.windows[:, :-1]
        step = max(BATCH_TOKENS // inputs.shape[1], 1)
        batches = [Batch(inputs[n : n + step]) for n in range(0, len(inputs), step)]
        for layer in range(stages.layers):
            for batch in batches:
                stages.advance(layer, batch, hook)
            self._advanced()
        for batch in batches:
            for chunk in _chunks(batch, max(MOST_LOGITS // self._vocabulary, 1)):
                logits = np.array(stages.run(stages.layers, chunk, chunk.hidden, hook))
                if not np.isfinite(logits).all():
                    label = model.checkpoint.folder.label
                    raise EffortError(f"{label} gives logits that are not finite")
                yield log_softmax(logits.reshape(-1, self._vocabulary))
        mx.clear_cache()
        self._advanced()


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Of each row, in place."""
    logits -= logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return logits


def _chunks(batch: Batch, tokens: int) -> Iterator[Batch]:
    """The last layer's output, cut up for the head, which takes each token by itself."""
    hidden = np.asarray(batch.hidden)  # `[..., windows, tokens, width]`
    for window in range(len(batch.tokens)):
        for start in range(0, batch.tokens.shape[1], tokens):
            cut = slice(window, window + 1), slice(start, start + tokens)
            part = mx.array(hidden[..., cut[0], cut[1], :])
            yield replace(batch, tokens=batch.tokens[cut], hidden=part)


def _standard_error(values: np.ndarray) -> float:
    if len(values) < 2:
        return 0.0
    means = [run.mean() for run in np.array_split(values, max(len(values) // RUN_TOKENS, 2))]
    return float(np.std(means, ddof=1) / math.sqrt(len(means)))


def streamed(model: Model) -> Streamed:
    """With every matrix decoded to fp32, a band of rows at a time."""
    if isinstance(model, Streamed):
        return model
    if isinstance(model, Checkpoint):
        return Streamed(model, lambda slot, x: matmul(x, checkpoint_bands(model, slot)))
    dense = {s.name: Weight(s.name, model.tensors[s.name]) for s in model.slots if not s.bucketed}
    checkpoint = Checkpoint(model.folder, list(model.shards), model.config, dense, [])

    def bands(slot: Slot) -> Iterator[np.ndarray]:
        is_bucketed = slot in model.formats  # all are, but for a dense head
        return _bucket_bands(model, slot) if is_bucketed else checkpoint_bands(checkpoint, slot)

    return Streamed(checkpoint, lambda slot, x: matmul(x, bands(slot)))


def matmul(x: Array, bands: Iterable[np.ndarray]) -> Array:
    """`x @ W.T` in fp32, from the bands of rows of `W`."""
    widened = to_float32 if library(x) is np else floats
    return joined([evaluated(x @ widened(band).T) for band in bands], axis=1)


def checkpoint_bands(checkpoint: Checkpoint, slot: Slot) -> Iterator[np.ndarray]:
    """A matrix's rows in bands, in the type that they are stored in or decode to."""
    weights, name = checkpoint.weights, slot.name
    if name == layout.HEAD_MATRIX:
        name = layout.HEAD if layout.HEAD in weights else layout.EMBEDDINGS
    weight, step = weights[name], max(BAND_WEIGHTS // slot.shape[1], 1)
    if weight.interleaved_heads or step >= slot.shape[0]:
        yield weight.read()
    else:
        yield from (weight.rows(n, n + step).read() for n in range(0, slot.shape[0], step))


def _bucket_bands(opened: Store, slot: Slot) -> Iterator[np.ndarray]:
    matrix = opened.matrix(slot)
    step = max(BAND_WEIGHTS // matrix.inputs // matrix.format.size, 1) * matrix.format.size
    for start in range(0, matrix.outputs, step):
        if step >= matrix.outputs or (band := matrix.band(start, start + step)) is None:
            yield decode(matrix)
            return
        yield decode(band)
