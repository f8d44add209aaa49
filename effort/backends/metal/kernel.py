"""Finds a `.metal` body and launches it."""

import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, cast

import mlx.core as mx

from effort.io.arrays import Shape

LANES = 32
THREADS = 256  # register pressure can push a pipeline's own limit well below Metal's 1024
SIMDS = THREADS // LANES

_PACKAGE = Path(__file__).parents[2]
# A wheel has the folder inside the package, and a checkout beside it.
FOLDER = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


class Source(NamedTuple):
    inputs: list[str]
    outputs: list[str]
    header: str
    body: str


def has_device() -> bool:
    return mx.metal.is_available()


def names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.metal"))


def read(name: str) -> Source:
    """A kernel as MLX wants it. The comment on top of its file names its inputs and outputs."""
    text = (FOLDER / f"{name}.metal").read_text("utf-8")
    _, inputs, outputs, _ = re.split(r"^// (?:Inputs|Outputs|Grid)\b", text, flags=re.MULTILINE)
    headers = [(FOLDER / file).read_text("utf-8") for file in _INCLUDE.findall(text)]
    # MLX searches comments too for the names of attributes, and pastes the header with no newline.
    header, body = (re.sub("//.*", "", part) for part in ("\n".join([*headers, ""]), text))
    listed = re.compile(r"^//   (\w+)", re.MULTILINE).findall
    return Source(listed(inputs), listed(outputs), header, _INCLUDE.sub("", body))


@cache
def load(name: str) -> Callable[..., list[mx.array]]:
    inputs, outputs, header, body = read(name)
    return cast(Any, mx.fast.metal_kernel(f"effort_{name}", inputs, outputs, body, header))


@lru_cache(maxsize=256)
def _sizes(values: tuple[int, ...]) -> mx.array:
    return mx.array(list(values), mx.uint32)


def launch(
    name: str,
    inputs: Sequence[mx.array],
    sizes: tuple[int, ...],
    outputs: Sequence[tuple[Shape, mx.Dtype]],
    groups: Shape,
    threads: int = THREADS,
    **template: int,
) -> list[mx.array]:
    """Add a launch of whole threadgroups to MLX's graph. Nothing runs until it is evaluated.

    `sizes` is the kernel's last input. Unlike a template argument, a new value costs no compile.
    """
    x, y, z = (*groups, 1, 1)[:3]
    return load(name)(
        inputs=[*inputs, _sizes(sizes)],
        template=list(template.items()),
        grid=(x * threads, y, z),
        threadgroup=(threads, 1, 1),
        output_shapes=[shape for shape, _ in outputs],
        output_dtypes=[dtype for _, dtype in outputs],
        stream=mx.gpu,
    )


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
