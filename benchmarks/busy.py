"""A reply's speed beside twice as many busy processes as cores: all threads against one.

python benchmarks/busy.py --model BUCKETS [--tokens 64]
"""

import argparse
import contextlib
import statistics
import subprocess
import sys

import common
import replies

import effort

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", required=True)
parser.add_argument("--tokens", type=int, default=64)
parser.add_argument("--rounds", type=int, default=3)
args = parser.parse_args()
models = {n: replies.generator(*effort.load(args.model, threads=n)) for n in (1, None)}

print(f"{args.model}; {common.machine()}; tokens/s at effort 0.5, the median of {args.rounds}")
print(f"{'busy processes':16}{'one thread':>12}{'default':>10}{'ratio':>8}")
for count in (0, common.CORES // 2, 2 * common.CORES):
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(process.kill)
        rounds = [
            [replies.reply_speed(made, 0.5, args.tokens) for made in models.values()]
            for _ in range(args.rounds)
        ]
    one, default = map(statistics.median, zip(*rounds, strict=True))
    print(f"{count:<16}{one:12.1f}{default:10.1f}{default / one:8.2f}")
