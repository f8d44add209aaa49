"""What the Metal back end asks of a GPU on Mistral-7B's shapes: launches, bytes and operations.

Launches and bytes are counted from the graph that the back end hands to MLX, and a launch is taken
to read each input and write each output once. Operations are counted from what clang (of the
`ziglang` package) makes of the Planes product's inner loop. Nothing runs, so this needs no Mac and
gives no speed.

    python benchmarks/metal_traffic.py
"""

import re
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

from effort.backends import PIPELINES
from effort.backends.metal import kernel, stages
from effort.backends.metal.kernel import ceil_div
from effort.backends.metal.multiplier import MetalMultiplier
from effort.backends.metal.ordered import OrderedProduct
from effort.backends.metal.planes import PlanesProduct
from effort.backends.metal.table import KERNELS
from effort.backends.metal.trace import Operation, trace
from effort.formats import FP16, Q8, Format, Planes
from effort.io.arrays import BF16

FORMATS = (Planes(), Q8(), FP16())
# A dense layer's matrices, in the groups that share an input.
LAYER = (
    {"wq": (4096, 4096), "wk": (1024, 4096), "wv": (1024, 4096)},
    {"wo": (4096, 4096)},
    {"w1": (14336, 4096), "w3": (14336, 4096)},
    {"w2": (4096, 14336)},
)

RIG = Path(__file__).parents[1] / "tests/metal/rig"  # has the declarations of Metal's library
LANE_BYTES = 8  # of each row
INNER_LOOP = """
#include "metal.h"
#include "common.h"
#include "tile.h"
#include "planes.h"
#include "columns.h"
void loop(device float* y, device const ulong* list, device const ulong* planes,
          device const uchar* scales, uint step, uint end, uint last, uint rank_words, uint one) {
  float sums[EF_SUMS];
  EF_UNROLL for (int k = 0; k < EF_SUMS; k++) sums[k] = y[k];
  EfCursor cursor = {0u, as_type<uint2>(list[0])};
  ef_add_columns<READ>(sums, cursor, list, step, end, last, planes, rank_words, scales, one);
  EF_UNROLL for (int k = 0; k < EF_SUMS; k++) y[k] = sums[k];
}
"""
# These only name a register or a part of one, or are the address inside a load.
FREE = re.compile(r"= (phi|bitcast|extractelement|zext|trunc|getelementptr) ")


class Traffic(NamedTuple):
    launches: int
    bytes_moved: int


def traffic(outputs: int, inputs: int, fmt: Format, pipeline: str) -> Traffic:
    """Of converting a bf16 matrix."""

    def launches(words: mx.array) -> list[mx.array]:
        weights = stages.Weights(words, words.shape, stages.SOURCE_TYPES.index(BF16))
        return list(KERNELS[fmt].graph(weights, fmt, pipeline).values())

    operations = trace(launches, mx.zeros((outputs, inputs), mx.uint16))
    moved = 0
    for operation in operations:
        written = sum(operation.output_bytes)
        # getProbes is handed the matrix, and reads only the weights that it writes.
        moved += written + (
            written if operation.name == "getProbes" else sum(operation.input_bytes)
        )
    return Traffic(len(operations), moved)


def unfilled_product(fmt: Format, outputs: int, inputs: int, experts: int = 1) -> Any:
    """A product whose arrays have their shapes and take no memory."""

    def array(dtype: mx.Dtype, *shape: int) -> mx.array:
        return mx.zeros((experts, *shape), dtype)

    if isinstance(fmt, Planes):
        n = ceil_div(outputs, fmt.size)
        rows, scales = array(mx.uint64, fmt.ranks, inputs, 2 * n), array(mx.uint8, inputs, n)
        norms, factors = array(mx.float32, inputs), array(mx.float32, n * fmt.size)
        return PlanesProduct(rows, scales, norms, factors, outputs)
    count, pairs = fmt.size * inputs, fmt.outlier_count(outputs) if isinstance(fmt, Q8) else 0
    buckets, outliers = array(mx.uint32, count, ceil_div(outputs, 32)), array(mx.uint32, count, 8)
    means, ranges = array(mx.uint16, count), array(mx.uint32, count)
    return OrderedProduct(buckets, means, ranges, outliers, fmt.size, outputs, inputs, pairs)


