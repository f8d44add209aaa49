"""`effort list`: the models that `effort run` has cached."""

import argparse
import contextlib
from pathlib import Path

from effort.errors import EffortError, one_line
from effort.io.files import size_text
from effort.io.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> None:
    from effort.quality.inspection import inspect
    from effort.store import cache

    rows = [("NAME", "SIZE", "BITS")]
    for model in cache.every():
        try:
            facts = None if model.stamp is None else inspect(model.buckets)
            bits = f"{facts['bits_with_head']:.1f}" if facts else "unfinished"
        except (EffortError, OSError):
            bits = "damaged"
        rows.append((one_line(model.name), _size(model.folder), bits))
    if not rows[1:]:
        say(f"no model is cached in {cache.models_folder()}: `effort run` adds one")
        return
    width = max(len(name) for name, _, _ in rows)
    for name, size, bits in rows:
        print(f"{name:{width}}  {size:>9}  {bits}")


def _size(folder: Path) -> str:
    total = 0
    for path in folder.glob("*/**/*"):
        with contextlib.suppress(FileNotFoundError):  # a conversion may be at work
            total += path.stat().st_size
    return size_text(total)
