"""What fitting one layer of Mistral-7B's shape asks of a Mac's GPU, and what it leaves to the CPU.

The fit is traced: its Python builds MLX's graph, which is counted and never run. Wherever it asks
for an array in NumPy, it gets ones, and the copy is counted. MLX refuses any other way of reading a
traced array, so no copy is missed. This needs no Mac and no weights, and it gives no speed.

    python benchmarks/metal_fit.py
"""

import contextlib
import copy
import math
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.metal_counts import as_on_metal, launches, live_bytes, mistral
from benchmarks.metal_trace import Operation, trace
from effort.backends.metal import kernel
from effort.checkpoint import Checkpoint
from effort.checkpoint.weights import Weight
from effort.families import layout
from effort.families.config import Config
from effort.io.arrays import F16, Spec
from effort.quantize.codebooks import Codebook, Unit
from effort.quantize.codebooks.affine import Affine
from effort.quantize.codebooks.buckets import Buckets
from effort.quantize.codebooks.k_quants import KQuants
from effort.quantize.fit import Fit, Target
from effort.quantize.metal import MetalArithmetic

TOKENS, WINDOW, BITS = 28_672, 512, 4.5
CODEBOOKS = {"Buckets": Buckets(), "MLX": Affine(bf16=True), "GGUF": KQuants()}
STATISTICS, FINISHED = "statistics", "finished bytes"
# By the function that copies. One that is not listed appears under its own name.
KINDS = dict.fromkeys(["pack_buckets", "gather_bits"], FINISHED) | dict.fromkeys(
    ["sums_of_squares", "hook", "_are_equal", "_held", "row_sizes", "column_energies", "diagonal",
     "factor", "ldlq", "narrow"], STATISTICS,
) | {
    "estimated_costs": "64 directions of each input",
    "blocks": "blocks of the attention's Fisher matrices",
    "add": "tokens that may be attention sinks",  # none stands out among ones
    "_backpropagate": "hidden states, on their way to a scratch file",
}  # fmt: skip
UPLOAD = "Sign"  # an operation that a fit never uses stands for the reading of weights


@dataclass
class Counts:
    on_gpu: int = 0  # operations, of the matmuls alone
    on_cpu: int = 0
    waits: int = 0
    copied: Counter[str] = field(default_factory=Counter)
    largest_statistic: int = 0  # in values
    operations: list[Operation] = field(default_factory=list)

    @property
    def launches(self) -> int:
        return launches([op for op in self.operations if op.name != UPLOAD])


class Counted(np.ndarray):
    """Counts NumPy's operations on it and on all that is made from it."""

    total = 0

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        result = getattr(ufunc, method)(*_plain(inputs), **_plain(options))
        terms = 2 * np.shape(inputs[0])[-1] if ufunc is np.matmul else 1
        Counted.total += max(terms * np.size(result), *map(np.size, _plain(inputs)))
        return _counted(result)

    def __array_function__(self, function: Any, types: Any, given: Any, options: Any) -> Any:
        """Each is charged as a sort would be, and a factorization as its matmuls."""
        for array in (each for _, each in tree_flatten(given) if isinstance(each, Counted)):
            is_cubic = function.__module__ == "numpy.linalg"
            Counted.total += array.size * (4 * min(array.shape) if is_cubic else 20)
        return _counted(function(*_plain(given), **_plain(options)))


def _plain(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _plain(value) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map(_plain, tree))
    return tree.view(np.ndarray) if isinstance(tree, Counted) else tree


def _counted(result: Any) -> Any:
    return result.view(Counted) if type(result) is np.ndarray else result


@dataclass
class Ones:
    """A checkpoint's tensor that takes no memory."""

    spec: Spec

    def read(self, *_: Any) -> np.ndarray:
        return _counted(np.broadcast_to(F16.type(1), self.spec.shape))

    def rows(self, start: int, stop: int) -> "Ones":
        return Ones(Spec(F16, (stop - start, *self.spec.shape[1:])))


