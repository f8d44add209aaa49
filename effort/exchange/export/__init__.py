"""Writing a bucket folder or a checkpoint as another runtime's files."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from effort.errors import EffortError

if TYPE_CHECKING:
    from effort.io.folders import PathLike

DTYPES = {
    "gguf": ("bf16", "f16", "f32", "q8_0"),
    "hf": ("bf16", "f16", "f32"),
    "ggml-replit": ("f16", "f32"),
}
MOST_RANKS = 16


class Exported(NamedTuple):
    """The file or folder that `export` wrote, the type of its matrices, and its size in bytes."""

    path: Path
    dtype: str
    size: int


def export(
    model: PathLike,
    out: PathLike,
    *,
    format: str | None,
    dtype: str | None = None,
    revision: str | None = None,
    ranks: int | None = None,
    force: bool = False,
    quiet: bool = False,
) -> Exported:
    """Write a model's decoded weights for another runtime, as `effort export` does.

    `model` is a bucket folder or index, a cached model's name, a checkpoint's folder, or a Hub
    repository at `revision`. `format` is "gguf", "hf" or "ggml-replit", and `out` is a folder for
    "hf" and otherwise a file. `dtype` is one of the format's `DTYPES`, by default the source's.
    `ranks` decodes only the first ranks of buckets. `force` replaces an existing output, and
    `quiet` prints only warnings. A refusal raises `EffortError`, and changes nothing.
    """
    # Imported here, so that the command line can list `DTYPES` without loading them.
    from effort import store
    from effort.exchange import streams
    from effort.exchange.destination import Destination
    from effort.exchange.export import gguf_file, hf, replit
    from effort.exchange.model import open_model
    from effort.io import files
    from effort.io.progress import Progress

    folder, index = store.locate(model, revision)
    target, progress = Destination(files.expand(out), force, [folder.path]), Progress(quiet)
    # Before the model is opened, which can start a download.
    problems = _flag_problems(format, dtype, ranks, index is not None)
    try:
        if format == "hf" or (format not in DTYPES and target.path.is_dir()):
            target.check_folder(streams.PLAIN_WEIGHTS)
        else:
            target.check_file()
    except EffortError as error:
        problems.append(str(error))
    if problems:
        raise EffortError("; ".join(problems))

    if format == "ggml-replit":
        dtype = dtype or "f16"
        size = replit.export(folder, streams.FLOATS[dtype], target, progress)
    else:
        source = open_model(folder, index, ranks, progress)
        dtype = dtype or source.dtype
        size = (hf if format == "hf" else gguf_file).export(source, dtype, target, progress)
    return Exported(target.path, dtype, size)


def _flag_problems(
    format: str | None, dtype: str | None, ranks: int | None, has_buckets: bool
) -> list[str]:
    problems = []
    if format is None or format not in DTYPES:
        problems.append(f"add --format {' or '.join(DTYPES)}")
    elif dtype not in (None, *DTYPES[format]):
        problems.append(f"{format} takes --dtype {' or '.join(DTYPES[format])}")
    if ranks is not None and not (type(ranks) is int and 1 <= ranks <= MOST_RANKS):
        problems.append(f"--ranks is a whole number from 1 to {MOST_RANKS}")
    elif ranks and (not has_buckets or format == "ggml-replit"):
        problems.append("--ranks is for buckets, and this exports a checkpoint")
    return problems
