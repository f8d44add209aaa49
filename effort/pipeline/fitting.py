"""A fit from start to end: its plan, resuming it, and its shards."""

from __future__ import annotations

import contextlib
import json
import math
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from effort.backends import Encoder
from effort.checkpoint import Checkpoint
from effort.errors import EffortError, NonFiniteError
from effort.families import companions
from effort.families.layout import Slot
from effort.formats import Fitted, Format, Matrix
from effort.io import files, tensorfile
from effort.io.arrays import Spec
from effort.io.progress import Progress, time_text
from effort.io.tensorfile import Digest, Header, Writer
from effort.pipeline import Conversion, TokenizerCheck, plan, resume, sizes, stream
from effort.pipeline.plan import Output
from effort.pipeline.sizes import Sizes
from effort.quantize import text
from effort.quantize.arithmetic import arithmetic_for
from effort.quantize.fit import Fit, Result
from effort.text.tokenizer import load_tokenizer

_SHIFTS = "shifts"  # in a shard's header: what a resumed fit needs to know of its matrices


@dataclass(frozen=True)
class Request:
    """A folder, and the size of the fit that it gets: in bits, or in memory."""

    out: Path
    bits: float | None = None
    memory: int | str | None = None
    context: int | None = None


@dataclass(frozen=True)
class FitOutput(Output):
    """Its matrices' shapes are known only once they are fitted."""

    budget: int  # bytes of matrices
    weights: int
    calibration: str  # a checksum of the tokens
    tokens: int

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "format": Fitted.name,
            "bits": round(self.bits, 4),
            "budget": self.budget,
            "calibration": self.calibration,
            "calibration_tokens": self.tokens,
            "encoder_revision": Fitted.revision,
        }

    @property
    def bits(self) -> float:
        return 8 * self.budget / self.weights

    @property
    def ranked(self) -> dict[str, int]:
        return {}

    def shard_size(self, layer: int) -> int:
        """If all the layers had the same bits."""
        weights = sum(math.prod(slot.shape) for slot in self.slots(layer) if slot.bucketed)
        return super().shard_size(layer) + int(weights * self.bits / 8)

    def expects(self, header: Header, layer: int) -> bool:
        plain = {key: value for key, value in header.metadata.items() if key != _SHIFTS}
        same_tensors = header.tensors.keys() == self.specs(layer).keys()
        return _SHIFTS in header.metadata and same_tensors and self.has_metadata(plain)

    def matrices_in(self, shards: Mapping[int, Header]) -> dict[Slot, Format]:
        depths = {slot: shards[slot.layer].tensors[f"{slot.name}.depths"] for slot in self.matrices}
        return {slot: Fitted.of_depths(tensor.read()) for slot, tensor in depths.items()}


def run(
    checkpoint: Checkpoint,
    requests: Sequence[Request],
    encoder: Encoder,
    progress: Progress,
    check_tokenizer: TokenizerCheck,
    *,
    calibration: Path | None = None,
    tokens: int | None = None,
    force: bool = False,
    dry_run: bool = False,
) -> list[Path]:
    """Each request's index. Several sizes, each in its own folder, share most of the work."""
    if not checkpoint.weights and not dry_run:  # only a pickle itself says what it holds
        checkpoint = checkpoint.fetched()
    model = Sizes.of(checkpoint.config)
    budgets = [_budget(model, request, progress) for request in requests]
    windows = _windows(checkpoint, calibration, tokens or model.calibration_tokens, progress)
    described = model.weights, Digest(windows.tobytes()).hexdigest(), windows.size

    conversions = []
    for request, budget in zip(requests, budgets, strict=True):
        target = FitOutput(request.out, checkpoint.config, Fitted(), False, budget, *described)
        conversions.append(Conversion(checkpoint, [target], progress, check_tokenizer, None, force))
        _check_earlier_fit(target, force)
        progress.say(
            f"size: {target.bits:.2f} bits per weight, {files.size_text(model.dense + budget)} in "
            f"memory, and {files.size_text(model.embeddings)} of embeddings that stay on the disk"
        )
    progress.say(f"calibration: {windows.size} tokens of {calibration or 'the built-in text'}")
    if not progress.quiet:
        progress.say(f"time: roughly {time_text(model.seconds(windows.size))}")
    if dry_run:
        progress.say("dry run: nothing was written")
        return []

    with contextlib.ExitStack() as stack:
        surveys = [stack.enter_context(each.writing())[0] for each in conversions]
        _fit(conversions[0].checkpoint, surveys, windows, encoder, progress)
    return [index for each in conversions for index in each.indexes]


