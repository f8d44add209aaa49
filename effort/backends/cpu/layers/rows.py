"""Kernels that take one vector's row at a time: sums, norms, activations and small matrices."""

from typing import Any, NamedTuple

from effort.backends.cpu import simd
from effort.backends.cpu.flow import Pointer, Rows, Variable, loop
from effort.backends.cpu.layers import LANES, functions
from effort.backends.cpu.matmul import Batch
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.simd import Vec

ACTIVATION_RUN = 2048  # neurons for each task
DENSE_LANES, DENSE_STEP = 16, 4  # a dense matrix's outputs and inputs are multiples of these
_ACTIVATIONS = {"silu": functions.silu, "gelu": functions.gelu, "gelu_tanh": functions.gelu_tanh}


class Norm(NamedTuple):
    size: Any  # the values that are normed together
    weights: Any
    biases: Any
    eps: Any


@Kernel
def add(task: Task, ys: Rows, xs: Rows, width: Vec, factor: Vec) -> None:
    y, x = ys.row(task.number), xs.row(task.number)
    for i in loop(width, LANES):
        (y + i).add((x + i).load(LANES) * factor)


@Kernel
def add_bias(task: Task, batch: Batch, biases: Pointer, width: Vec) -> None:
    y, bias = batch.ys.row(task.number), biases + batch.experts[task.number] * width
    for i in loop(width, LANES):
        (y + i).add((bias + i).load(LANES))


@Kernel
def norm(task: Task, xs: Rows, ys: Rows, width: Vec, how: Norm, *, centred: bool) -> None:
    """The RMS norm of each run of a row's values, or `centred` their layer norm."""
    size, weights, biases, eps = how
    for first in loop(width, size):
        x, y = xs.row(task.number) + first, ys.row(task.number) + first
        total, squares = (Variable(simd.full(LANES, 0.0, "f4")) for _ in range(2))
        if centred:
            for i in loop(size, LANES):
                total.value += (x + i).load(LANES)
        mean = simd.lane_sum(total.value) / size if centred else 0.0
        for i in loop(size, LANES):
            value = (x + i).load(LANES) - mean
            squares.value = simd.multiply_add(value, value, squares.value)
        root = simd.sqrt(simd.lane_sum(squares.value) / size + eps)
        for i in loop(size, LANES):
            value = ((x + i).load(LANES) - mean) * (root.like(1.0) / root)
            value *= (weights + first + i).load(LANES)
            (y + i).store(value + (biases + first + i).load(LANES) if centred else value)


@Kernel
def activate(task: Task, xs: Rows, others: Rows, width: Vec, *, kind: str, gated: bool) -> None:
    """Activate `xs` in place, times `others` if `gated`. `clamped` is gpt-oss's SwiGLU."""
    runs = (width + (ACTIVATION_RUN - 1)) // ACTIVATION_RUN
    row, first = task.number // runs, task.number % runs * ACTIVATION_RUN
    gates, ups = xs.row(row), others.row(row)
    for i in loop(simd.minimum(first + ACTIVATION_RUN, width), LANES, first):
        gate, up = (gates + i).load(LANES), (ups + i).load(LANES)
        if kind == "clamped":
            gate = functions.silu(simd.minimum(gate, 7.0) * 1.702) / 1.702
            up = simd.maximum(simd.minimum(up, 7.0), -7.0) + 1.0
        else:
            gate = _ACTIVATIONS[kind](gate)
        (gates + i).store(gate * up if gated else gate)


@Kernel
def dense(
    task: Task, batch: Batch, matrices: Pointer, inputs: Vec, outputs: Vec, *, adds: bool
) -> None:
    """A matvec with fp32 `matrices[expert, inputs, outputs]`, as of a router or an adapter."""
    x, y = batch.x(task.number), batch.ys.row(task.number)
    for left in loop(outputs, DENSE_LANES):
        matrix = matrices + batch.experts[task.number] * inputs * outputs + left
        totals = [Variable(simd.full(DENSE_LANES, 0.0, "f4")) for _ in range(DENSE_STEP)]
        for first in loop(inputs, DENSE_STEP):
            for n, total in enumerate(totals):
                weights = (matrix + (first + n) * outputs).load(DENSE_LANES)
                total.value = simd.multiply_add(weights, x[first + n], total.value)
        start = (y + left).load(DENSE_LANES) if adds else totals[0].value.like(0.0)
        (y + left).store(sum((total.value for total in totals), start))
