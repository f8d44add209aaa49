"""Lists the operations that a function would hand to the GPU. It runs none, and needs no Metal."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

# MLX's operations that give another view of their first input, and so launch nothing.
VIEWS = frozenset(
    ("Broadcast", "Depends", "ExpandDims", "Flatten", "Reshape", "Slice", "Split", "Squeeze",
     "StopGradient", "Transpose", "Unflatten", "View")
)  # fmt: skip


class Operation(NamedTuple):
    """One of our kernels under its file's name, or one of MLX's primitives under its own."""

    name: str
    input_bytes: list[int]
    output_bytes: list[int]
    arguments: list[Any]
    inputs: list[str]  # MLX's names for the arrays
    outputs: list[str]


def trace(function: Callable[..., Any], *arrays: mx.array) -> list[Operation]:
    """MLX raises if the function evaluates anything that depends on `arrays`."""
    events: list[dict[str, Any]] = []
    mx.export_function(events.append, function, *arrays)
    operations = []
    for event in events:
        if event["type"] == "primitive":
            name, arguments = event["name"], event["arguments"]
            ours = name == "CustomKernel" and re.match("custom_kernel_effort_([^_]+)", arguments[0])
            inputs, outputs = (
                [math.prod(shape) * dtype.size for _, shape, dtype in event[side]]
                for side in ("inputs", "outputs")
            )
            names = ([array[0] for array in event[side]] for side in ("inputs", "outputs"))
            name = ours[1] if ours else name
            operations.append(Operation(name, inputs, outputs, arguments, *names))
    return operations
