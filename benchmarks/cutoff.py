"""Why rows are chosen by a histogram: its quality beside a cutoff estimated from the probes.

python benchmarks/cutoff.py --model BUCKETS --reference SOURCE --text FILE

The probes' rule runs on masked dense matrices, so this measures quality and never speed.
"""

import argparse
from pathlib import Path

import mlx.core as mx
import numpy as np

from effort import reference, store
from effort.formats import selection
from effort.io import files
from effort.quality import evaluation
from effort.runtime import loading
from effort.runtime.layers import Cost, Meter, Projection
from effort.runtime.model import Model

parser = argparse.ArgumentParser(description=__doc__)
for flag in ("--model", "--reference", "--text"):
    parser.add_argument(flag, required=True)
parser.add_argument("--windows", type=int, default=1)
args = parser.parse_args()
opened = store.open_store(args.model)


def by_probes(slots):
    """The original's rule: the probes times the inputs are a sample of all the products."""
    matrix = opened.matrix(slots[0])
    inputs, size = matrix.inputs, matrix.format.size
    means = matrix.tensors["bucket.stats"][:, 3].astype(np.float32).reshape(size, inputs)
    probes = abs(matrix.tensors["probes"].astype(np.float32))
    slices = reference.decode_rows(matrix, np.arange(size * inputs)).reshape(size, inputs, -1)

    def product(x, experts, effort):
        x = np.asarray(x)
        sample = np.sort(probes * abs(x[:, : len(probes)]), axis=1)
        cutoff = sample[:, -selection.rows_wanted(effort, len(probes)), None]
        read = abs(x) * means[:, None] >= cutoff
        y = sum((x * mask) @ rows for mask, rows in zip(read, slices, strict=True))
        return mx.array(y), mx.array(read.sum(axis=(0, 2)))

    return Projection(product, Cost(inputs * matrix.outputs, size * inputs, 0, 0))


def measure(model, effort):
    model.effort, model.dial.meter = effort, Meter()
    kl = [
        evaluation.compare(truth, evaluation.log_probabilities(model, window), window)[0]
        for truth, window in zip(truths, windows, strict=True)
    ]
    return model.dial.meter.share, np.mean(kl)


source, tokenizer = loading.load_dense(args.reference)
windows = evaluation.token_windows(tokenizer, files.read_text(Path(args.text)), args.windows, 512)
truths = [evaluation.log_probabilities(source, window) for window in windows]
probed = Model(opened.config, lambda slot: opened.tensors[slot.name].read(), by_probes)
shipped = loading.load_buckets(opened, None, "auto")
print("effort   probes: share, KL   histogram at that share: share, KL")
for effort in (0.3, 0.5, 0.7):
    share, kl = measure(probed, effort)
    ours = measure(shipped, share - 0.003)  # the histogram rounds up to a whole bin
    print(f"{effort:6}{share:15.3f}{kl:8.4f}{ours[0]:28.3f}{ours[1]:8.4f}")