def _budget(model: Sizes, request: Request, progress: Progress) -> int:
    if request.memory != "auto":
        memory = None if request.memory is None else sizes.parse_memory(request.memory)
        return model.budget(request.bits, memory)
    context = request.context or sizes.DEFAULT_CONTEXT
    context = min(context, model.config["max_position_embeddings"] or context)
    what = f"this machine's room beside a context of {context} tokens"
    memory = sizes.memory_here(model.config, context)
    budget = model.budget(None, memory, what)
    progress.say(f"memory: {what} is {files.size_text(memory)}")
    return budget


def _windows(
    checkpoint: Checkpoint, path: Path | None, tokens: int, progress: Progress
) -> np.ndarray:
    folder, config = checkpoint.folder, checkpoint.config
    if not companions.has_tokenizer(folder):
        raise EffortError(f"{folder.label} has no tokenizer, and a fit must read a text")
    tokenizer, context = load_tokenizer(folder, config), config["max_position_embeddings"]
    windows = text.windows(path, tokenizer, tokens, context, progress.warn)
    if windows.max() >= config["vocab_size"]:
        raise EffortError(f"the tokenizer gives token {windows.max()}, which the model lacks")
    return windows


def _check_earlier_fit(target: FitOutput, force: bool) -> None:
    """An unfinished fit may be hours of work, so one with other settings is not just replaced."""
    if force or target.index_path.exists():
        return
    for header in _other_fits(target):
        found = json.loads(header.metadata["settings"])
        same_size = found.get("budget") == target.budget
        other = "of another calibration text" if same_size else f"to {found.get('bits')} bits"
        if found.get("encoder_revision") == Fitted.revision:
            raise EffortError(
                f"{target.folder} holds an unfinished fit {other}: "
                "finish it with the same flags, start again with --force, or choose another --out"
            )


def _other_fits(target: Output) -> Iterable[Header]:
    ours = target.shard_metadata()["settings"]
    for path in map(target.shard_path, target.layers):
        with contextlib.suppress(EffortError, FileNotFoundError):
            header = tensorfile.read_header(path)
            if header.metadata.get("settings", ours) != ours and not header.fails_checksum():
                yield header


