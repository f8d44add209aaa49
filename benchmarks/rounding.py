"""What the CPU kernels' integers cost: the KL with them, and with the same weights in fp32.

python benchmarks/rounding.py --model SOURCE --text FILE FOLDER...
"""

import argparse
from pathlib import Path
from unittest import mock

import mlx.core as mx
import numpy as np

import effort
from effort.backends.cpu.decoder import decode
from effort.backends.cpu.multiplier import CpuMultiplier
from effort.io import files
from effort.quality import evaluation
from effort.runtime import loading

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", required=True)
parser.add_argument("--text", type=Path, required=True)
parser.add_argument("--windows", type=int, default=4, help="of 256 tokens")
parser.add_argument("folders", nargs="+", help="converted from a model without experts")
args = parser.parse_args()


def exactly(_, matrices):
    (dense,) = map(decode, matrices)
    return lambda x, *_: (mx.array(np.asarray(x) @ dense.T), mx.zeros(len(x)))


def divergence(folder):
    model, _ = effort.load(folder, backend="cpu")
    ours = (evaluation.log_probabilities(model, window) for window in windows)
    return np.mean([(np.exp(p) * (p - q)).sum(axis=1) for p, q in zip(truths, ours, strict=True)])


source, tokenizer = loading.load_dense(args.model)
windows = evaluation.token_windows(
    tokenizer, files.read_text(args.text)[:50_000], args.windows, 256
)
truths = [evaluation.log_probabilities(source, window) for window in windows]
for folder in args.folders:
    with mock.patch.object(CpuMultiplier, "place", exactly):
        exact = divergence(folder)
    rounded = divergence(folder)
    print(f"{folder}: {exact:.5f} in fp32, {rounded:.5f} by the kernels: {rounded / exact:.3f}x")
