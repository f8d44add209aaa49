"""The one driver of a conversion: plan, lock, resume, stream the layers, and publish.

A *method* turns the source's weights into packed matrices, by rounding or by a fit. *Writers* turn
those into files: a bucket folder, an MLX folder or a GGUF file.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from effort.checkpoint import Checkpoint
from effort.io import files
from effort.io.progress import Progress, time_text
from effort.pipeline import resume


class Writer(Protocol):
    """Making one refuses all that can be refused before a weight is read."""

    folder: Path

    def plan(self, progress: Progress) -> int:
        """Say what will be written, and return the bytes of disk that it still needs."""

    def locked(self) -> contextlib.AbstractContextManager[None]:
        """Keep other runs away from the output."""

    def resume(self, checkpoint: Checkpoint, fingerprint: resume.Fingerprints) -> set[int]:
        """The layers that an earlier run finished. What it left is never dropped unless forced."""

    def publish(self, progress: Progress) -> list[Path]:
        """Give the finished files their names, and return what a runtime is pointed to."""


class Method(Protocol):
    verb: str  # what a finished layer has been

    @property
    def writers(self) -> Sequence[Writer]: ...

    def plan(self, progress: Progress) -> float:
        """Say how it will work, and return the seconds that it should take."""

    def run(self, checkpoint: Checkpoint, kept: set[int], progress: Progress) -> None:
        """Stream every other layer to the writers."""


def drive(
    checkpoint: Checkpoint,
    method: Method,
    progress: Progress,
    layers: range | None = None,
    dry_run: bool = False,
) -> list[Path]:
    """What each writer published: nothing after a dry run, or a range of layers."""
    config, source = checkpoint.config, checkpoint.folder
    count = len(layers or range(config["num_hidden_layers"]))
    progress.say(
        f"source: {source.label} ({config['model_type']}, {config['num_hidden_layers']} layers)"
    )
    for note in checkpoint.notes:
        progress.say(note)
    if download := checkpoint.download_size(layers):
        progress.say(f"download: {files.size_text(download)} from the Hub")
    needs = [(writer.folder, writer.plan(progress)) for writer in method.writers]
    files.check_room(*needs, (source.path, download))
    seconds = method.plan(progress)
    progress.say(f"time: roughly {time_text(seconds)}" + ", after the download" * bool(download))
    if dry_run:
        progress.say("dry run: nothing was written")
        return []

    with contextlib.ExitStack() as stack:
        for writer in method.writers:
            stack.enter_context(writer.locked())
        checkpoint = checkpoint.fetched(layers)
        fingerprint = resume.fingerprints(checkpoint)
        kept = set.intersection(*(w.resume(checkpoint, fingerprint) for w in method.writers))
        if kept:
            progress.say(f"kept {len(kept)} of {count} layers, already {method.verb}")
        if len(kept) < count:
            method.run(checkpoint, kept, progress)
        return [path for writer in method.writers for path in writer.publish(progress)]
