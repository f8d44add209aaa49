"""What the Metal route adds to a model's KL from its source, over the reference's own products.

On a Mac the kernels run on the GPU. On Linux they run in the tests' rig, at about a second a token
for SmolLM2-135M, and attention is put in fp16 as it would be on a GPU.

    python benchmarks/metal_quality.py SOURCE BUCKETS TEXT --effort 0.5
"""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from effort import reference
from effort.backends import Product
from effort.backends.metal import kernel
from effort.backends.plain import ReferenceMultiplier
from effort.formats import Matrix
from effort.quality import evaluation
from effort.runtime.loading import load, load_dense
from effort.runtime.model import kvcache
from effort.runtime.model.route import Feed


def decoding_once(_: object, matrices: Sequence[Matrix]) -> Product:
    """The reference's product, but with each row decoded once for all the vectors."""
    (matrix,) = matrices

    def product(x: mx.array, _: mx.array | None, effort: float) -> tuple[mx.array, mx.array]:
        vectors = np.asarray(x)
        chosen = np.zeros((len(vectors), matrix.ranks * matrix.inputs), bool)
        for row, vector in zip(chosen, vectors, strict=True):
            row[reference.select_rows(matrix, vector, effort)] = True
        y = np.zeros((len(vectors), matrix.outputs))
        for rows in np.array_split(np.flatnonzero(chosen.any(axis=0)), 64):
            taken = vectors[:, rows % matrix.inputs] * chosen[:, rows]
            y += taken @ reference.decode_rows(matrix, rows)
        return mx.array(y.astype(np.float32)), mx.array(chosen.sum(axis=1))

    return product


@contextlib.contextmanager
def rig() -> Iterator[None]:
    from tests.metal.rig import Rig
    from tests.metal.rig.native import Runner

    with tempfile.TemporaryDirectory() as folder:
        stand_in = Rig(Runner(Path(folder)))
        stand_in.launches = mock.Mock(append=lambda launch: None)
        mx.disable_compile()
        with (
            mock.patch.object(mx.fast, "metal_kernel", stand_in.metal_kernel),
            mock.patch.object(kernel, "has_device", lambda: True),
        ):
            yield


def divergence(truth: np.ndarray, ours: np.ndarray) -> float:
    return float((np.exp(truth) * (truth - ours)).sum(axis=1).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("source", "buckets", "text"):
        parser.add_argument(name)
    parser.add_argument("--effort", type=float, default=1.0)
    parser.add_argument("--tokens", type=int, default=64)
    args = parser.parse_args()

    source, tokenizer = load_dense(args.source)
    text = Path(args.text).read_text("utf-8")[: 100 * args.tokens]
    (window,) = evaluation.token_windows(tokenizer, text, 1, args.tokens + 1)
    truth, tokens = evaluation.log_probabilities(source, window), mx.array(window[None, :-1])
    with mock.patch.object(ReferenceMultiplier, "place", decoding_once):
        exact, _ = load(args.buckets, args.effort, backend="reference")
    exact_kl = divergence(truth, evaluation.log_probabilities(exact, window))
    print(f"the reference: KL {exact_kl:.5f}", flush=True)

    on_gpu = kernel.has_device()
    with contextlib.nullcontext() if on_gpu else rig():
        model, _ = load(args.buckets, backend="metal")
        if not on_gpu:
            kvcache.narrow(model)
        route = model.route
        passes = {"a reply's kernels": lambda feed: route.decode([feed], args.effort)[0]}
        if args.effort == 1:  # below that, a prompt takes a reply's kernels
            passes["a prompt's kernels"] = lambda feed: route.prefill(feed, 1.0, logits=True)
        for name, run in passes.items():
            ours = np.array(nn.log_softmax(run(Feed(tokens, route.new_cache()))))
            kl = divergence(truth, ours)
            print(f"{name}: KL {kl:.5f}, {kl / exact_kl:.3f}x", flush=True)


if __name__ == "__main__":
    main()
