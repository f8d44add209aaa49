"""`python -m effort.convert`, and the same job as a function."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from effort.backends import BACKENDS, PIPELINES, choose_encoder
from effort.errors import EffortError
from effort.version import __version__

if TYPE_CHECKING:
    from effort.checkpoint import Checkpoint
    from effort.families.config import Config
    from effort.formats import Format
    from effort.io.folders import Folder, PathLike
    from effort.io.progress import Progress

__all__ = ["convert"]

MODELS = Path("models")
PRESETS = {
    "mistral": "mistralai/Mistral-7B-Instruct-v0.2",
    "mixtral": "mistralai/Mixtral-8x7B-Instruct-v0.1",
}


def convert(
    model: PathLike,
    out: PathLike | None = None,
    *,
    fp16: bool = False,
    q8: bool = False,
    planes: bool = False,
    ranks: int | None = None,
    bits: float | None = None,
    memory: int | str | None = None,
    context: int | None = None,
    calibration: PathLike | None = None,
    calibration_tokens: int | None = None,
    q8_ranges: str = "row",
    outliers: int | None = None,
    core: bool | None = None,
    backend: str = "auto",
    pipeline: str = "fused",
    revision: str | None = None,
    layers: range | None = None,
    force: bool = False,
    dry_run: bool = False,
    quiet: bool = False,
) -> list[Path]:
    """Convert a checkpoint folder or Hub repository, and return each format's index file.

    The arguments are the command's flags. The list is empty after `dry_run` or `layers`, which
    write no index. Raises `EffortError` for anything that the caller can put right.
    """
    from effort.formats import FP16, Q8, Planes
    from effort.io.progress import Progress

    if not q8 and (q8_ranges != "row" or outliers is not None):
        raise EffortError("--q8-ranges and --outliers apply to Q8: add --q8")
    if context is not None and memory != "auto":
        raise EffortError("--context applies to --memory auto")
    if bits is not None or memory is not None:
        others: dict[str, object] = {"fp16": fp16 or None, "q8": q8 or None, "core": core or None}
        others |= {"ranks": ranks, "layers": layers}
        if given := [name for name, value in others.items() if value is not None]:
            raise EffortError(f"--{given[0]} does not go with --bits or --memory")
        size, text = (bits, memory, context), (calibration, calibration_tokens)
        running: dict[str, Any] = {"force": force, "dry_run": dry_run}
        return _fit(model, out, *size, *text, Progress(quiet), backend, revision, **running)
    if calibration is not None or calibration_tokens is not None:
        raise EffortError("a calibration text applies to a fit: add --bits or --memory")
    if not planes and ranks is not None:
        raise EffortError("--ranks applies to Planes: add --planes")
    formats: list[Format] = [FP16()] if fp16 or not (q8 or planes) else []
    if q8:
        formats.append(Q8(q8_ranges, outliers))
    if planes:
        formats.append(Planes() if ranks is None else Planes(ranks))

    progress = Progress(quiet)
    hint = "format: FP16, the default; --planes is half the size, and faster to run"
    notes = [] if fp16 or q8 or planes else [hint]
    if q8_ranges == "slice":
        progress.warn("slice ranges, the original's scheme, ruin real models: prefer row ranges")
    options = {"core": core, "layers": layers, "force": force, "dry_run": dry_run}
    return convert_to(formats, model, out, progress, backend, pipeline, revision, notes, **options)


def convert_to(
    formats: Sequence[Format],
    model: PathLike,
    out: PathLike | None,
    progress: Progress,
    backend: str = "auto",
    pipeline: str = "fused",
    revision: str | None = None,
    notes: Sequence[str] = (),
    **options: Any,
) -> list[Path]:
    """As `convert`, for any registered formats."""
    from effort import pipeline as conversion

    encoder = choose_encoder(backend, pipeline, progress.warn)
    progress.say(f"back end: {encoder.name}")
    for note in notes:
        progress.say(note)
    checkpoint, place = _open(model, revision, out)
    return conversion.run(
        checkpoint, place, formats, encoder, progress, _check_tokenizer, **options
    )


def _fit(
    model: PathLike,
    out: PathLike | None,
    bits: float | None,
    memory: int | str | None,
    context: int | None,
    calibration: PathLike | None,
    tokens: int | None,
    progress: Progress,
    backend: str,
    revision: str | None,
    **options: Any,
) -> list[Path]:
    from effort.formats.base import check_count
    from effort.io import files
    from effort.pipeline import sizes

    if bits is not None and memory is not None:
        raise EffortError("give the size once: as --bits or as --memory")
    if memory is None:
        sizes.check_bits(bits)
    elif memory != "auto":
        memory = sizes.parse_memory(memory)
    if context is not None:
        check_count(context, 1, 1 << 24, "--context")
    if tokens is not None:
        check_count(tokens, 256, 1 << 20, "--calibration-tokens")
    options |= {"calibration": None if calibration is None else files.expand(calibration)}

    encoder = choose_encoder(backend, PIPELINES[0], progress.warn)
    progress.say(f"back end: {encoder.name}")
    checkpoint, place = _open(model, revision, out)

    from effort.pipeline import fitting  # with the runtime, which is slow to import

    requests = [fitting.Request(place, bits, memory, context)]
    return fitting.run(
        checkpoint, requests, encoder, progress, _check_tokenizer, tokens=tokens, **options
    )


def _open(model: PathLike, revision: str | None, out: PathLike | None) -> tuple[Checkpoint, Path]:
    """The source, and the output folder."""
    from effort.checkpoint import open_checkpoint
    from effort.io import files, sources

    folder = sources.locate(model, revision)
    return open_checkpoint(folder), MODELS / folder.model_name if out is None else files.expand(out)


def _check_tokenizer(folder: Folder, config: Config) -> None:
    """Only a user's own files are worth the seconds that the runtime takes to import."""
    from effort.text.tokenizer import load_tokenizer

    tokenizer, rows = load_tokenizer(folder, config), config["vocab_size"]
    if tokenizer.vocab_size > rows:
        raise EffortError(f"there are {tokenizer.vocab_size} tokens, and the model has {rows}")
    if tokenizer.has_chat_template:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}])


