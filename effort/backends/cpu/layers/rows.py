"""Kernels that take one vector's row at a time: sums, norms, activations and small matrices."""

from effort.backends.cpu import simd
from effort.backends.cpu.flow import Pointer, Variable, loop
from effort.backends.cpu.layers import LANES, functions
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.simd import Vec

ACTIVATION_RUN = 2048  # neurons for each task
DENSE_LANES, DENSE_STEP = 16, 4  # a dense matrix's outputs and inputs are multiples of these
_ACTIVATIONS = {"silu": functions.silu, "gelu": functions.gelu, "gelu_tanh": functions.gelu_tanh}


@Kernel
def add(
    task: Task, ys: Pointer, y_stride: Vec, xs: Pointer, x_stride: Vec, width: Vec, factor: Vec
) -> None:
    y, x = ys + task.number * y_stride, xs + task.number * x_stride
    for i in loop(width, LANES):
        (y + i).add((x + i).load(LANES) * factor)


@Kernel
def add_bias(
    task: Task, ys: Pointer, y_stride: Vec, biases: Pointer, width: Vec, experts: Pointer
) -> None:
    y, bias = ys + task.number * y_stride, biases + experts[task.number] * width
    for i in loop(width, LANES):
        (y + i).add((bias + i).load(LANES))


@Kernel
def norm(
    task: Task,
    xs: Pointer,
    x_stride: Vec,
    width: Vec,
    size: Vec,
    weights: Pointer,
    biases: Pointer,
    eps: Vec,
    ys: Pointer,
    y_stride: Vec,
    *,
    centred: bool,
) -> None:
    """The RMS norm of each `size` values of a row, or `centred` their layer norm."""
    for first in loop(width, size):
        x, y = xs + task.number * x_stride + first, ys + task.number * y_stride + first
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
def activate(
    task: Task,
    gates: Pointer,
    gate_stride: Vec,
    ups: Pointer,
    up_stride: Vec,
    width: Vec,
    *,
    kind: str,
    gated: bool,
) -> None:
    """In place of the gates. `clamped` is gpt-oss's SwiGLU."""
    runs = (width + (ACTIVATION_RUN - 1)) // ACTIVATION_RUN
    row, first = task.number // runs, task.number % runs * ACTIVATION_RUN
    gates, ups = gates + row * gate_stride, ups + row * up_stride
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
    task: Task,
    matrices: Pointer,
    inputs: Vec,
    outputs: Vec,
    experts: Pointer,
    xs: Pointer,
    x_stride: Vec,
    sharing: Vec,
    ys: Pointer,
    y_stride: Vec,
    *,
    adds: bool,
) -> None:
    """For fp32 `matrices[expert, inputs, outputs]`, such as a router's or an adapter's."""
    x, y = xs + task.number // sharing * x_stride, ys + task.number * y_stride
    for left in loop(outputs, DENSE_LANES):
        matrix = matrices + experts[task.number] * inputs * outputs + left
        totals = [Variable(simd.full(DENSE_LANES, 0.0, "f4")) for _ in range(DENSE_STEP)]
        for first in loop(inputs, DENSE_STEP):
            for n, total in enumerate(totals):
                weights = (matrix + (first + n) * outputs).load(DENSE_LANES)
                total.value = simd.multiply_add(weights, x[first + n], total.value)
        start = (y + left).load(DENSE_LANES) if adds else totals[0].value.like(0.0)
        (y + left).store(sum((total.value for total in totals), start))