@contextlib.contextmanager
def _patched(stand_ins: dict[str, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(name, stand_in))
        yield


def counted(work: Callable[[], list[mx.array] | None]) -> Counts:
    """`work` gives the arrays that outlast it, or None for a graph that MLX cannot list."""
    counts, wanted = Counts(), []
    asarray, astype, matmul, addmm = np.asarray, mx.array.astype, mx.array.__matmul__, mx.addmm
    shares_input = iter([True, True, False, False, True, False])  # k, v, o, gate, up and down

    def wait(*trees: Any) -> None:
        found = [leaf for _, leaf in tree_flatten(trees) if isinstance(leaf, mx.array)]
        counts.waits += bool(found)
        wanted.extend(map(copy.copy, found))  # as they are now: `+=` changes an array

    def to_numpy(x: Any, *rest: Any, **options: Any) -> np.ndarray:
        if not isinstance(x, mx.array):
            return _counted(asarray(x, *rest, **options))
        wait(x)
        caller = sys._getframe(1).f_code.co_name
        counts.copied[kind := KINDS.get(caller, caller)] += x.nbytes
        if kind == STATISTICS:
            counts.largest_statistic = max(counts.largest_statistic, x.size)
        value = next(shares_input) if caller == "_are_equal" else 1
        return np.full(x.shape, value, str(x.dtype).rpartition(".")[2])

    def multiplied(result: mx.array, left: mx.array) -> mx.array:
        counts.on_gpu += 2 * result.size * left.shape[-1]
        return result

    def traced(seed: mx.array) -> list[mx.array]:
        def apart(x: mx.array) -> mx.array:
            """Or the trace would make one of two equal operations, though a run does both."""
            return mx.depends(x, seed)

        def uploaded(weights: np.ndarray) -> mx.array:
            return mx.sign(mx.broadcast_to(apart(seed), weights.shape))

        def counting(make: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *given, **options: _counted(make(*given, **options))

        makers = "array", "arange", "empty", "full", "ones", "zeros"
        stand_ins = {f"numpy.{name}": counting(getattr(np, name)) for name in makers} | {
            "numpy.asarray": to_numpy,
            "mlx.core.eval": wait,
            "mlx.core.contiguous": mx.negative,  # one launch too, and one that MLX can list
            "mlx.core.from_dlpack": lambda x, **_: mx.stop_gradient(x),
            "mlx.core.array.__float__": lambda x: 1.0,
            "mlx.core.array.astype": lambda x, to: astype(apart(x) if x.itemsize == 2 else x, to),
            "mlx.core.array.__matmul__": lambda a, b: multiplied(matmul(a, b), a),
            "mlx.core.addmm": lambda c, a, b, **rest: multiplied(addmm(c, a, b, **rest), a),
            "effort.quantize.metal.as_mlx": uploaded,
            "effort.quantize.arrays.as_mlx": uploaded,
        }
        with _patched(stand_ins):
            kept = work()
        return [seed] if kept is None else [*wanted, mx.depends(seed, kept)]

    Counted.total = 0
    counts.operations = trace(traced, mx.array(1, mx.float16))
    counts.on_cpu = Counted.total
    return counts


def fit_of_a_layer(config: Config, codebook: Codebook, tokens: int) -> tuple[Counts, Counts]:
    """The first pass, which measures Fisher information, and then the layer's own fit."""
    slots = layout.slots(config)
    weights: Any = {s.name: Weight(s.name, Ones(Spec(F16, s.shape))) for s in slots}  # type: ignore[arg-type]
    matrices = [slot for slot in layout.with_head_matrix(slots) if slot.bucketed]
    units = None if codebook == Buckets() else [Unit(slot.name, (slot,)) for slot in matrices]
    target = Target(codebook, int(sum(math.prod(s.shape) for s in matrices) * BITS / 8), units)
    windows = np.random.default_rng(0).integers(0, config["vocab_size"], (tokens // WINDOW, WINDOW))
    as_on_a_mac = {
        "mlx.core.stream": lambda _, stream=mx.stream: stream(mx.cpu),
        "effort.runtime.model.embeddings.on_gpu": lambda: True,
    }
    with tempfile.TemporaryDirectory() as scratch, _patched(as_on_a_mac):
        checkpoint = Checkpoint(mock.Mock(), [], config, weights, [])
        fit = Fit(checkpoint, windows, [target], MetalArithmetic(), Path(scratch))
        first = counted(lambda: fit.allocate(lambda: None))  # custom gradients are not listed
        with as_on_metal():
            return first, counted(lambda: [*fit.stage(0)] and [b.hidden for b in fit._batches])


def main() -> None:
    config = mistral(num_hidden_layers=1, vocab_size=64)  # a head too small to count
    fits = [fit_of_a_layer(config, codebook, TOKENS) for codebook in CODEBOOKS.values()]
    for title, each in zip(("The first pass", "The fit"), zip(*fits, strict=True), strict=True):
        print(f"\n| {title} | {' | '.join(CODEBOOKS)} |\n|{'---|' * (1 + len(each))}")

        def row(name: str, cell: Callable[[Counts], str], each: Any = each) -> None:
            print(f"| {name} | {' | '.join(map(cell, each))} |")

        row("Operations in the GPU's matmuls", lambda c: f"{c.on_gpu / 1e12:.2f} T")
        row("Operations on the CPU", lambda c: f"{c.on_cpu / 1e9:.2f} G")
        row("The CPU's share", lambda c: f"{c.on_cpu / (c.on_cpu + c.on_gpu):.3%}")
        for kind in sorted({kind for counts in each for kind in +counts.copied}):
            row(f"To NumPy: {kind}", lambda c, kind=kind: f"{c.copied[kind] / 1e6:.1f} MB")
        row("Values in the largest statistic", lambda c: f"{c.largest_statistic:,}")
        row("Waits for the GPU", lambda c: f"{c.waits:,}")
        if each[0].operations:
            row("Launches", lambda c: f"{c.launches:,}")
            row("Launches of our kernels", lambda c: f"{launches(c.operations, kernel.names()):,}")
            row("Arrays in use at once", lambda c: f"{live_bytes(c.operations) / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
