"""Lists the operations that a function would hand to the GPU. It runs none, and needs no Metal."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx


class Operation(NamedTuple):
    """One of our kernels under its file's name, or one of MLX's primitives under its own."""

    name: str
    input_bytes: list[int]
    output_bytes: list[int]
    arguments: list[Any]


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
            operations.append(Operation(ours[1] if ours else name, inputs, outputs, arguments))
    return operations
