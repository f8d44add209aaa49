"""Launches and bytes moved by the Metal encoders on Mistral-7B's shapes, for bf16 weights.

The figures are counted from the graph that the back end hands to MLX. Nothing runs, so this needs
no Mac and gives no speed. A launch is taken to read each input and write each output once.

    python benchmarks/metal_traffic.py
"""

from typing import NamedTuple

import mlx.core as mx

from effort.backends import PIPELINES
from effort.backends.metal import encoder, stages
from effort.backends.metal.trace import trace
from effort.formats import FP16, Q8, Format
from effort.io.arrays import BF16

SHAPES = {
    "wq, wo": (4096, 4096),
    "wk, wv": (1024, 4096),
    "w1, w3": (14336, 4096),
    "w2": (4096, 14336),
}


class Traffic(NamedTuple):
    launches: int
    bytes_moved: int


def traffic(outputs: int, inputs: int, fmt: Format, pipeline: str) -> Traffic:
    def launches(words: mx.array) -> list[mx.array]:
        weights = stages.Weights(words, words.shape, stages.SOURCE_TYPES.index(BF16))
        return list(encoder.graph(weights, fmt, pipeline).values())

    operations = trace(launches, mx.zeros((outputs, inputs), mx.uint16))
    moved = 0
    for operation in operations:
        written = sum(operation.output_bytes)
        # getProbes is handed the matrix, and reads only the weights that it writes.
        moved += written + (
            written if operation.name == "getProbes" else sum(operation.input_bytes)
        )
    return Traffic(len(operations), moved)


def main() -> None:
    print("| Matrix | Shape | Format | Pipeline | Launches | MB moved | Bytes a weight |")
    print("|---|---|---|---|---|---|---|")
    for name, (outputs, inputs) in SHAPES.items():
        for fmt in (FP16(), Q8()):
            for pipeline in PIPELINES:
                launches, moved = traffic(outputs, inputs, fmt, pipeline)
                print(
                    f"| {name} | {outputs} x {inputs} | {fmt.name} | {pipeline} | {launches} "
                    f"| {moved / 1e6:.0f} | {moved / outputs / inputs:.2f} |"
                )


if __name__ == "__main__":
    main()
