"""Active weights multiplied per second, for several models beside the first.

python benchmarks/throughput.py FOLDER FOLDER... [--effort 0.5]
"""

import argparse
import statistics

import common
import replies

import effort
from effort.runtime.engine import Settings
from effort.runtime.model.meter import Meter

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folders", nargs="+")
parser.add_argument("--effort", type=float, default=0.5)
parser.add_argument("--tokens", type=int, default=32)
parser.add_argument("--rounds", type=int, default=5)
args = parser.parse_args()


def active_weights(engine):
    """Those that one token's products stand for, whichever share of their rows is read."""
    meter = Meter()
    list(engine.run([0], Settings(args.effort, 1), meter))
    return meter.totals().weights + meter.totals(head=True).weights


engines = [replies.generator(*effort.load(folder)) for folder in args.folders]
weights = list(map(active_weights, engines))
rounds = [
    [replies.reply_speed(e, args.effort, args.tokens) for e in engines] for _ in range(args.rounds)
]
speeds = list(map(statistics.median, zip(*rounds, strict=True)))
print(f"{common.machine()}; effort {args.effort}; the median of {args.rounds}")
for folder, count, speed in zip(args.folders, weights, speeds, strict=True):
    ratio = count * speed / (weights[0] * speeds[0])
    print(f"{folder}: {count / 1e9:.2f} billion weights, {speed:.1f} tokens/s, {ratio:.2f}x")