def product_operations(
    members: list[Any], inputs: int, vectors: int, effort: float, routed: bool = False
) -> list[Operation]:
    """Of products that share an input. Their four arrays are traced too, so none is filled."""

    def multiply(x: mx.array, experts: mx.array, *arrays: mx.array) -> list[mx.array]:
        traced = [type(m)(*arrays[4 * at : 4 * at + 4], *m[4:]) for at, m in enumerate(members)]
        results = MetalMultiplier().together(traced)(x, experts if routed else None, effort)
        return [array for result in results for array in result]

    x, experts = mx.zeros((vectors, inputs)), mx.zeros(vectors, mx.uint32)
    return trace(multiply, x, experts, *(array for member in members for array in member[:4]))


def layer_launches(fmt: Format, effort: float) -> int:
    """Of our kernels, for one token."""
    count = 0
    for group in LAYER:
        members = [unfilled_product(fmt, *shape) for shape in group.values()]
        operations = product_operations(members, next(iter(group.values()))[1], 1, effort)
        count += sum(operation.name in kernel.names() for operation in operations)
    return count


def operations_per_byte(depth: int) -> float:
    """Of planesMul's loop over the columns of which `depth` ranks are read, loads included."""
    command = [sys.executable, "-m", "ziglang", "clang", "-xclcpp", "-cl-std=clc++2021"]
    command += [
        "-cl-no-stdinc",
        "-Xclang",
        "-cl-ext=-all,+cl_khr_fp16,+__opencl_c_generic_address_space",
    ]
    command += ["-O2", "-fno-vectorize", "-fno-slp-vectorize", "-S", "-emit-llvm", "-o-"]
    command += [f"-I{RIG}", f"-I{kernel.FOLDER}", f"-DREAD={depth}u", "-"]
    code = subprocess.run(command, input=INNER_LOOP, stdout=subprocess.PIPE, text=True, check=True)
    blocks = re.findall(r"^(\d+):.*\n((?:  .*\n)+)", code.stdout, re.MULTILINE)
    (loop,) = (body for label, body in blocks if re.search(rf"label %{label}\b", body))
    assert loop.count("@llvm.fma") == 4 * LANE_BYTES, "the loop must hold one column's weights"
    return sum(not FREE.search(line) for line in loop.splitlines()) / (LANE_BYTES * depth)


def main() -> None:
    print("| Converting | Shape | Format | Pipeline | Launches | MB moved | Bytes per weight |")
    print("|---|---|---|---|---|---|---|")
    for (outputs, inputs), name in {s: n for group in LAYER for n, s in group.items()}.items():
        for fmt in FORMATS:
            for pipeline in PIPELINES:
                launches, moved = traffic(outputs, inputs, fmt, pipeline)
                print(
                    f"| {name} | {outputs} x {inputs} | {fmt.name} | {pipeline} | {launches} "
                    f"| {moved / 1e6:.0f} | {moved / outputs / inputs:.2f} |"
                )
    print("\n| Launches per token and dense layer | Effort 1 | Effort 0.5 |\n|---|---|---|")
    for fmt in FORMATS:
        print(f"| {fmt.name} | {layer_launches(fmt, 1.0)} | {layer_launches(fmt, 0.5)} |")
    print("\n| Ranks read of a Planes column | Operations per byte |\n|---|---|")
    for depth in range(1, Planes.all_ranks + 1):
        print(f"| {depth} | {operations_per_byte(depth):.1f} |")


if __name__ == "__main__":
    main()
