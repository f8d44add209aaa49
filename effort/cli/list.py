"""`effort list`: the models that `effort run` has cached."""

import argparse
import contextlib
import math
import sys
from typing import TYPE_CHECKING

from effort.errors import EffortError, one_line
from effort.io.files import size_text

if TYPE_CHECKING:
    from effort.store.cache import CachedModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> None:
    from effort.store import cache

    rows = [(one_line(model.name), _size(model), _bits(model)) for model in cache.every()]
    if not rows:
        where = one_line(str(cache.models_folder()))
        print(f"no model is cached in {where}: `effort run` adds one", file=sys.stderr)
        return
    width = max(len("NAME"), *(len(name) for name, _, _ in rows))
    for name, size, bits in [("NAME", "SIZE", "BITS"), *rows]:
        print(f"{name:{width}}  {size:>9}  {bits}")


def _size(model: "CachedModel") -> str:
    total = 0
    for path in model.folder.glob("*/**/*"):
        with contextlib.suppress(FileNotFoundError):  # a conversion may be at work
            total += path.stat().st_size
    return size_text(total)


def _bits(model: "CachedModel") -> str:
    """For each weight of the matrices."""
    from effort import store

    if model.stamp is None:
        return "unfinished"
    try:
        opened = store.open_store(model.buckets, small_files=False)
    except (EffortError, OSError):
        return "damaged"
    stored = sum(t.spec.nbytes for slot in opened.formats for t in opened.parts(slot).values())
    return f"{8 * stored / sum(math.prod(slot.shape) for slot in opened.formats):.1f}"
