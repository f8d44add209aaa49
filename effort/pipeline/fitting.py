"""A fit: one calibration, coded into any number of sizes and formats, and then measured."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from effort.backends import Encoder
from effort.checkpoint import Checkpoint
from effort.errors import EffortError
from effort.families import companions
from effort.io import files
from effort.io.progress import Progress, time_text
from effort.io.tensorfile import Digest
from effort.pipeline import fit_timing, resume, sizes, standard
from effort.pipeline.bucket_fit import BucketFit
from effort.pipeline.bucket_folder import TokenizerCheck
from effort.pipeline.driver import Writer, drive
from effort.pipeline.sizes import Sizes
from effort.pipeline.standard import STANDARDS, Standard, StandardFit
from effort.quantize import divergence, text
from effort.quantize.arithmetic import PlainArithmetic, arithmetic_for
from effort.quantize.divergence import Verdict
from effort.quantize.fit import Fit, Record, Result, Target
from effort.text.tokenizer import load_tokenizer

JUDGED_TOKENS = 576


@dataclass(frozen=True)
class Request:
    """A place, and the fit that it gets: its size in bits or in memory, and its format."""

    out: Path
    bits: float | None = None
    memory: int | str | None = None
    context: int | None = None
    format: str | Standard = "buckets"


class FitWriter(Writer, Protocol):
    target: Target
    bits: float
    is_finished: bool  # by an earlier run

    def records(self, layer: int) -> dict[str, Record]:
        """Of a finished layer's matrices, by name."""

    def begin(self) -> None:
        """The target's types have been chosen."""

    def put(self, result: Result) -> None: ...

    def finish(self, stage: int) -> None:
        """Make a stage's matrices last through a kill."""

    def complete(self) -> Path:
        """All is written: where the model can be opened."""

    def describe(self, verdict: Verdict, method: str) -> int:
        """Take note of the measured quality, and return the bytes on disk."""


