"""Finds a `.metal` body and launches it."""

import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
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
_SECTION = re.compile(r"^// (?:Inputs|Sizes|Outputs|Grid)\b", re.MULTILINE)
_NAMES = re.compile(r"^//   (\w+(?:, \w+)*)", re.MULTILINE)

Launch = Callable[[list[mx.array]], list[mx.array]]


class Source(NamedTuple):
    inputs: list[str]
    sizes: list[str]
    outputs: list[str]
    header: str
    body: str


def has_device() -> bool:
    return mx.metal.is_available()


def names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.metal"))


def read(name: str) -> Source:
    """A kernel as MLX wants it. The comment on top of its file names what it takes and gives.

    The sizes travel as one last input. The body finds each as a constant under its name.
    """
    text = (FOLDER / f"{name}.metal").read_text("utf-8")
    inputs, sizes, outputs = map(_listed, _SECTION.split(text)[1:4])
    headers = [(FOLDER / file).read_text("utf-8") for file in _INCLUDE.findall(text)]
    # MLX searches comments too for the names of attributes, and pastes the header with no newline.
    header, body = (re.sub("//.*", "", part) for part in ("\n".join([*headers, ""]), text))
    named = "".join(f"const uint {size} = sizes[{at}]; " for at, size in enumerate(sizes))
    return Source([*inputs, "sizes"], sizes, outputs, header, named + _INCLUDE.sub("", body))


def _listed(section: str) -> list[str]:
    return [name for line in _NAMES.findall(section) for name in line.split(", ")]


@cache
def load(name: str) -> tuple[Callable[..., list[mx.array]], list[str]]:
    """A kernel, and the names of its sizes."""
    inputs, sizes, outputs, header, body = read(name)
    return cast(Any, mx.fast.metal_kernel(f"effort_{name}", inputs, outputs, body, header)), sizes


@lru_cache(maxsize=1024)
def constants(*values: int) -> mx.array:
    return mx.array(list(values), mx.uint32)


def prepare(
    name: str,
    outputs: Sequence[tuple[Shape, mx.Dtype]],
    groups: Shape,
    /,
    threads: int = THREADS,
    template: Sequence[tuple[str, int | mx.Dtype]] = (),
    **sizes: int,
) -> Launch:
    """A function that adds a launch of whole threadgroups to MLX's graph, given its inputs.

    Nothing runs until it is evaluated. Unlike a template argument, a new value of a size costs no
    compile.
    """
    x, y, z = (*groups, 1, 1)[:3]
    kernel, order = load(name)
    if len(sizes) != len(order):
        raise TypeError(f"{name} takes the sizes {order}, not {list(sizes)}")
    last = [constants(*(int(sizes[size]) for size in order))]
    bound = partial(
        kernel,
        template=list(template),
        grid=(x * threads, y, z),
        threadgroup=(threads, 1, 1),
        output_shapes=[shape for shape, _ in outputs],
        output_dtypes=[dtype for _, dtype in outputs],
        stream=mx.gpu,
    )
    return lambda inputs: bound(inputs=inputs + last)


def launch(name: str, inputs: Sequence[mx.array], /, *args: Any, **options: Any) -> list[mx.array]:
    """Prepare a launch, and make it once."""
    return prepare(name, *args, **options)(list(inputs))


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
