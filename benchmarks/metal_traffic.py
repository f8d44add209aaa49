"""What each of the Metal back end's jobs asks of a GPU, on Mistral-7B's matrices.

Launches and bytes are counted from the graph that the back end hands to MLX, and a launch is taken
to read each input and write each output once. Operations are counted from what clang (of the
`ziglang` package) makes of the Planes product's inner loop. Nothing runs, so this needs no Mac and
gives no speed.

    python benchmarks/metal_traffic.py
"""

import copy
import itertools
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.metal_trace import Operation, trace
from effort.backends import PIPELINES
from effort.backends.metal import kernel, stages
from effort.backends.metal.kernel import ceil_div
from effort.backends.metal.multiplier import MetalMultiplier
from effort.backends.metal.ordered import OrderedMatmul
from effort.backends.metal.packed import ExpertLayout, PackedWords
from effort.backends.metal.rotated import RotatedMatmul
from effort.backends.metal.table import KERNELS
from effort.formats import FP16, Q8, Fitted, Format, Planes
from effort.io.arrays import BF16

FORMATS = (Planes(), Q8(), FP16())
DEPTH_SHARES = {2: 0.1, 3: 0.25, 4: 0.35, 5: 0.2, 6: 0.05, 8: 0.05}  # of columns: a mean of 4.05
# A dense layer's matrices, in the groups that share an input.
LAYER = (
    {"wq": (4096, 4096), "wk": (1024, 4096), "wv": (1024, 4096)},
    {"wo": (4096, 4096)},
    {"w1": (14336, 4096), "w3": (14336, 4096)},
    {"w2": (4096, 14336)},
)

RIG = Path(__file__).parents[1] / "tests/metal/rig"  # has the declarations of Metal's library
LANE_WEIGHTS = 32
INNER_LOOP = """
#include "metal.h"
#include "common.h"
#include "planes.h"
#include "packed.h"
#include "columns.h"
void loop(device float* y, device const uint* words, EfShare share, uint first, uint depth,
          float value, uint lane, uint one) {
  float sums[32];
  EF_UNROLL for (int k = 0; k < 32; k++) sums[k] = y[k];
  ef_add_columns<READ, 1u, 32u>(sums, words, share, first, depth, &value, lane, one);
  EF_UNROLL for (int k = 0; k < 32; k++) y[k] = sums[k];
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

    if isinstance(fmt, Planes | Fitted):
        shares = DEPTH_SHARES if isinstance(fmt, Fitted) else {2 * fmt.ranks: 1.0}
        deeper = [sum(share for depth, share in shares.items() if depth > bit) for bit in range(8)]
        counts = tuple(round(inputs * share) for share in deeper)
        units = (sum(counts), 1) if isinstance(fmt, Fitted) else (fmt.all_ranks * inputs, 2)
        return RotatedMatmul(PackedWords([ExpertLayout(outputs, inputs, counts, *units)] * experts))
    count, pairs = fmt.size * inputs, fmt.outlier_count(outputs) if isinstance(fmt, Q8) else 0
    buckets, outliers = array(mx.uint32, count, ceil_div(outputs, 32)), array(mx.uint32, count, 8)
    means, ranges = array(mx.uint16, count), array(mx.uint32, count)
    return OrderedMatmul(buckets, means, ranges, outliers, fmt.size, outputs, inputs, pairs)


def product_operations(
    members: list[Any], inputs: int, vectors: int, effort: float, routed: bool = False
) -> list[Operation]:
    """Of products that share an input. Their arrays are traced too, so none is filled."""
    held = [[m.packed.data] if isinstance(m, RotatedMatmul) else m[:4] for m in members]

    def multiply(x: mx.array, experts: mx.array, *arrays: mx.array) -> list[mx.array]:
        size = len(held[0])
        traced = [_with_arrays(m, arrays[size * at :][:size]) for at, m in enumerate(members)]
        results = MetalMultiplier().together(traced)(x, experts if routed else None, effort)
        return [array for result in results for array in result]

    x, experts = mx.zeros((vectors, inputs)), mx.zeros(vectors, mx.uint32)
    return trace(multiply, x, experts, *itertools.chain(*held))


def _with_arrays(product: Any, arrays: Sequence[mx.array]) -> Any:
    if not isinstance(product, RotatedMatmul):
        return type(product)(*arrays, *product[4:])
    matrices = copy.copy(product.packed)
    (matrices.data,) = arrays
    return RotatedMatmul(matrices)


def layer_launches(fmt: Format, effort: float) -> int:
    """Of our kernels, for one token."""
    count = 0
    for group in LAYER:
        members = [unfilled_product(fmt, *shape) for shape in group.values()]
        operations = product_operations(members, next(iter(group.values()))[1], 1, effort)
        count += sum(operation.name in kernel.names() for operation in operations)
    return count


def operations_per_byte(depth: int) -> float:
    """Of planesMul's loop over the columns of which `depth` bits are read, loads included."""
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
    assert loop.count("@llvm.fma") == 2 * LANE_WEIGHTS, "the loop must hold one column's weights"
    return sum(not FREE.search(line) for line in loop.splitlines()) / (LANE_WEIGHTS * depth / 8)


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
    print("\n| Bits read of a column | Operations per byte |\n|---|---|")
    for depth in range(1, 9):
        print(f"| {depth} | {operations_per_byte(depth):.1f} |")


if __name__ == "__main__":
    main()
