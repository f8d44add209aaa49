"""Converting, whole process, beside llama-quantize, mlx_lm convert and cp.

python benchmarks/whole_process.py --llama-cpp DIR [--model SOURCE] [--rounds 3]
"""

import argparse
import shutil
import statistics
import sys
from pathlib import Path

import common
from common import EFFORT, run

from effort import store

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default=common.SMOLLM2)
parser.add_argument("--llama-cpp", type=Path, required=True, help="a native build's bin folder")
parser.add_argument("--rounds", type=int, default=3)
args = parser.parse_args()
source = common.local(args.model)

with common.workspace() as work:
    out, gguf = work / "out", work / "f16.gguf"
    convert = [*EFFORT, "convert", "--model", source, "--out", out]
    run(*convert, "--planes", "--q8", "--fp16")
    for kind in ("Planes", "Q8", "FP16"):
        common.check_conversion(source, out / store.index_name(kind))
    run(*EFFORT, "export", "--model", source, "--format", "gguf", "--dtype", "f16", "--out", gguf)

    mlx = [sys.executable, "-m", "mlx_lm", "convert", "--hf-path", source]
    quantize = args.llama_cpp / "llama-quantize"
    jobs = {
        "effort --planes": [*convert, "--planes"],
        "effort --q8": [*convert, "--q8"],
        "effort --fp16": [*convert, "--fp16"],
        "llama-quantize Q8_0": [quantize, gguf, out / "q8.gguf", "Q8_0", common.CORES],
        "mlx_lm convert, 8-bit": [*mlx, "--mlx-path", out / "mlx", "-q", "--q-bits", "8"],
        "cp": ["cp", *source.glob("*.safetensors"), out],
        "cp, then sync": ["sh", "-c", 'cp "$@" && sync', "cp", *source.glob("*.safetensors"), out],
    }

    def fresh(command: list[object], **environment: str) -> common.Run:
        shutil.rmtree(out)
        out.mkdir()
        return run(*command, **environment)

    runs: dict[str, list[common.Run]] = {name: [] for name in jobs}
    for _ in range(args.rounds):
        for name, command in jobs.items():
            runs[name].append(fresh(command))
    first = fresh(jobs["effort --planes"], XDG_CACHE_HOME=str(work / "empty"))

seconds = {name: statistics.median(r.seconds for r in found) for name, found in runs.items()}
print(f"{args.model}; {common.machine()}; median of {args.rounds}")
print(f"{'':24}{'seconds':>8}{'range':>14}{'x llama':>9}{'x cp':>7}{'peak GB':>9}")
for name, found in runs.items():
    spread = f"{min(r.seconds for r in found):.2f}-{max(r.seconds for r in found):.2f}"
    ratios = (
        f"{seconds[name] / seconds['llama-quantize Q8_0']:9.2f}{seconds[name] / seconds['cp']:7.2f}"
    )
    print(
        f"{name:24}{seconds[name]:8.2f}{spread:>14}{ratios}{max(r.peak for r in found) / 1e9:9.2f}"
    )
print(
    f"the first run, compiling its kernels: {first.seconds - seconds['effort --planes']:.1f} s more"
)
helps = [run(sys.executable, "-m", "effort.convert", "--help").seconds for _ in range(5)]
print(f"--help: {statistics.median(helps):.2f} s")
