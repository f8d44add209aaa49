"""`effort split`: which feed-forward neurons PowerInfer keeps on the GPU."""

from __future__ import annotations

import argparse
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from effort.cli.options import bounded
from effort.errors import EffortError

if TYPE_CHECKING:
    import numpy as np

    from effort.io.progress import Progress

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def _size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b", text.strip().lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4GiB, 1.5GB or 4096B")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** _POWERS[match[2] or ""])


def _path(text: str) -> Path:
    from effort.io import files

    return files.expand(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--activations", type=_path, metavar="DIR", help="a folder of activation_N.pt files")
    add("--text", type=_path, metavar="FILE", help="measure the activity of --model on this text")
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--counts", metavar="LIST_OR_FILE", help="neurons per layer: 5,6,... or a file")
    add("--budget", type=_size, metavar="SIZE", help="GPU memory for neurons, such as 4GiB")
    add = parser.add_argument
    add("--model", metavar="PATH_OR_REPO", help="buckets or a checkpoint, for --text and --budget")
    summary = "how much of --text to measure (default: 8192)"
    add("--max-tokens", type=bounded(int, 1), default=8192, metavar="N", help=summary)
    add("--ranks", type=bounded(int, 1), metavar="N", help="measure with the first N ranks alone")
    add("--out", required=True, type=_path, metavar="FILE", help="the table to write")
    add("--force", action="store_true", help="replace an existing output")
    add("--quiet", action="store_true", help="print only warnings and errors")


def run(args: argparse.Namespace) -> None:
    import numpy as np

    from effort import store
    from effort.exchange.destination import Destination
    from effort.exchange.split import activations, counts, shape, table
    from effort.io.progress import Progress

    if not args.model and (args.text or args.budget is not None):
        raise EffortError("--text and --budget need --model")
    if args.ranks and not args.text:
        raise EffortError("--ranks applies to a measurement: add --text")
    progress = Progress(args.quiet)
    wanted = None if args.counts is None else counts.read(args.counts)
    inputs = [args.activations or args.text]
    if args.counts is not None and not counts.is_inline(args.counts):
        inputs.append(_path(args.counts))
    if args.model:
        folder, index = store.locate(args.model)
        neurons = shape.read(folder, index)
        inputs.append(folder.path)
        if wanted is not None:  # so that wrong counts are refused before a measurement
            table.choose([np.zeros(neurons.per_layer)] * neurons.layers, wanted)
    out = Destination(args.out, args.force, inputs)
    out.check_file()

    if args.text:
        activity = _measure(args, index is not None, progress)
    else:
        activity = activations.read(args.activations)
    sizes = [len(layer) for layer in activity]
    if args.model and sizes != [neurons.per_layer] * neurons.layers:
        raise EffortError(
            f"the activity is of {len(sizes)} layers with {sum(sizes)} neurons, but {folder.label} "
            f"has {neurons.layers} with {neurons.layers * neurons.per_layer}"
        )
    if wanted is None:
        if args.budget < neurons.bytes_each:
            raise EffortError(f"the budget is less than one neuron's {neurons.bytes_each} bytes")
        wanted = table.best_counts(activity, args.budget // neurons.bytes_each)
        progress.say(f"counts: {','.join(map(str, wanted))}")
    chosen = table.choose(activity, wanted)
    share = table.covered(activity, chosen)
    data = table.to_bytes(activity, chosen)
    with out.file(len(data)) as file:
        file.write(data)
    progress.say(f"{sum(wanted)} of {sum(sizes)} neurons cover {share:.1%} of the activity")
    progress.say(f"ready: {out.path}")


def _measure(args: argparse.Namespace, buckets: bool, progress: Progress) -> list[np.ndarray]:
    from effort.io import files

    if args.ranks and not buckets:
        raise EffortError(f"--ranks applies to bucket files, and {args.model} is a checkpoint")
    text = files.read_text(args.text)
    if not text.strip():
        raise EffortError(f"{args.text} is empty")

    from effort.exchange.split.measure import measure
    from effort.runtime import loading

    load = partial(loading.load, ranks=args.ranks) if buckets else loading.load_dense
    model, tokenizer = load(args.model)
    progress.say(f"source: {model.description if buckets else args.model}")
    return measure(model, tokenizer, text, args.text, args.max_tokens, progress)
