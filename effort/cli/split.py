"""`effort split`: which feed-forward neurons PowerInfer keeps on the GPU."""

import argparse

from effort.cli.options import bounded
from effort.errors import EffortError
from effort.io.files import expand, parse_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--activations", type=expand, metavar="DIR", help="a folder of activation_N.pt files")
    add("--text", type=expand, metavar="FILE", help="measure the activity of --model on this text")
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--counts", metavar="LIST_OR_FILE", help="neurons per layer: 5,6,... or a file")
    add("--budget", metavar="SIZE", help="GPU memory for neurons, such as 4GiB")
    add = parser.add_argument
    add("--model", metavar="PATH_OR_REPO", help="buckets or a checkpoint, for --text and --budget")
    summary = "how much of --text to measure (default: 8192)"
    add("--max-tokens", type=bounded(int, 1), default=8192, metavar="N", help=summary)
    add("--ranks", type=bounded(int, 1), metavar="N", help="measure with the first N ranks alone")
    add("--out", required=True, type=expand, metavar="FILE", help="the table to write")
    add("--force", action="store_true", help="replace an existing output")
    add("--quiet", action="store_true", help="print only warnings and errors")


def run(args: argparse.Namespace) -> None:
    import numpy as np

    from effort import store
    from effort.exchange.destination import Destination
    from effort.exchange.split import inputs, table
    from effort.io.progress import Progress

    budget = None if args.budget is None else parse_size(args.budget, "--budget")
    if not args.model and (args.text or budget is not None):
        raise EffortError("--text and --budget need --model")
    if args.ranks and not args.text:
        raise EffortError("--ranks applies to a measurement: add --text")
    progress = Progress(args.quiet)
    wanted = [] if args.counts is None else inputs.counts(args.counts)
    read = [args.activations or args.text]
    if args.counts is not None and not inputs.INLINE_COUNTS.fullmatch(args.counts):
        read.append(expand(args.counts))
    if args.model:
        folder, index = store.locate(args.model)
        neurons = inputs.neurons(folder, index)
        read.append(folder.path)
        if args.counts is not None:  # so that wrong counts are refused before a measurement
            table.choose([np.zeros(neurons.per_layer)] * neurons.layers, wanted)
    out = Destination(args.out, args.force, read)
    out.check_file()

    if args.text:
        from effort.exchange.split.measure import measure

        activity = measure(
            args.model, bool(index), args.ranks, args.text, args.max_tokens, progress
        )
    else:
        activity = inputs.activations(args.activations)
    sizes = [len(layer) for layer in activity]
    if args.model and sizes != [neurons.per_layer] * neurons.layers:
        raise EffortError(
            f"the activity is of {len(sizes)} layers with {sum(sizes)} neurons, but {folder.label} "
            f"has {neurons.layers} with {neurons.layers * neurons.per_layer}"
        )
    if budget is not None:
        if budget < neurons.bytes_each:
            raise EffortError(f"the budget is less than one neuron's {neurons.bytes_each} bytes")
        wanted = table.best_counts(activity, budget // neurons.bytes_each)
        progress.say(f"counts: {','.join(map(str, wanted))}")
    chosen = table.choose(activity, wanted)
    share = table.covered(activity, chosen)
    data = table.to_bytes(activity, chosen)
    with out.file(len(data)) as file:
        file.write(data)
    progress.say(f"{sum(wanted)} of {sum(sizes)} neurons cover {share:.1%} of the activity")
    progress.say(f"ready: {out.path}")
