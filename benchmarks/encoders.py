"""Every back end's GB/s of bf16 weights on Mistral-7B's shapes, beside a copy and mx.quantize.

python benchmarks/encoders.py [--reference]

Metal is timed only on a real GPU. metal_traffic.py counts its launches and bytes anywhere.
"""

import argparse
import functools

import common
import mlx.core as mx
import numpy as np

from effort.backends import PIPELINES, choose_encoder
from effort.backends.metal.encoder import MetalEncoder
from effort.formats import FP16, Q8, Planes
from effort.pipeline.arena import Arena

SHAPES = {"q, o": (4096, 4096), "k, v": (1024, 4096), "up": (14336, 4096), "down": (4096, 14336)}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--reference", action="store_true", help="also time NumPy: it takes minutes")
parser.add_argument("--rounds", type=int, default=9)
args = parser.parse_args()

encoders = [
    choose_encoder(name, "fused", print) for name in ("cpu", "reference")[: 1 + args.reference]
]
if mx.metal.is_available():
    encoders += [MetalEncoder(pipeline) for pipeline in PIPELINES]


def encode(encoder, weights, fmt, arena):
    return encoder.encode(weights, fmt, arena.reset())


def quantize(array):
    mx.eval(mx.quantize(array, 64, 8))


print(common.machine())
for label, shape in SHAPES.items():
    weights = common.random_bf16(shape)
    bits, arena = weights.view(np.uint16), Arena(2 * weights.nbytes)
    # Like the encoders, the copy writes to memory that has been touched before.
    jobs = {"copy, one thread": functools.partial(np.copyto, np.empty_like(bits), bits)}
    jobs["mx.quantize, 8-bit"] = functools.partial(quantize, mx.array(bits).view(mx.bfloat16))
    for encoder in encoders:
        for fmt in (Planes(), FP16(), Q8()):
            job = jobs[f"{encoder.name}, {fmt.name}"] = functools.partial(
                encode, encoder, weights, fmt, arena
            )
            common.check_columns(weights, job(), fmt)
    seconds = common.medians(jobs, args.rounds)
    print(f"{f'{label}: {shape[0]} x {shape[1]}':28}{'ms':>8}{'GB/s':>8}{'x copy':>8}")
    for name, taken in seconds.items():
        ratio = taken / seconds["copy, one thread"]
        print(f"  {name:26}{taken * 1e3:8.1f}{weights.nbytes / taken / 1e9:8.2f}{ratio:8.1f}")
