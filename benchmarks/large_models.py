"""Memory and time on random weights of Mistral-7B's and Mixtral-8x7B's real shapes.

python benchmarks/large_models.py [--full]     (up to 30 GB of disk, all deleted again)
"""

import argparse
import shutil
import sys
from pathlib import Path

import common
from common import EFFORT, run

from effort import store
from effort.runtime import memory

LOAD = "import sys; from effort import store; from effort.runtime import loading; "
LOAD += "loading.load_buckets(store.open_store(sys.argv[1]), None, 'auto')"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--full", action="store_true", help="also all 32 layers of Mistral-7B")
args = parser.parse_args()


def convert(source: Path, kind: str, load: bool = False) -> common.Run:
    out = source.with_name("out")
    done = run(*EFFORT, "convert", "--model", source, "--out", out, f"--{kind.lower()}")
    common.check_conversion(source, out / store.index_name(kind))
    size = sum(path.stat().st_size for path in out.iterdir()) / 1e9
    print(
        f"{source.name:32}{kind:7}{size:7.1f} GB{done.seconds:7.1f} s{done.peak / 2**30:7.2f} GiB"
    )
    if load:
        ratio = run(sys.executable, "-c", LOAD, out).peak / memory.needed(
            store.open_store(out), None
        )
        print(f"  loading it peaks at {ratio:.2f}x its tensors")
    shutil.rmtree(out)
    return done


print(common.machine())
with common.workspace() as work:
    warm = common.random_checkpoint(work / "warm-up", "mistral", 1)
    run(*EFFORT, "convert", "--model", warm, "--out", warm, "--planes", "--q8", "--fp16")
    for layers, experts in ((1, 8), (3, 8), (1, 24)):
        name = f"Mixtral, {layers} x {experts} experts"
        source = common.random_checkpoint(work / name, "mixtral", layers, num_local_experts=experts)
        convert(source, "Planes", load=layers == 3)
        convert(source, "Q8")
        convert(source, "FP16")
        shutil.rmtree(source)

    seconds = []
    for layers in (2, 20, 32) if args.full else (2, 20):
        # Tiny embeddings in the pair, so that they do not flatter the ratio.
        changes = {} if layers == 32 else {"vocab_size": 256}
        source = common.random_checkpoint(
            work / f"Mistral, {layers} layers", "mistral", layers, **changes
        )
        seconds.append(convert(source, "Planes", load=layers == 32).seconds)
        if layers == 32:
            convert(source, "Q8", load=True)
        shutil.rmtree(source)
    print(f"ten times the layers: {seconds[1] / seconds[0]:.1f}x the time")
