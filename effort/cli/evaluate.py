"""`effort evaluate`: quality at each effort, beside MLX's quantization of the same model."""

import argparse
import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from effort.cli import options
from effort.errors import EffortError

if TYPE_CHECKING:
    from effort.quality.evaluation import Measurement


def _listed(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def comma_list(text: str) -> list[Any]:
        return [parse(item) for item in text.split(",") if item]

    return comma_list


def _mlx_bits(text: str) -> int:
    if int(text) not in (2, 3, 4, 5, 6, 8):
        raise argparse.ArgumentTypeError(f"MLX quantizes to 2, 3, 4, 5, 6 or 8 bits, not {text}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    add = parser.add_argument
    summary = "the checkpoint that was converted (default: a kept model's own source)"
    add("--reference", metavar="SOURCE", help=summary)
    add("--text", required=True, type=Path, metavar="FILE", help="UTF-8 text to predict")
    add(
        "--efforts",
        type=_listed(options.effort),
        nargs="+",
        default=[[1.0, 0.7, 0.5, 0.3]],
        help="default: 1,0.7,0.5,0.3",
    )
    add(
        "--mlx-bits",
        type=_listed(_mlx_bits),
        default=[8, 6, 4, 3],
        metavar="LIST",
        help="default: 8,6,4,3; an empty list for none",
    )
    add("--windows", type=options.bounded(int, 1), default=8, help="default: 8")
    add("--window-tokens", type=options.bounded(int, 2), default=512, help="default: 512")
    add("--threads", type=options.bounded(int, 1), metavar="N", help="for the cpu back end")
    add("--json", action="store_true", help="print the results as JSON")
    add("--plot", type=Path, metavar="FILE", help="draw KL divergence against bits read")


def _print_table(scores: list["Measurement"]) -> None:
    quality = f"{'share':>8}{'KL':>10}{'top-1':>8}{'perplexity':>12}"
    print(f"{'':14}{'bits read':>10}{quality}{'resident':>10}{'head':>7}{'tokens/s':>10}")
    for s in scores:
        quality = f"{s.share_read:8.3f}{s.kl:10.4f}{s.top1:8.1%}{s.perplexity:12.2f}"
        head = "dense" if s.head_bits_read is None else f"{s.head_bits_read:.2f}"
        speed = "-" if s.tokens_per_second is None else f"{s.tokens_per_second:.1f}"
        print(
            f"{s.label:14}{s.bits_read:10.2f}{quality}{s.bits_resident:10.2f}{head:>7}{speed:>10}"
        )
    print("Bits are per weight of the layers. `head` is those read per weight of the output head:")
    print("where it is dense it is unchanged, and elsewhere its error is included in the KL.")


def run(args: argparse.Namespace) -> None:
    from effort import store
    from effort.checkpoint import open_checkpoint
    from effort.cli import plots
    from effort.families import identity
    from effort.io import files, sources
    from effort.io.progress import Progress
    from effort.quality import evaluation
    from effort.store import kept
    from effort.text.tokenizer import load_tokenizer

    text = files.read_text(args.text)
    if args.plot:
        plots.check_path(args.plot)
    opened = store.open_store(args.model, args.revision)
    reference, revision = args.reference, None
    if reference is None:
        if not kept.find(args.model, args.revision):
            raise EffortError("--reference is needed: give the checkpoint that was converted")
        reference = kept.for_source(args.model, args.revision).source
        revision = (
            opened.metadata["source"]["revision"] if sources.is_repository(reference) else None
        )
    source = open_checkpoint(sources.locate(reference, revision))
    if found := identity.difference(opened.config, source.config, keys=()):
        raise identity.different(args.model, reference, found)
    tokenizer = load_tokenizer(opened.folder, opened.config)
    windows = evaluation.token_windows(tokenizer, text, args.windows, args.window_tokens)
    if windows.max() >= opened.config["vocab_size"]:
        raise EffortError(f"the text has token {windows.max()}, for which the model has no row")
    efforts = [effort for listed in args.efforts for effort in listed]
    title = f"{opened.kind} buckets, {len(windows)} windows of {windows.shape[1]} tokens"
    with contextlib.redirect_stdout(sys.stderr):  # stdout is for the results
        scores = list(evaluation.evaluate(
            opened, source.fetched(), windows, efforts, args.mlx_bits,
            ranks=args.ranks, backend=args.backend, threads=args.threads, progress=Progress(),
        ))  # fmt: skip

    if args.json:
        shape = {"windows": len(windows), "window_tokens": windows.shape[1], "ranks": args.ranks}
        results = [dataclasses.asdict(score) for score in scores]
        facts = {"format": opened.kind, "head_included": opened.head is not None, **shape}
        print(json.dumps({**facts, "results": results}, indent=2))
    else:
        print(title)
        _print_table(scores)
    if args.plot:
        with plots.figure(args.plot, 1) as (axes,):
            plots.quality(axes, [dataclasses.asdict(score) for score in scores], title)
