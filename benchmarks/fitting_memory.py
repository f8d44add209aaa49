"""A fit's peak memory on random weights of Mistral-7B's shapes, and how it grows.

python benchmarks/fitting_memory.py [--layers N] [--format NAME...]
python benchmarks/fitting_memory.py --growth
"""

import argparse
import shutil
from pathlib import Path

import common
import mistral_common
from common import EFFORT, run

TOKENIZER = Path(mistral_common.__file__).parent / "data" / "tokenizer.model.v1"
QUARTER = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8}
QUARTER |= {"num_key_value_heads": 2}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--layers", type=int, default=2)
summary = "with more layers and more experts, at a quarter of the width and on 1,024 tokens"
parser.add_argument("--growth", action="store_true", help=summary)
parser.add_argument("--format", nargs="+", default=["buckets"])
args = parser.parse_args()


def measure(family: str, layers: int, *flags: object, **changes: int) -> None:
    with common.workspace() as work:
        source = common.random_checkpoint(work / "source", family, layers, **changes)
        shutil.copy(TOKENIZER, source / "tokenizer.model")
        flags += "--bits", 3.5, "--format", *args.format
        done = run(*EFFORT, "convert", "--model", source, "--out", work / "fit", *flags)
    assert done.output.count("result: KL") == len(args.format)  # each was read back and run
    tokens = done.output.partition("calibration: ")[2].split()[0]
    experts = changes.get("num_local_experts", 1)
    print(f"{layers:6}{experts:8}{tokens:>8}{done.peak / 1e9:9.2f}", flush=True)


print("layers experts  tokens  peak GB")
if args.growth:
    for layers in (2, 8):
        measure("mistral", layers, "--calibration-tokens", 1024, **QUARTER)
    for experts in (4, 16):
        measure("mixtral", 1, "--calibration-tokens", 1024, num_local_experts=experts, **QUARTER)
else:
    measure("mistral", args.layers)
