"""Converting a source into the cache folder, as the best file that this machine can hold."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from effort import store
from effort.backends import PIPELINES, Encoder, choose_encoder
from effort.checkpoint import Checkpoint, open_checkpoint
from effort.errors import EffortError
from effort.families import companions
from effort.formats import Fitted, Planes
from effort.io import files, sources
from effort.io.folders import Folder
from effort.io.progress import Progress, time_text
from effort.pipeline import run, sizes
from effort.store import kept, removal
from effort.store.kept import KeptModel
from effort.text.tokenizer import load_tokenizer

_TRIAL = (1024, 2048)
_WITH_READING_AND_WRITING = 2  # a conversion's time, over that of its encoding alone


def prepare(
    model: str,
    revision: str | None,
    backend: str,
    context: int | None,
    progress: Progress,
    mend: bool = False,
) -> bool:
    """See that the store finds `model`. False if it is bucket files already, and so is not kept.

    `mend` converts a kept model again, which writes only the files that are damaged.
    """
    if kept.is_bucket_path(files.expand(model)):
        return False
    entry = kept.for_source(model, revision)
    if not mend and _is_ready(entry):
        return True
    if entry.is_local and not Path(entry.source).exists():
        if entry.record.exists():
            raise EffortError(
                f"{entry.name} must be converted again, and its source {entry.source} is gone"
            )
        raise EffortError(
            f"{model} is not a kept model, a file or a folder, and a name on the Hub is org/name"
        )
    folder = sources.locate(entry.source, entry.revision)
    if store.kinds_in(folder):
        return False
    stamp, checkpoint = entry.stamp_now(), open_checkpoint(folder)
    if not companions.has_tokenizer(checkpoint.folder):
        raise EffortError(f"{folder.label} has no tokenizer, so the model could not answer")

    with files.locked(entry.folder, lambda: progress.say("waiting for another run to convert it")):
        entry = entry.as_saved()
        if mend or not _is_ready(entry):
            replace(entry, stamp=None).save()
            try:
                _convert(checkpoint, entry.buckets, backend, context, progress)
            except EffortError:
                if not any(entry.buckets.glob("*")):  # refused: there is nothing to resume
                    removal.delete(entry)
                raise
            replace(entry, stamp=stamp).save()
            progress.say(f"kept as {entry.name}")
    return True


def _is_ready(entry: KeptModel) -> bool:
    """A system may clear files out of a cache folder. Converting again then mends the model."""
    with contextlib.suppress(EffortError, FileNotFoundError):
        return entry.is_current and bool(store.open_store(entry.buckets))
    return False


def _convert(
    checkpoint: Checkpoint, out: Path, backend: str, context: int | None, progress: Progress
) -> None:
    encoder = choose_encoder(backend, PIPELINES[0], progress.warn)
    model, longest = sizes.Sizes.of(checkpoint.config), checkpoint.config["max_position_embeddings"]
    tokens = context or sizes.DEFAULT_CONTEXT
    room = sizes.memory_here(checkpoint.config, min(tokens, longest or tokens))
    fits = model.planes <= room
    if out.is_dir() and store.shards_in(Folder(out), Fitted.name if fits else Planes.name):
        removal.clear(out)
    if fits:
        seconds = _seconds_per_weight(encoder) * model.weights
        progress.say(f"converting, once: roughly {time_text(seconds)}, after any download")
        run(checkpoint, out, [Planes()], encoder, progress, load_tokenizer, force=True)
        return
    model.budget(None, room, "the room for weights on this machine")  # refuses if no fit would do
    progress.say(
        f"plain Planes would take {files.size_text(model.planes)}, more than this machine holds: "
        "fitting it, once. After an interruption the same command goes on"
    )
    from effort.pipeline import fitting

    request = fitting.Request(out, memory="auto", context=context)
    fitting.run(checkpoint, [request], encoder, progress, load_tokenizer, force=True)


def _seconds_per_weight(encoder: Encoder) -> float:
    weights = np.random.default_rng(0).random(_TRIAL, np.float32) - 0.5
    encoder.encode(weights, Planes())  # loads the kernels
    start = time.perf_counter()
    encoder.encode(weights, Planes())
    return _WITH_READING_AND_WRITING * (time.perf_counter() - start) / weights.size