def _layer_range(text: str) -> range:
    bounds = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text)
    if not bounds or not (layers := range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a rising range such as 0-15")
    return layers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--version", action="version", version=f"effort {__version__}")
    add = parser.add_argument_group("source").add_argument
    for name, repository in PRESETS.items():
        summary = f"./models/{name}, or {repository} if that folder has no checkpoint"
        add(f"--{name}", action="store_true", help=summary)
    add("--model", metavar="PATH_OR_REPO", help="a checkpoint folder or Hub repository")
    add("--revision", help="the repository's branch, tag or commit")

    add = parser.add_argument_group("output").add_argument
    add("--out", metavar="DIR", help="default: ./models/<name>")
    add("--planes", action="store_true", help="write Planes: the best answers per byte read")
    add("--ranks", type=int, metavar="N", help="store only the first N of Planes' four ranks")
    add("--fp16", action="store_true", help="write FP16 buckets (the default)")
    add("--q8", action="store_true", help="write Q8 buckets")
    add("--q8-ranges", choices=("row", "slice"), default="row", help="default: row")
    add(
        "--outliers", type=int, metavar="K", help="Q8 outliers per row, 0 to 8 (default: by length)"
    )
    summary = "dense attention copies, which the original engine needs (default: for FP16 only)"
    add("--core", action=argparse.BooleanOptionalAction, help=summary)

    add = parser.add_argument_group("fitting Planes to a size").add_argument
    add("--bits", type=float, metavar="B", help="mean bits per weight, from 2 to 8")
    add("--memory", metavar="SIZE", help="what the loaded weights may take: such as 9GB, or auto")
    summary = "the tokens that --memory auto leaves room for (default: 8192)"
    add("--context", type=int, metavar="N", help=summary)
    summary = "your own text, or JSON Lines of texts and chats (default: a built-in text)"
    add("--calibration", metavar="FILE", help=summary)
    summary = "how much of it to read (default: 16,384 to 32,768, by the model's shape)"
    add("--calibration-tokens", type=int, metavar="N", help=summary)

    add = parser.add_argument_group("running").add_argument
    add("--backend", choices=BACKENDS, default="auto", help="auto: Metal on a Mac, else cpu")
    add("--pipeline", choices=PIPELINES, default="fused", help="Metal's kernels (default: fused)")
    add("--layers", type=_layer_range, metavar="A-B", help="only these layers, and no index")
    add("--force", action="store_true", help="replace a finished conversion")
    add("--dry-run", action="store_true", help="check, print the plan, and write nothing")
    add("--quiet", action="store_true", help="print only warnings and errors")


def _preset(name: str) -> tuple[PathLike, Path]:
    from effort.checkpoint.discovery import weight_files
    from effort.io import files

    folder = MODELS / name
    here = folder.is_dir() and weight_files(files.file_names(folder))
    return folder if here else PRESETS[name], folder


def run(args: argparse.Namespace) -> None:
    options = vars(args).copy()
    jobs: list[tuple[PathLike, Path | None]] = [_preset(n) for n in PRESETS if options.pop(n)]
    if model := options.pop("model"):
        jobs.append((model, None))
    out = options.pop("out")
    del options["run"]
    if not jobs:
        raise EffortError("name a source: --mistral, --mixtral or --model PATH_OR_REPO")
    if len(jobs) > 1 and (out or args.revision):
        raise EffortError("--out and --revision take one source: convert them one at a time")
    for source, default_out in jobs:
        convert(source, out or default_out, **options)


if __name__ == "__main__":
    from effort.cli import start

    start("convert")
