"""The plots that commands draw."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from effort.errors import EffortError, one_line
from effort.io import files

if TYPE_CHECKING:
    from effort.quality.evaluation import Measurement

_KINDS = (".png", ".svg", ".pdf", ".jpg")


def check_path(path: Path) -> None:
    """Refuse a path that no plot can be saved to, before the long work begins."""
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


def quality(axes: Any, rows: Sequence["Measurement"], title: str) -> None:
    """KL against size on the disk, or against bits read where efforts or simulations are shown."""
    by_size = all(row.method == "file" for row in rows)
    for _, group in itertools.groupby(rows, lambda row: (row.method, row.model)):
        points = sorted(group, key=lambda row: row.bits_read)
        first, kls = points[0], [row.kl for row in points]
        xs = [(row.size or 0) / 1e9 if by_size else row.bits_read for row in points]
        name = "MLX, simulated" if first.method == "mlx" else first.model[-40:]
        name = one_line(name).replace("$", r"\$")  # or it would be read as a formula
        axes.errorbar(xs, kls, [row.kl_error for row in points], marker="o", capsize=2, label=name)
        for x, row in zip(xs, points, strict=True):
            if row.setting:
                mark = f"{row.setting:g}{'-bit' * (row.method == 'mlx')}"
                axes.annotate(mark, (x, row.kl), (5, 4), textcoords="offset points")
    axes.set_yscale("log" if any(row.kl for row in rows) else "linear")
    axes.margins(0.1)
    x_label = "size on the disk, GB" if by_size else "bits read per weight"
    label(axes, title, x_label, "KL from the reference (lower is better)")
