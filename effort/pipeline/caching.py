"""Converting a source into the cache, as the best file that this machine can hold."""

import contextlib
from dataclasses import replace
from pathlib import Path

from effort import store
from effort.backends import PIPELINES, Encoder, choose_encoder
from effort.checkpoint import Checkpoint, discovery, open_checkpoint
from effort.errors import EffortError
from effort.families import companions, filenames
from effort.formats import Fitted, Planes
from effort.io import files, sources
from effort.io.folders import Folder
from effort.io.progress import Progress
from effort.pipeline import rounding, sizes
from effort.store import cache, removal
from effort.store.cache import CachedModel
from effort.text.tokenizer import load_tokenizer


def runnable(
    model: str,
    revision: str | None,
    progress: Progress,
    *,
    backend: str = "auto",
    context: int | None = None,
    mend: bool = False,
    force: bool = False,
) -> Path | None:
    """The cached bucket folder for a name or a source, converted first if need be.

    None if `model` is bucket files itself. `mend` writes the damaged files again. `force` chooses
    the size anew, and converts to it even if that throws away an unfinished fit.
    """
    if cache.is_bucket_path(files.expand(model)):
        return None
    entry, again = cache.for_source(model, revision), mend or force
    if not again and _is_current(entry):
        return entry.buckets
    if entry.is_local and not Path(entry.source).exists():
        raise EffortError(
            f"{entry.name} must be converted again, and its source {entry.source} is gone"
            if entry.record.exists()
            else f"{model} is not a cached model, a file or a folder, "
            "and a name on the Hub is org/name"
        )
    still_runs = not again and _opened(entry) is not None
    waiting = None if still_runs else lambda: progress.say("waiting for another run to convert it")
    try:
        folder = sources.locate(entry.source, entry.revision)
        if any(map(filenames.is_bucket_file, folder.names)) and not entry.record.exists():
            return None
        stamp, checkpoint = _source_stamp(entry), open_checkpoint(folder)
        if not companions.has_tokenizer(checkpoint.folder):
            raise EffortError(f"{folder.label} has no tokenizer, so the model could not answer")
        with files.locked(entry.folder, waiting):
            entry = entry.as_saved()
            try:
                if again or not _is_current(entry):
                    entry = _sized(entry, checkpoint, context, force, progress)
                    entry.save()
                    encoder = choose_encoder(backend, PIPELINES[0], progress.warn)
                    converted = _convert(entry, checkpoint, encoder, force, progress)
                    entry = _swap(entry, replace(converted, stamp=stamp), progress)
            except EffortError:
                if not any(entry.folder.glob("*/*")):  # refused: there is nothing to resume
                    removal.delete(entry)
                raise
    except (EffortError, OSError) as error:
        if not still_runs:
            raise
        progress.warn(f"running {entry.name} as it was before its source changed: {error}")
    return entry.buckets


def _opened(entry: CachedModel) -> store.Store | None:
    """None if the model is unfinished or damaged, as when a system has purged its caches."""
    with contextlib.suppress(EffortError, FileNotFoundError):
        return None if entry.stamp is None else store.open_store(entry.buckets)
    return None


def _source_stamp(entry: CachedModel) -> cache.Stamp:
    """The stamp of the local files that a conversion would read. Empty if the weights are gone."""
    with contextlib.suppress(EffortError, OSError):
        if entry.is_local:
            folder = sources.locate(entry.source)
            config, shards = discovery.discover(folder)
            # A GGUF file that is left where a checkpoint was is an export of it, and no update.
            if config or not any(path.endswith(".json") for path in entry.stamp or ()):
                templates = map(str, folder.path.glob(f"{companions.TEMPLATES}/*.jinja"))
                small = [config, *companions.NAMES, *templates] if config else []
                return cache.stamp_of(folder.path / name for name in (*shards, *small))
    return {}


def _is_current(entry: CachedModel) -> bool:
    """Whether the model opens, and converting its source now would read the same files."""
    if (opened := _opened(entry)) is None:
        return False
    now = _source_stamp(entry)
    if entry.stamp:
        return now == entry.stamp or not (now or entry.is_outdated)
    # A Hub source, or a record that lists no files.
    return all(Path(path).stat().st_mtime <= opened.index_path.stat().st_mtime for path in now)


def _sized(
    entry: CachedModel, checkpoint: Checkpoint, context: int | None, force: bool, progress: Progress
) -> CachedModel:
    """The model with its memory chosen. That is done once, so that finished layers stay of use."""
    model, longest = sizes.Sizes.of(checkpoint.config), checkpoint.config["max_position_embeddings"]
    tokens = context or sizes.DEFAULT_CONTEXT
    room = min(sizes.memory_here(checkpoint.config, min(tokens, longest or tokens)), model.planes)
    if entry.weights == model.weights and (room == entry.memory or not force):
        if room != entry.memory:
            progress.warn(
                f"{entry.name} stays at {files.size_text(entry.memory)}, and there is now room "
                f"for {files.size_text(max(room, 0))}: --force starts again at that size"
            )
        return entry
    if room < model.planes:
        model.budget(None, room, "the room for weights on this machine")  # refuses too little
    for out in entry.folder.glob("*/"):
        if out.name in cache.SUBFOLDERS and not store.kinds_in(Folder(out)):
            if store.shards_in(Folder(out), Fitted.name) and not force:
                raise EffortError(
                    f"{entry.name} has an unfinished fit of another size: --force throws it away"
                )
            removal.clear(out)
    return replace(entry, weights=model.weights, memory=room)


def _convert(
    entry: CachedModel, checkpoint: Checkpoint, encoder: Encoder, force: bool, progress: Progress
) -> CachedModel:
    """Write the model's files, and return its record, which then points to them.

    What is cached stays whole meanwhile. A conversion sees to that within a format, and another
    format is written to the spare folder.
    """
    planes = sizes.Sizes.of(checkpoint.config).planes
    kind = Fitted.name if entry.memory < planes else Planes.name
    if cache.is_bucket_path(entry.buckets) and kind not in store.kinds_in(Folder(entry.buckets)):
        (spare,) = set(cache.SUBFOLDERS) - {entry.subfolder}
        entry = replace(entry, subfolder=spare)
    out = entry.buckets
    if kind == Planes.name:
        progress.say("converting, once")
        rounding.run(checkpoint, out, [Planes()], encoder, progress, load_tokenizer, force=True)
        return entry
    progress.say(
        f"plain Planes would take {files.size_text(planes)}, more than this machine holds: "
        "fitting it, once. After an interruption the same command goes on"
    )
    from effort.pipeline import fitting

    # A finished fit is replaced. An unfinished one, which may be hours of work, only on request.
    force = force or cache.is_bucket_path(out)
    requests = [fitting.Request(out, memory=entry.memory)]
    fitting.run(checkpoint, requests, encoder, progress, load_tokenizer, force=force)
    return entry


def _swap(old: CachedModel, new: CachedModel, progress: Progress) -> CachedModel:
    new.save()
    if new.buckets != old.buckets:
        removal.clear(old.buckets)
        for path in old.buckets.glob("*"):
            progress.warn(f"{path} is no longer used: the model is now in {new.buckets}")
    progress.say(f"cached as {new.name}")
    return new
