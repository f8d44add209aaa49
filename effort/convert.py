"""`python -m effort.convert`, and the same job as a function."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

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
FORMATS = ("buckets", "mlx", "gguf")
DEFAULT_BITS = 4.5  # of MLX and GGUF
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
    format: str | Sequence[str] = "buckets",
    bits: float | Sequence[float] | None = None,
    memory: int | str | Sequence[int | str] | None = None,
    context: int | None = None,
    calibration: PathLike | Sequence[Any] | None = None,
    calibration_tokens: int | None = None,
    q8_ranges: str = "row",
    outliers: int | None = None,
    core: bool | None = None,
    backend: str = "auto",
    pipeline: str = "fused",
    threads: int | None = None,
    revision: str | None = None,
    layers: range | None = None,
    force: bool = False,
    dry_run: bool = False,
    quiet: bool = False,
) -> list[Path]:
    """Convert a checkpoint, a GGUF file or a Hub repository, and return what was made.

    That is a path for each format and size: a bucket index, an MLX folder or a GGUF file. The
    arguments are the command's flags. The list is empty after `dry_run` or `layers`, which write
    no index. Raises `EffortError` for anything that the caller can put right.
    """
    from effort.formats import FP16, Q8, Planes
    from effort.io.progress import Progress

    if not q8 and (q8_ranges != "row" or outliers is not None):
        raise EffortError("--q8-ranges and --outliers apply to Q8: add --q8")
    progress = Progress(quiet)
    running: dict[str, Any] = {"force": force, "dry_run": dry_run}
    if sizes := _sizes(_listed(format), _listed(bits), _listed(memory), context):
        others: dict[str, object] = {"fp16": fp16 or None, "q8": q8 or None, "core": core or None}
        others |= {"planes": (planes and _listed(format) != ["buckets"]) or None}
        others |= {"ranks": ranks, "layers": layers}
        if given := [name for name, value in others.items() if value is not None]:
            raise EffortError(f"--{given[0]} does not go with --bits, --memory or --format")
        with _limited(threads):
            text = calibration, calibration_tokens
            return _fit(model, out, sizes, context, *text, progress, backend, revision, running)
    if calibration is not None or calibration_tokens is not None:
        raise EffortError("a calibration text applies to a fit: add --bits or --memory")
    planes = planes or not (fp16 or q8)
    if not planes and ranks is not None:
        raise EffortError("--ranks applies to Planes: add --planes")
    formats: list[Format] = [FP16()] if fp16 else []
    if q8:
        formats.append(Q8(q8_ranges, outliers))
    if planes:
        formats.append(Planes() if ranks is None else Planes(ranks))
    if q8_ranges == "slice":
        progress.warn("slice ranges, the original's scheme, ruin real models: prefer row ranges")
    with _limited(threads):
        running |= {"core": core, "layers": layers}
        return convert_to(formats, model, out, progress, backend, pipeline, revision, **running)


def convert_to(
    formats: Sequence[Format],
    model: PathLike,
    out: PathLike | None,
    progress: Progress,
    backend: str = "auto",
    pipeline: str = "fused",
    revision: str | None = None,
    **options: Any,
) -> list[Path]:
    """As `convert`, for any registered formats."""
    from effort.pipeline import rounding

    encoder = choose_encoder(backend, pipeline, progress.warn)
    progress.say(f"back end: {encoder.name}")
    checkpoint, place = _open(model, revision, out)
    return rounding.run(checkpoint, place, formats, encoder, progress, _check_tokenizer, **options)


class Size(NamedTuple):
    """One fit that was asked for."""

    format: str
    bits: float | None
    memory: int | str | None

    @property
    def suffix(self) -> str:
        if isinstance(self.memory, int):
            size = f"{self.memory / 1e9:g}GB" if self.memory >= 1e9 else f"{self.memory / 1e6:g}MB"
            return f"-{self.format}-{size}"
        return f"-{self.format}-{self.memory or f'{self.bits:g}bit'}"


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _sizes(
    formats: list[str], bits: list[float], memories: list[int | str], context: int | None
) -> list[Size]:
    """Each format at each size. A plain conversion has none."""
    from effort.formats.base import check_count
    from effort.io import files
    from effort.pipeline.sizes import check_bits

    if unknown := [name for name in formats or [""] if name not in FORMATS]:
        raise EffortError(f"--format is one of {', '.join(FORMATS)}, not {unknown[0]!r:.40}")
    if bits and memories:
        raise EffortError("give the size once: as --bits or as --memory")
    if context is not None:
        if "auto" not in memories:
            raise EffortError("--context applies to --memory auto")
        check_count(context, 1, 1 << 24, "--context")
    if not bits and not memories and formats != ["buckets"]:
        bits = [DEFAULT_BITS]
    for each in bits:
        check_bits(each)
    memories = [each if each == "auto" else files.parse_size(each, "--memory") for each in memories]
    sizes = [*((each, None) for each in bits), *((None, each) for each in memories)]
    found = [Size(name, *size) for name in formats for size in sizes]
    return list({size.suffix: size for size in found}.values())


def _fit(
    model: PathLike,
    out: PathLike | None,
    sizes: list[Size],
    context: int | None,
    calibration: PathLike | Sequence[Any] | None,
    tokens: int | None,
    progress: Progress,
    backend: str,
    revision: str | None,
    options: dict[str, Any],
) -> list[Path]:
    from effort.formats.base import check_count
    from effort.io import files

    if tokens is not None:
        check_count(tokens, 256, 1 << 20, "--calibration-tokens")
    if isinstance(calibration, str | os.PathLike):
        calibration = files.expand(calibration)
    if str(out).lower().endswith(".gguf") and [size.format for size in sizes] != ["gguf"]:
        raise EffortError("an --out that ends in .gguf takes one size, of --format gguf")
    encoder = choose_encoder(backend, PIPELINES[0], progress.warn)
    progress.say(f"back end: {encoder.name}")
    checkpoint, place = _open(model, revision, out)

    from effort.pipeline import fitting  # with the runtime, which is slow to import

    def request(size: Size) -> fitting.Request:
        is_alone = len(sizes) == 1 and (out is not None or size.format == "buckets")
        named = (MODELS if out is None else place) / f"{checkpoint.folder.model_name}{size.suffix}"
        return fitting.Request(place if is_alone else named, *size[1:], context, size.format)

    given = list(map(request, sizes)), encoder, progress, _check_tokenizer
    return fitting.run(checkpoint, *given, calibration=calibration, tokens=tokens, **options)


@contextlib.contextmanager
def _limited(threads: int | None) -> Iterator[None]:
    """Both effort's kernels and BLAS keep to so many threads."""
    from effort.formats.base import check_count

    if threads is None:
        yield
        return
    import scipy.linalg  # noqa: F401  (only a BLAS that is loaded can be limited)
    from threadpoolctl import threadpool_limits

    before = os.environ.get("EFFORT_THREADS", "")
    os.environ["EFFORT_THREADS"] = str(check_count(threads, 1, 1024, "--threads"))
    try:
        with threadpool_limits(threads):
            yield
    finally:
        os.environ["EFFORT_THREADS"] = before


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
    add("--model", metavar="PATH_OR_REPO", help="a checkpoint folder, GGUF file or Hub repository")
    add("--revision", help="the repository's branch, tag or commit")

    add = parser.add_argument_group("output").add_argument
    add("--out", metavar="PATH", help="a folder, or a .gguf file (default: under ./models)")
    add(
        "--planes",
        action="store_true",
        help="write Planes: the best answers per byte read (the default)",
    )
    add("--ranks", type=int, metavar="N", help="store only the first N of Planes' four ranks")
    add("--fp16", action="store_true", help="write FP16 buckets")
    add("--q8", action="store_true", help="write Q8 buckets")
    add("--q8-ranges", choices=("row", "slice"), default="row", help="default: row")
    add(
        "--outliers", type=int, metavar="K", help="Q8 outliers per row, 0 to 8 (default: by length)"
    )
    summary = "dense attention copies, which the original engine needs (default: for FP16 only)"
    add("--core", action=argparse.BooleanOptionalAction, help=summary)

    add = parser.add_argument_group("fitting to one size or several").add_argument
    summary = "buckets (the default), mlx for mlx-lm and LM Studio, gguf for llama.cpp and Ollama"
    add("--format", choices=FORMATS, nargs="+", default="buckets", metavar="NAME", help=summary)
    summary = f"mean bits per weight, from 2 to 8 (default for mlx and gguf: {DEFAULT_BITS})"
    add("--bits", type=float, nargs="+", metavar="B", help=summary)
    summary = "what the loaded weights may take: such as 9GB, or auto"
    add("--memory", nargs="+", metavar="SIZE", help=summary)
    summary = "the tokens that --memory auto leaves room for (default: 8192)"
    add("--context", type=int, metavar="N", help=summary)
    summary = "your own text, or JSON Lines of texts and chats (default: a built-in text)"
    add("--calibration", metavar="FILE", help=summary)
    summary = "how much of it to read (default: 16,384 to 32,768, by the model's shape)"
    add("--calibration-tokens", type=int, metavar="N", help=summary)

    add = parser.add_argument_group("running").add_argument
    add("--backend", choices=BACKENDS, default="auto", help="auto: Metal on a Mac, else cpu")
    add("--pipeline", choices=PIPELINES, default="fused", help="Metal's kernels (default: fused)")
    add("--threads", type=int, metavar="N", help="of the CPU (default: one for each fast core)")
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
    counts = [len(_listed(options[name])) for name in ("format", "bits", "memory")]
    is_one_folder = max(counts) == 1 and _listed(options["format"]) == ["buckets"]
    for source, default_out in jobs:
        convert(source, out or (default_out if is_one_folder else None), **options)


if __name__ == "__main__":
    from effort.cli import start

    start("convert")
