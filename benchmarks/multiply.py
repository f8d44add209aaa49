"""`bucket_mul` against effort on a 14336 x 4096 matrix, row selection included.

python benchmarks/multiply.py
"""

import functools

import common
import mlx.core as mx
import numpy as np
import torch

from effort import reference
from effort.backends import choose_encoder, choose_multiplier
from effort.formats import FP16, Q8, Matrix, Planes
from effort.io.arrays import to_float32

EFFORTS = (1.0, 0.75, 0.5, 0.25, 0.1)
COPIES = 8  # one matrix alone would sit in the cache, as no model's does

weights = common.random_bf16((14336, 4096))
x = np.random.default_rng(1).standard_normal(4096, np.float32)
dense = to_float32(weights)
multiplier = choose_multiplier("auto", print)


def each(product, copies, *arguments):
    return lambda: [product(copy, *arguments) for copy in copies]


def bucket_product(placed, effort):
    return np.asarray(placed(mx.array(x[None]), None, effort)[0])[0]


jobs = {"NumPy fp32": each(np.matmul, [dense.copy() for _ in range(COPIES)], x)}
for dtype in (torch.float32, torch.float16, torch.bfloat16):
    copies = [torch.tensor(dense, dtype=dtype) for _ in range(COPIES)]
    jobs[str(dtype).replace(".", " ")] = each(torch.mv, copies, torch.tensor(x, dtype=dtype))
peers = list(jobs)

for fmt in (Planes(), Q8(), FP16()):
    encode = functools.partial(choose_encoder("auto", "fused", print).encode, weights, fmt)
    matrices = [Matrix.whole(encode()) for _ in range(COPIES)]
    placed = [multiplier.place([matrix]) for matrix in matrices]
    for effort in EFFORTS:
        want = reference.bucket_mul(matrices[0], x, effort)
        if np.linalg.norm(bucket_product(placed[0], effort) - want) > 5e-3 * np.linalg.norm(want):
            raise SystemExit(f"{fmt.name} at effort {effort} differs from the reference")
        jobs[f"{fmt.name}, effort {effort}"] = each(bucket_product, placed, effort)

seconds = common.medians(jobs, rounds=7, rest=0.15)
best = min(seconds[name] for name in peers)
print(f"{common.machine()}; buckets on {multiplier.name}")
print(f"{'':20}{'ms':>8}{'x best dense':>14}")
for name, taken in seconds.items():
    print(f"{name:20}{taken / COPIES * 1e3:8.2f}{taken / best:14.2f}")
