"""The pictures that commands draw."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from effort.errors import EffortError
from effort.io import files

_KINDS = (".png", ".svg", ".pdf", ".jpg")


def check_path(path: Path) -> None:
    """Before the work, which may take long."""
    if path.suffix.lower() not in _KINDS:
        raise EffortError(f"{path}: a plot's name ends in one of {', '.join(_KINDS)}")
    if not path.parent.is_dir():
        raise EffortError(f"{path.parent}: no such folder")


@contextlib.contextmanager
def figure(path: Path, panels: int) -> Iterator[Sequence[Any]]:
    from matplotlib.figure import Figure

    picture = Figure(figsize=(5.5 * panels, 4), dpi=110, layout="constrained")
    yield picture.subplots(1, panels, squeeze=False)[0]
    with files.AtomicFile(path) as out:
        picture.savefig(out.file, format=path.suffix[1:].lower())


def label(axes: Any, title: str, x: str, y: str) -> None:
    axes.set(title=title, xlabel=x, ylabel=y)
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")


def lines(axes: Any, series: Mapping[str, Sequence[float]], title: str, x: str, y: str) -> None:
    for name, values in series.items():
        axes.plot(values, marker=".", label=name)
    axes.set_ylim(bottom=0)
    axes.xaxis.get_major_locator().set_params(integer=True)
    label(axes, title, x, y)


def quality(axes: Any, results: Sequence[Mapping[str, Any]], title: str) -> None:
    """`results` as `effort evaluate --json` prints them."""
    for method, name, mark in (("buckets", "buckets, by effort", "{:g}"), ("mlx", "MLX", "{}-bit")):
        points = sorted(
            (r["bits_read"], r["kl"], r["setting"]) for r in results if r["method"] == method
        )
        axes.plot([p[0] for p in points], [p[1] for p in points], marker="o", label=name)
        for bits, kl, setting in points:
            axes.annotate(mark.format(setting), (bits, kl), (5, 4), textcoords="offset points")
    axes.set_yscale("log")
    axes.margins(0.1)
    label(axes, title, "bits read per weight", "KL divergence from the source (lower is better)")
