"""The README's two plots, from what quality.py and generation.py left in the work folder.

python benchmarks/pictures.py --quality FILE --speed FILE --title TEXT --out docs/images
"""

import argparse
import json
import re
from pathlib import Path

from matplotlib.ticker import NullFormatter

from effort.cli import plots

# A series: its legend, its colour, and a pattern for its rows' names that captures their labels.
SERIES = (
    ("Planes, by effort", "tab:blue", r"Planes, effort ([\d.]+)"),
    ("Planes, fewer ranks loaded", "tab:cyan", r"Planes, (\d ranks), effort 1"),
    ("llama.cpp, K-quants calibrated", "tab:red", r"llama.cpp (.*)"),
    ("MLX", "tab:gray", r"MLX (.*)"),
)

parser = argparse.ArgumentParser(description=__doc__)
for flag in ("--quality", "--speed", "--out"):
    parser.add_argument(flag, type=Path, required=True)
parser.add_argument("--title", required=True)
args = parser.parse_args()
quality, speed = (json.loads(path.read_text()) for path in (args.quality, args.speed))


def draw(name, across, x_label):
    with plots.figure(args.out / name, 1) as (axes,):
        axes.figure.set_size_inches(7, 4.4)
        for legend, colour, pattern in SERIES:
            found = filter(None, (re.fullmatch(pattern, row) for row in across if row in quality))
            points = sorted((across[m[0]], quality[m[0]]["kl"], m[1]) for m in found)
            if points:
                mark = "o-" if legend.startswith("Planes") else "s"
                axes.plot(*list(zip(*points, strict=True))[:2], mark, color=colour, label=legend)
            for x, kl, label in points:
                offset = {"tab:blue": (-22, -13), "tab:red": (-32, -14)}.get(colour, (6, 4))
                style = {"textcoords": "offset points", "fontsize": "small", "color": colour}
                axes.annotate(label, (x, kl), offset, **style)
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.margins(0.1)
        plots.label(axes, args.title, x_label, "KL from the unchanged model (lower is better)")


draw("quality.png", {row: r["bits_read"] for row, r in quality.items()}, "bits read per weight")
draw(
    "speed.png", {row: r["reply"] for row, r in speed.items()}, "tokens per second of a reply, CPU"
)
