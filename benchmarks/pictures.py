"""The plots of KL, from what fitting.py and quality.py left in the work folder.

python benchmarks/pictures.py --title TEXT [--fits FILE] [--quality FILE]
"""

import argparse
import json
import re
from pathlib import Path

from matplotlib.ticker import LogLocator, NullFormatter

from effort.cli import plots

# A series: its legend, its colour and mark, where its labels go, and a pattern for its rows' names
# that captures those labels.
SERIES = (
    ("effort's buckets", "tab:blue", "o-", (0, 0), r"buckets:.*()"),
    ("effort's GGUF", "tab:green", "o-", (0, 0), r"gguf:.*()"),
    ("effort's MLX", "tab:purple", "o-", (0, 0), r"mlx:.*()"),
    ("Planes, by effort", "tab:blue", "o-", (-22, -13), r"Planes, effort ([\d.]+)"),
    ("Planes, fewer ranks loaded", "tab:cyan", "o-", (6, 4), r"Planes, (\d ranks), effort 1"),
    ("llama.cpp, with an importance matrix", "tab:red", "s", (6, 4), r"(?:llama.cpp )?(I?Q\d_\w+)"),
    ("mlx_lm convert", "tab:gray", "s", (6, 4), r"MLX[ -](.*)"),
)

parser = argparse.ArgumentParser(description=__doc__)
for flag in ("--fits", "--quality"):
    parser.add_argument(flag, type=lambda path: json.loads(Path(path).read_text()), metavar="FILE")
parser.add_argument("--title", required=True)
parser.add_argument("--out", type=Path, default=Path("docs/images"))
args = parser.parse_args()


def draw(name, rows, across, x_label):
    with plots.figure(args.out / name, 1) as (axes,):
        axes.figure.set_size_inches(7, 4.4)
        for legend, colour, mark, offset, pattern in SERIES:
            found = filter(None, (re.fullmatch(pattern, row) for row in across if row in rows))
            points = sorted((across[m[0]], rows[m[0]]["kl"], m[1]) for m in found)
            if points:
                axes.plot(*list(zip(*points, strict=True))[:2], mark, color=colour, label=legend)
            for x, kl, label in points:
                style = {"textcoords": "offset points", "fontsize": "small", "color": colour}
                axes.annotate(label, (x, kl), offset, **style)
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.margins(0.12)
        plots.label(axes, args.title, x_label, "KL from the unchanged model (lower is better)")


if args.fits:
    memory = {name: row["bytes"] / 1e9 for name, row in args.fits.items()}
    draw("memory.png", args.fits, memory, "GB of weights in memory")
if args.quality:
    bits = {name: row["bits_read"] for name, row in args.quality.items()}
    draw("quality.png", args.quality, bits, "bits read per weight")
