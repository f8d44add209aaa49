"""A plain conversion: each matrix is rounded by itself, with no calibration."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from effort.backends import Encoder
from effort.checkpoint import Checkpoint
from effort.formats import Format
from effort.io import files
from effort.io.progress import Progress
from effort.pipeline import plan, stream, timing
from effort.pipeline.bucket_folder import BucketFolder, TokenizerCheck
from effort.pipeline.driver import drive
from effort.pipeline.plan import Output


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
    outputs = [
        Output(out, checkpoint.config, fmt, fmt.core_by_default if core is None else core)
        for fmt in formats
    ]
    writer = BucketFolder(checkpoint, outputs, check_tokenizer, force, layers)
    return drive(checkpoint, Rounding([writer], encoder), progress, layers, dry_run)


@dataclass
class Rounding:
    writers: list[BucketFolder]
    encoder: Encoder
    verb = "converted"

    def plan(self, progress: Progress) -> float:
        (writer,) = self.writers
        return (
            0 if progress.quiet else timing.of_rounding(writer.outputs, writer.layers, self.encoder)
        )

    def run(self, checkpoint: Checkpoint, kept: set[int], progress: Progress) -> None:
        (writer,) = self.writers
        work = [
            stream.Layer(
                n, [(s.target, s.destination(n)) for s in writer.surveys if n not in s.shards]
            )
            for n in writer.layers
            if n not in kept
        ]
        # A shard that overwrites a stale one needs room only until it has.
        growth = [
            (target.shard_size(layer.number), path.exists())
            for layer in work
            for target, path in layer.shards
        ]
        passing = sorted(size for size, overwrites in growth if overwrites)[-1:]
        needed = sum(size for size, overwrites in growth if not overwrites) + sum(passing)
        files.check_room((writer.folder, needed))

        read = {n.number: sum(p.nbytes for p in plan.pieces(checkpoint, n.number)) for n in work}
        count = checkpoint.config["num_hidden_layers"]
        written = {survey.target.format.name: survey.shards for survey in writer.surveys}
        for folder in {path.parent for layer in work for _, path in layer.shards}:
            folder.mkdir(exist_ok=True)

        def finished(layer: stream.Layer) -> None:
            for (target, _), file in zip(layer.shards, layer.writers, strict=True):
                written[target.format.name][layer.number] = file.header()
            label = f"layer {layer.number + 1}/{count}"
            progress.layer(label, read[layer.number], layer.size, layer.seconds)

        with progress.working(sum(read.values())):
            stream.convert_layers(checkpoint, work, self.encoder, progress.advance, finished)