class WaitingShard:
    """A shard's matrices, in a nameless file: its header comes first, and needs their shapes."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.specs: dict[str, Spec] = {}
        self.shifts: dict[str, float] = {}

    def add(self, slot: Slot, matrix: Matrix, shift: float) -> None:
        self.shifts[slot.name] = shift
        for part, spec in matrix.format.specs(*slot.shape).items():
            self.specs[f"{slot.name}.{part}"] = spec
            self._file.write(tensorfile.as_bytes(matrix.tensors[part]).data)

    def copy_to(self, writer: Writer) -> None:
        self._file.seek(0)
        for name, spec in self.specs.items():
            for start in range(0, spec.nbytes, plan.PIECE_BYTES):
                piece = self._file.read(min(plan.PIECE_BYTES, spec.nbytes - start))
                writer.append(name, np.frombuffer(piece, spec.dtype))
        self._file.seek(0)
        self._file.truncate()
        self.specs, self.shifts = {}, {}


def _fit(
    checkpoint: Checkpoint,
    surveys: Sequence[resume.Survey],
    windows: np.ndarray,
    encoder: Encoder,
    progress: Progress,
) -> None:
    """The first shard is written last, since it has the head. So a resumed fit does layer 0 again.

    Each layer's share depends on those before it, so only an unbroken run of shards is kept.
    """
    targets: list[Any] = [survey.target for survey in surveys]
    count = len(targets[0].layers)
    missing = [n for n in (*range(1, count), 0) if any(n not in s.shards for s in surveys)]
    if not missing:
        progress.say(f"kept all {count} layers, already fitted")
        return
    kept = range(1, missing[0] or count)
    if kept:
        progress.say(f"kept {len(kept)} of {count} layers, already fitted")
    for survey in surveys:
        survey.destination(0).parent.mkdir(exist_ok=True)
        for header in () if survey.target.index_path.exists() else _other_fits(survey.target):
            header.path.unlink()

    budgets, arithmetic = [target.budget for target in targets], arithmetic_for(encoder.name)
    fit = Fit(checkpoint, windows, budgets, arithmetic, targets[0].folder)
    progress.say("measuring what each matrix is worth")
    with progress.working(2 * (count + 1), "layer"):
        fit.weigh(lambda: progress.advance(1))

    def write(layer: int, shards: Sequence[WaitingShard]) -> None:
        for survey, shard in zip(surveys, shards, strict=True):
            survey.shards[layer] = _write(checkpoint, survey, layer, shard, encoder)

    with contextlib.ExitStack() as stack, progress.working(count + 1 - len(kept), "layer"):

        def waiting(target: Output) -> WaitingShard:
            return WaitingShard(stack.enter_context(tempfile.TemporaryFile(dir=target.folder)))

        first, current = [waiting(t) for t in targets], [waiting(t) for t in targets]
        for stage in range(count + 1):
            if stage in kept:
                headers = [survey.shards[stage] for survey in surveys]
                spent = [_matrix_bytes(targets[0], stage, header) for header in headers]
                fit.replay(stage, spent, json.loads(headers[0].metadata[_SHIFTS]))
                continue
            summary = Summary()
            for result in fit.stage(stage):
                shards = current if result.slot.layer else first
                for shard, matrix in zip(shards, result.matrices, strict=True):
                    shard.add(result.slot, matrix, result.shift)
                summary.add(result)
            if 0 < stage < count:
                write(stage, current)
            progress.advance(1)
            took, left = progress.step(1)
            name = f"layer {stage + 1}/{count}" if stage < count else "head"
            progress.say(f"{name}: {summary}, in {time_text(took)}, ETA {time_text(left)}")
        write(0, first)


class Summary:
    """A stage's bits and error, at the first size."""

    def __init__(self) -> None:
        self._weights = self._bytes = self._squares = 0.0

    def add(self, result: Result) -> None:
        traffic = result.matrices[0].traffic
        self._weights += traffic.weights
        self._bytes += traffic.resident_bytes
        self._squares += traffic.weights * result.errors[0] ** 2

    def __str__(self) -> str:
        weights = max(self._weights, 1)
        return f"{8 * self._bytes / weights:.2f} bits, error {(self._squares / weights) ** 0.5:.1%}"


def _matrix_bytes(target: Output, layer: int, header: Header) -> int:
    names = (name for s in target.slots(layer) if s.bucketed for name in target.slot_specs(s))
    return sum(header.tensors[name].spec.nbytes for name in names)


def _write(
    checkpoint: Checkpoint, survey: resume.Survey, layer: int, shard: WaitingShard, encoder: Encoder
) -> Header:
    target, fingerprint = survey.target, Digest()
    dense = {s.name: Spec(s.dtype, s.shape) for s in target.slots(layer) if not s.bucketed}
    metadata = target.shard_metadata() | {_SHIFTS: json.dumps(shard.shifts)}
    with Writer(survey.destination(layer), dense | shard.specs, metadata, {}) as writer:
        for piece in plan.pieces(checkpoint, layer):
            values = piece.read(np.empty, fingerprint)
            try:
                if piece.slot.name in dense:
                    writer.append(piece.slot.name, stream.dense(encoder, piece.slot, values))
            except NonFiniteError:
                raise NonFiniteError(piece.weight.source_name) from None
        shard.copy_to(writer)
        writer.metadata["source"] = fingerprint.hexdigest()
    return writer.header()
