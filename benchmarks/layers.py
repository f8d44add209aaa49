"""Each layer's read, compute and write time, the ETA against the truth, and larger models.

python benchmarks/layers.py [--model SOURCE] [--format planes|q8|fp16] [--plot FILE]
"""

import argparse
import math
import re
import shutil
from pathlib import Path

import common
import numpy as np

from effort import store
from effort.cli import plots
from effort.families import config, layout

LINE = re.compile(
    r"layer \d+/\d+: .* in ([\d.]+) s \(read ([\d.]+), compute ([\d.]+), write ([\d.]+), "
    r"flush ([\d.]+)\), ETA ([\d.]+) (s|min)"
)
STAGES = ("read", "compute", "write", "flush")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default=common.SMOLLM2)
parser.add_argument("--format", choices=("planes", "q8", "fp16"), default="planes")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--plot", type=Path)
args = parser.parse_args()
source = common.local(args.model)


def weights(settings: config.Config) -> int:
    return sum(math.prod(slot.shape) for slot in layout.slots(settings))


def table(output: str) -> np.ndarray:
    """A row per layer: its seconds, the four stages, the ETA printed and the time really left."""
    found = LINE.findall(output)
    rows = np.array([line[:-1] for line in found], float)
    rows[:, -1] *= [60 if line[-1] == "min" else 1 for line in found]
    return np.column_stack([rows, rows[:, 0].sum() - rows[:, 0].cumsum()])


with common.workspace() as work:
    command = [
        *common.EFFORT,
        "convert",
        "--model",
        source,
        "--out",
        work / "out",
        f"--{args.format}",
    ]
    common.run(*command)
    common.check_conversion(source, work / "out")
    settings = store.open_store(work / "out").config
    tables = []
    for _ in range(args.rounds):
        shutil.rmtree(work / "out")
        tables.append(table(common.run(*command).output))

errors = [abs(rows[2, -2] / rows[2, -1] - 1) for rows in tables]
rows = tables[np.argsort(errors)[len(errors) // 2]]
print(f"{args.model}, {args.format}; {common.machine()}; the stages overlap")
print("layer" + "".join(f"{name:>9}" for name in ("seconds", *STAGES, "ETA", "left")))
for number, row in enumerate(rows, 1):
    print(f"{number:5}" + "".join(f"{value:9.3f}" for value in row))
print(f"the ETA's error after the third layer: {', '.join(f'{e:.0%}' for e in sorted(errors))}")
for name, family in (("Mistral-7B", "mistral"), ("Mixtral-8x7B", "mixtral")):
    scale = weights(config.complete({"model_type": family}, name)) / weights(settings)
    print(f"projected for {name}, if the disk keeps up: {rows[:, 0].sum() * scale:.0f} s")

if args.plot:
    with plots.figure(args.plot, 2) as (left, right):
        plots.lines(left, dict(zip(STAGES, rows.T[1:5], strict=True)), "stages", "layer", "seconds")
        plots.lines(
            right, {"ETA": rows[:, -2], "really left": rows[:, -1]}, "ETA", "layer", "seconds"
        )
