"""A conversion from start to end: check, resume, stream, publish."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from effort.backends import Encoder
from effort.checkpoint import Checkpoint
from effort.errors import EffortError
from effort.families import companions
from effort.families.config import Config
from effort.formats import Format
from effort.io import commit, files
from effort.io.folders import Folder
from effort.io.progress import Progress
from effort.pipeline import plan, publish, resume, small, stream
from effort.pipeline.plan import Output
from effort.store.seal import CONFIG

TokenizerCheck = Callable[[Folder, Config], object]


def run(
    checkpoint: Checkpoint,
    out: Path,
    formats: Sequence[Format],
    encoder: Encoder,
    progress: Progress,
    check_tokenizer: TokenizerCheck,
    *,
    core: bool | None = None,
    layers: range | None = None,
    force: bool = False,
    dry_run: bool = False,
) -> list[Path]:
    """The index of each format; none after a dry run or a range of layers."""
    targets = [
        Output(out, checkpoint.config, fmt, fmt.core_by_default if core is None else core)
        for fmt in formats
    ]
    conversion = Conversion(checkpoint, targets, progress, check_tokenizer, layers, force)
    if dry_run:
        progress.say("dry run: nothing was written")
        return []
    with conversion.writing() as surveys:
        _convert(conversion.checkpoint, surveys, conversion.layers, encoder, progress)
    return conversion.indexes


class Conversion:
    """Into one folder. Making it refuses all that can be refused before a weight is read."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        targets: list[Output],
        progress: Progress,
        check_tokenizer: TokenizerCheck,
        layers: range | None,
        force: bool,
    ) -> None:
        every, out = targets[0].layers, targets[0].folder
        self.checkpoint, self.layers = checkpoint, every if layers is None else layers
        self.indexes: list[Path] = []
        self._targets, self._progress, self._force = targets, progress, force
        self._publishes = layers is None
        if not self.layers or self.layers[0] not in every or self.layers[-1] not in every:
            raise EffortError(f"the model has layers 0-{every[-1]}, and --layers goes past them")
        _check(checkpoint, targets, self.layers, force, progress)
        self._shared = resume.shares_source(out, checkpoint)
        self._beside = companions.read(checkpoint.folder)
        self._assumed = {} if self._shared else small.inherited(out, self._small_files(), force)
        if self._publishes:
            small.try_out(
                out, self._plan(), lambda found: check_tokenizer(found, checkpoint.config)
            )

    def _small_files(self) -> dict[str, bytes]:
        return self._beside | {CONFIG: files.json_bytes(self.checkpoint.config)}

    def _plan(self) -> small.Plan:
        out = self._targets[0].folder
        return small.plan(out, self._small_files(), self._assumed, self._shared, self._force)

    @contextlib.contextmanager
    def writing(self) -> Iterator[list[resume.Survey]]:
        """The block writes the shards that each survey lacks. Then they are published."""
        out, progress, folder = self._targets[0].folder, self._progress, self.checkpoint.folder
        with commit.writing(out):
            checkpoint = self.checkpoint = self.checkpoint.fetched(self.layers)
            # A stored head may have untied the config.
            targets = [replace(target, config=checkpoint.config) for target in self._targets]
            resume.check_owner(checkpoint, targets, self._force)
            surveys = _survey(checkpoint, targets, self.layers, self._force)
            yield surveys
            if not self._publishes:
                progress.say("gather all the shards in one folder, and run this without --layers")
                return
            planned = self._plan()  # again: time has passed
            source: dict[str, Any] = {"repository": folder.repository, "revision": folder.revision}
            if checkpoint.precision:
                source["precision"] = checkpoint.precision._asdict()
            self.indexes = publish.publish(surveys, source, planned, self._force)

        for remark in planned.remarks(out):
            progress.warn(remark)
        for index in self.indexes:
            progress.say(f"ready: {index}")
        if not companions.has_tokenizer(Folder(out)):
            progress.warn(f"{folder.label} has no tokenizer: put one in {out} to run the model")


def _check(
    checkpoint: Checkpoint, targets: list[Output], layers: range, force: bool, progress: Progress
) -> None:
    """Everything that can be refused before a weight is read."""
    for target in targets:
        plan.check_shapes(checkpoint, target)
    resume.check_owner(checkpoint, targets, force)
    config, folder, out = checkpoint.config, checkpoint.folder, targets[0].folder
    count = config["num_hidden_layers"]
    progress.say(f"source: {folder.label} ({config['model_type']}, {count} layers)")
    for note in checkpoint.notes:
        progress.say(note)
    download = checkpoint.download_size(layers)
    if download:
        progress.say(f"download: {files.size_text(download)} from the Hub")
    for target in targets:
        size = files.size_text(sum(map(target.shard_size, layers)))
        progress.say(f"output: {target.format.name}, {len(layers)} shards, {size}, in {out}")
    precision, bits = checkpoint.precision, max(target.bits for target in targets)
    if precision and bits > precision.bits:
        progress.warn(
            f"the output has {bits:.2f} bits per weight, and the source only {precision.bits:.2f}: "
            "more bits keep closer to the source, but bring back nothing that it has lost"
        )
    needed = sum(resume.least_bytes_to_write(target, layers) for target in targets)
    files.check_room((out, needed), (folder.path, download))


def _survey(
    checkpoint: Checkpoint, targets: list[Output], layers: range, force: bool
) -> list[resume.Survey]:
    fingerprint = resume.fingerprints(checkpoint)
    resume.check_other_formats(targets, layers, fingerprint)
    publish.recover(targets, layers)
    return [resume.survey(target, layers, fingerprint, force) for target in targets]


def _convert(
    checkpoint: Checkpoint,
    surveys: list[resume.Survey],
    layers: range,
    encoder: Encoder,
    progress: Progress,
) -> None:
    work = [
        stream.Layer(layer, shards)
        for layer in layers
        if (shards := [(s.target, s.destination(layer)) for s in surveys if layer not in s.shards])
    ]
    if len(work) < len(layers):
        progress.say(f"kept {len(layers) - len(work)} of {len(layers)} layers, already converted")
    # A shard that overwrites a stale one needs room only until it has.
    growth = [
        (target.shard_size(layer.number), path.exists())
        for layer in work
        for target, path in layer.shards
    ]
    passing = sorted(size for size, overwrites in growth if overwrites)[-1:]
    needed = sum(size for size, overwrites in growth if not overwrites) + sum(passing)
    files.check_room((surveys[0].target.folder, needed))

    total = sum(piece.nbytes for layer in work for piece in plan.pieces(checkpoint, layer.number))
    count = checkpoint.config["num_hidden_layers"]
    written = {survey.target.format.name: survey.shards for survey in surveys}
    for folder in {path.parent for layer in work for _, path in layer.shards}:
        folder.mkdir(exist_ok=True)

    def finished(layer: stream.Layer) -> None:
        for (target, _), writer in zip(layer.shards, layer.writers, strict=True):
            written[target.format.name][layer.number] = writer.header()
        read = sum(piece.nbytes for piece in plan.pieces(checkpoint, layer.number))
        progress.layer(f"layer {layer.number + 1}/{count}", read, layer.size, layer.seconds)

    with progress.working(total):
        stream.convert_layers(checkpoint, work, encoder, progress.advance, finished)