def run(
    checkpoint: Checkpoint,
    requests: Sequence[Request],
    encoder: Encoder,
    progress: Progress,
    check_tokenizer: TokenizerCheck,
    *,
    calibration: Path | Sequence[Any] | None = None,
    tokens: int | None = None,
    force: bool = False,
    dry_run: bool = False,
) -> list[Path]:
    """For each request, what a runtime is pointed to: an index, a folder or a file."""
    if not checkpoint.weights and not dry_run:  # only a pickle itself says what it holds
        checkpoint = checkpoint.fetched()
    model, folder, config = Sizes.of(checkpoint.config), checkpoint.folder, checkpoint.config
    rooms = [_memory(model, request, progress) for request in requests]
    if not companions.has_tokenizer(folder):
        raise EffortError(f"{folder.label} has no tokenizer, and a fit must read a text")
    tokenizer, context = load_tokenizer(folder, config), config["max_position_embeddings"]
    wanted = tokens or model.calibration_tokens
    windows = text.windows(calibration, tokenizer, wanted, context, progress.warn)
    held_out = text.held_out(tokenizer, min(JUDGED_TOKENS, wanted // 4), context)
    if (largest := max(windows.max(), held_out.max())) >= config["vocab_size"]:
        raise EffortError(f"the tokenizer gives token {largest}, which the model lacks")
    used = resume.Calibration(Digest(windows.tobytes()).hexdigest(), windows.size)
    named = calibration.name if isinstance(calibration, Path) else "FILE"
    flags = ["--calibration", named] * (calibration is not None)
    flags += ["--calibration-tokens", str(tokens)] * (tokens is not None)

    def writer(request: Request, memory: int | None) -> FitWriter:
        if request.format == "buckets":
            budget = model.budget(request.bits, memory, _named(request))
            return BucketFit(checkpoint, request.out, budget, used, encoder, check_tokenizer, force)
        kind = STANDARDS[request.format] if isinstance(request.format, str) else request.format
        size = memory or int((request.bits or 0) * standard.parameters(checkpoint) / 8)
        given = ["--bits", f"{request.bits:g}"] if memory is None else ["--memory", str(memory)]
        return StandardFit(checkpoint, request.out, kind, size, used, given + flags, force)

    writers = [writer(request, memory) for request, memory in zip(requests, rooms, strict=True)]
    label = calibration if isinstance(calibration, Path) else "your texts"
    label = "the built-in text" if calibration is None else label
    on_gpu = all(writer.target.codebook.takes_mlx for writer in writers)
    backend = "cpu" if encoder.name.startswith("metal") and not on_gpu else encoder.name
    method = Fitting(
        writers, model, windows, held_out, str(label), arithmetic_for(backend, encoder)
    )
    return drive(checkpoint, method, progress, dry_run=dry_run)


def _named(request: Request) -> str:
    return "this machine's room beside the context" if request.memory == "auto" else "--memory"


def _memory(model: Sizes, request: Request, progress: Progress) -> int | None:
    if request.memory != "auto":
        return None if request.memory is None else files.parse_size(request.memory, "--memory")
    context = request.context or sizes.DEFAULT_CONTEXT
    context = min(context, model.config["max_position_embeddings"] or context)
    memory = sizes.memory_here(model.config, context)
    what = f"this machine's room beside a context of {context} tokens"
    progress.say(f"memory: {what} is {files.size_text(max(memory, 0))}")
    return memory


@dataclass
class Fitting:
    writers: list[FitWriter]
    sizes: Sizes
    windows: np.ndarray
    held_out: np.ndarray
    text_name: str
    arithmetic: PlainArithmetic
    verb = "fitted"

    def plan(self, progress: Progress) -> float:
        progress.say(f"calibration: {self.windows.size} tokens of {self.text_name}")
        targets, tokens = [w.target for w in self.writers], (self.windows, self.held_out)
        self._times = fit_timing.estimate(
            self.sizes, targets, *tokens, None if progress.quiet else self.arithmetic
        )
        return self._times.total

    def run(self, checkpoint: Checkpoint, kept: set[int], progress: Progress) -> None:
        writers, times = {w.target: w for w in self.writers if not w.is_finished}, self._times
        count, scratch = checkpoint.config["num_hidden_layers"], self.writers[0].folder
        fit = Fit(checkpoint, self.windows, list(writers), self.arithmetic, scratch)
        progress.say("measuring how sensitive each matrix is")
        with progress.working(3 * (count + 1), "step"):
            fit.allocate(lambda: progress.advance(1))
        for writer in writers.values():
            writer.begin()

        kls: dict[Target, dict[str, float]] = {target: {} for target in writers}
        todo = [stage for stage in range(count + 1) if stage not in kept]
        shares = [times.replays[n] if n in kept else times.stages[n] for n in range(count + 1)]
        with progress.working(len(todo), "layer", sum(shares) + times.judging):
            for stage in range(count + 1):
                if stage in kept:
                    records = {target: writer.records(stage) for target, writer in writers.items()}
                    fit.replay(stage, records)
                    for target, its in records.items():
                        kls[target] |= {name: record.kl for name, record in its.items()}
                    progress.step(shares[stage])
                    continue
                summaries = {target: Summary() for target in writers}
                for result in fit.stage(stage):
                    writers[result.target].put(result)
                    summaries[result.target].add(result)
                    kls[result.target][result.slot.name] = result.record.kl
                for writer in writers.values():
                    writer.finish(stage)
                progress.advance(1)
                took, left = progress.step(shares[stage])
                name = f"layer {stage + 1}/{count}" if stage < count else "head"
                summary = "; ".join(map(str, summaries.values()))
                progress.say(f"{name}: {summary}, in {time_text(took)}, ETA {time_text(left)}")
        del fit
        self._judge(checkpoint, list(writers.values()), kls, progress)

    def _judge(
        self,
        checkpoint: Checkpoint,
        writers: list[FitWriter],
        kls: dict[Target, dict[str, float]],
        progress: Progress,
    ) -> None:
        models = [divergence.open_model(writer.complete()) for writer in writers]
        steps = (1 + len(models)) * (checkpoint.config["num_hidden_layers"] + 1)
        with progress.working(steps, "layer"):
            given = self.held_out, self.writers[0].folder, lambda: progress.advance(1)
            verdicts = divergence.judge(checkpoint, models, *given, self.arithmetic.device)
        tokens = f"{self.held_out.size} tokens of effort's held-out prose, code and chat"
        method = (
            f"Measured on {tokens}, which the fit did not see, with the weights decoded to fp32."
        )
        for writer, verdict in zip(writers, verdicts, strict=True):
            size = files.size_text(writer.describe(verdict, method))
            progress.say(
                f"result: KL {verdict.kl:.3g} +- {verdict.kl_error:.1g} from the source, top-1 "
                f"agreement {verdict.top1:.1%}, {size} on disk, at {writer.bits:.2f} bits"
            )
            if verdict.kl > poor_kl(writer.bits):
                its = kls[writer.target]
                progress.warn(
                    f"this fit is poor: its KL is {verdict.kl:.3g}, and {writer.bits:.2f} bits "
                    f"should give under {poor_kl(writer.bits):.2g}. "
                    f"The worst matrix is {max(its, key=its.__getitem__)}"
                )


def poor_kl(bits: float) -> float:
    """Several times what the most fragile small models reach. Each bit quarters a squared error."""
    return 0.4 * 4 ** (4.4 - bits) + 0.003


class Summary:
    """A stage's bits and error, in one target."""

    def __init__(self) -> None:
        self._weights = self._bytes = self._squares = 0.0

    def add(self, result: Result) -> None:
        weights = math.prod(result.slot.shape)
        self._weights += weights
        self._bytes += result.record.size
        self._squares += weights * result.error**2

    def __str__(self) -> str:
        weights = max(self._weights, 1)
        return f"{8 * self._bytes / weights:.2f} bits, error {(self._squares / weights) ** 0.5:.1%}"
