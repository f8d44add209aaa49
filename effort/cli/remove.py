"""`effort remove`: delete cached models."""

import argparse

from effort.errors import EffortError, one_line
from effort.io.terminal import warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="+", help="as listed, or its source")


def run(args: argparse.Namespace) -> None:
    from effort.io import files, sources
    from effort.store import cache, removal

    models = {}
    for name in args.names:
        model, listed = cache.for_source(name), cache.named(name)
        if listed and listed.folder != model.folder:
            raise EffortError(
                f"{name} could be {model.source} or the model cached from {listed.source}: "
                "give a full path, or run this in another folder"
            )
        if not name or not model.record.exists():
            raise EffortError(f"no model is cached as {name}: `effort list` shows those that are")
        models[model.folder] = model
    for model in models.values():
        with files.locked(model.folder):
            removal.delete(model)
        print(one_line(f"removed {model.name}"))
        for path in sorted(model.folder.rglob("*")):
            if not path.is_dir():
                warn(f"left {path}, which effort did not write")
        if not model.is_local:
            command = f"hf cache rm model/{sources.split_repository(model.source)[0]}"
            print(one_line(f"its download stays in the Hub's cache: `{command}` deletes that"))
