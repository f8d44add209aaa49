"""A launch as MLX would hand it to Metal: the generated source, the grid and the buffers."""

import re
from dataclasses import dataclass

import mlx.core as mx

from benchmarks.metal_trace import trace


class KernelFault(RuntimeError):
    """Metal would reject this kernel, or could run it wrongly."""


@dataclass
class Launch:
    name: str
    generated: str
    grid: tuple
    threadgroup: tuple
    inputs: list
    outputs: list
    kernel: object
    arguments: dict

    @property
    def groups(self):
        if self.threadgroup[1:] != (1, 1) or self.threadgroup[0] % 32:
            raise KernelFault(f"{self.name}: the rig runs rows of whole SIMD groups only")
        if self.grid[0] % self.threadgroup[0] or 0 in self.grid:
            raise KernelFault(f"{self.name}: a partial threadgroup in the grid {self.grid}")
        return self.grid[0] // self.threadgroup[0], *self.grid[1:]

    def parts(self):
        """The header, the template's arguments as constants, the parameters and the body.

        A parameter is its declaration and its attribute.
        """
        header, template, parameters, body, instance = re.fullmatch(
            r"(.*?)(?:template <([^\n]*)>\n)?\[\[kernel\]\] void \w+\(\n(.*?\]\])\) \{\n(.*)\n\}\n"
            r"(?:\ntemplate \[\[host_name[^\n]*<([^<\n]*)>;\n)?",
            self.generated,
            re.DOTALL,
        ).groups()
        pairs = zip(template.split(", "), instance.split(", "), strict=True) if template else ()
        constants = "".join(
            f"typedef {value} {name.split()[1]}; "
            if name.startswith("typename")
            else f"constexpr {name} = {value}; "
            for name, value in pairs
        )
        return header, constants, re.findall(r" *(.+) \[\[(.+)\]\]", parameters), body

    def with_inputs_of(self, size):
        """The same launch with inputs of another size, which decides their address space."""
        inputs = [mx.zeros((size,), array.dtype) for array in self.inputs]
        return capture(self.kernel, {**self.arguments, "inputs": inputs})


def capture(kernel, arguments):
    inputs = arguments["inputs"]
    (operation,) = trace(lambda *arrays: kernel(**{**arguments, "inputs": arrays}), *inputs)
    _, generated, _, *sizes = operation.arguments[:9]
    if any(any(flags) for flags in operation.arguments[9]) or "init_value" in arguments:
        raise KernelFault(f"{operation.name}: the rig has no shapes, strides or init_value")
    outputs = list(zip(arguments["output_shapes"], arguments["output_dtypes"], strict=True))
    if any(0 in shape for shape in [*(a.shape for a in inputs), *arguments["output_shapes"]]):
        raise KernelFault(f"{operation.name}: Metal has no empty buffers")
    grid, threadgroup = tuple(sizes[:3]), tuple(sizes[3:])
    return Launch(operation.name, generated, grid, threadgroup, inputs, outputs, kernel, arguments)
