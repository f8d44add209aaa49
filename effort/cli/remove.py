"""`effort remove`: delete kept models."""

import argparse

from effort.errors import EffortError, one_line
from effort.io.terminal import warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names", metavar="NAME", nargs="+", help="its name in the list, or its source"
    )


def run(args: argparse.Namespace) -> None:
    from effort.io import sources
    from effort.store import kept, removal

    models = {}
    for name in args.names:
        model = kept.named(name) or kept.for_source(name)
        if not name or not model.record.exists():
            raise EffortError(f"no model is kept as {name}: `effort list` shows those that are")
        models[model.folder] = model
    for model in models.values():
        others = removal.remove(model)
        print(one_line(f"removed {model.name}"))
        for path in others:
            warn(f"left {path}, which effort did not write")
        if not model.is_local:
            command = f"hf cache rm model/{sources.split_repository(model.source)[0]}"
            print(one_line(f"its download stays in the Hub's cache: `{command}` deletes that"))
