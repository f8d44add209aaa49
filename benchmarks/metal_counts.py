"""What a token and a prompt ask of a Mac, beside mlx-lm's 4-bit model, on Mistral-7B's shape.

Both models are traced: their Python builds MLX's graph, which is counted and never run. So this
needs no Mac and no weights, and it gives no speed. Host time is the CPU time of that building, over
mlx-lm's in the same run.

    python benchmarks/metal_counts.py
"""

import contextlib
import copy
import functools
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map
from mlx_lm.models import llama

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.metal_trace import VIEWS, Operation, trace
from benchmarks.metal_traffic import unfilled_product
from effort.backends.metal.kernel import THREADS
from effort.families import config as configs
from effort.families import layout
from effort.formats import Fitted
from effort.runtime import memory
from effort.runtime.engine.prompts import LONGEST_CHUNK
from effort.runtime.metal import route
from effort.runtime.model import graphs, kvcache
from effort.runtime.model.graph_route import LayerCaches
from effort.runtime.model.layers import Projection
from effort.runtime.model.meter import Cost, Meter
from effort.runtime.model.route import Feed

HELD = 300  # tokens in each cache
ROOM = 1024
TOKENS, ROUNDS = 10, 15
BATCH = 8
MATMULS = ("QuantizedMatmul", "planesMul", "inverseRotation", "widenPlanes")

Step = Callable[[mx.array], list[mx.array]]  # from tokens, a row for each sequence, to logits


def hollow(shape: Sequence[int], dtype: mx.Dtype) -> mx.array:
    """An array that has been computed, and takes no memory."""
    array = mx.broadcast_to(mx.array(0, dtype), shape)
    mx.eval(array)
    return array


@contextlib.contextmanager
def as_on_metal() -> Iterator[None]:
    """Four operations are one launch on Metal and many in a trace, so one stands in for each."""
    stand_ins = {
        "mlx.core.fast.rms_norm": lambda x, *_, **__: -x,
        "mlx.core.fast.rope": lambda x, *_, **__: -x,
        "mlx.core.fast.scaled_dot_product_attention": lambda q, *kv, **_: -mx.depends(q, kv),
        "mlx_lm.models.llama.swiglu": mx.multiply,
    }
    with contextlib.ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(name, stand_in))
        yield


def filled_caches(model: Any) -> list[Any]:
    caches, args = model.make_cache(), model.args
    held = hollow((1, args.num_key_value_heads, ROOM, args.head_dim), mx.float16)
    for cache in caches:
        cache.state = copy.copy(held), copy.copy(held), HELD
    return caches


class TracedMeter(Meter):
    """Traced counts cannot be read, so it adds up as many real ones."""

    def add_share(self, counts: list[mx.array], *rest: Any) -> None:
        super().add_share([_real_counts(each.size) for each in counts], *rest)


@functools.cache
def _real_counts(size: int) -> mx.array:
    return mx.array(np.ones(size, np.int32))


class Ours:
    """A fitted model on the Metal route, as the engine calls it."""

    def __init__(self, config: configs.Config) -> None:
        def project(slots: Sequence[layout.Slot], in_head: bool = False) -> Projection:
            product = unfilled_product(Fitted(), *slots[0].shape, len(slots))
            product.packed.data = hollow(product.packed.data.shape, mx.uint32)
            self.weight_bytes += product.packed.data.nbytes
            cost = Cost(math.prod(slots[0].shape), 1, 1, 1, 1, in_head)
            return Projection(product, cost, Fitted.head_effort_bonus * in_head, slots[0].shape)

        self.weight_bytes, self._meters = 0, [TracedMeter() for _ in range(BATCH)]
        head = project([layout.head_source(layout.slots(config))], in_head=True)
        self.model = graphs.build(config, lambda s: np.zeros(s.shape, s.dtype), project, head)
        table = self.model.model.embed_tokens
        table.weight = hollow(table.weight.shape, mx.float16)
        for block in self.model.layers:
            kvcache.narrow_block(block)
        self.model.choose_route(route.MetalRoute)

    def step(self, effort: float, sequences: int = 1) -> Step:
        held = [
            (LayerCaches(filled_caches(self.model)), meter) for meter in self._meters[:sequences]
        ]
        reply = self.model.route.decode
        return lambda tokens: reply([Feed(tokens, *each) for each in held], effort)

    def prompt(self) -> Step:
        caches = filled_caches(self.model)
        return lambda tokens: [self.model(tokens, caches)]


class Peer:
    """As `mlx_lm convert -q` makes it."""

    def __init__(self, config: configs.Config) -> None:
        self.model = llama.Model(llama.ModelArgs.from_dict(config | {"rope_scaling": None}))
        self.model.set_dtype(mx.float16)
        nn.quantize(self.model, 64, 4)
        self.model.update(tree_map(lambda a: hollow(a.shape, a.dtype), self.model.parameters()))

    def step(self) -> Step:
        caches = filled_caches(self.model)
        return lambda tokens: [self.model(tokens, caches)]


def operations(step: Step, tokens: int = 1) -> list[Operation]:
    with as_on_metal():
        return trace(step, mx.zeros((1, tokens), mx.uint32))


def launches(traced: list[Operation], only: Sequence[str] = ()) -> int:
    """Joining arrays takes a launch for each."""
    counted = [op for op in traced if op.name not in VIEWS and (not only or op.name in only)]
    return sum(len(op.inputs) if op.name == "Concatenate" else 1 for op in counted)


def unpackings(traced: list[Operation]) -> int:
    """Of each weight: the threadgroups of `planesMul` that lie along the vectors."""
    return max(op.arguments[3] // THREADS for op in traced if op.name == "planesMul")


def weight_traffic(traced: list[Operation]) -> int:
    """Bytes written by widening, and read by MLX's product. Not those that widening reads."""
    written = sum(sum(op.output_bytes) for op in traced if op.name == "widenPlanes")
    return written + sum(sum(op.input_bytes[1:]) for op in traced if op.name == "QuantizedMatmul")


def activation_traffic(traced: list[Operation]) -> int:
    """A launch is taken to read each input and to write each output once."""
    total = 0
    for op in traced:
        if op.name in ("Gather", "SliceUpdate"):  # these touch a part of a large array
            total += 2 * (op.output_bytes[0] if op.name == "Gather" else op.input_bytes[1])
        elif op.name == "QuantizedMatmul":
            total += op.input_bytes[0] + op.output_bytes[0]
        elif op.name == "inverseRotation":  # the sums and the residual
            total += op.input_bytes[0] + op.input_bytes[-2] + op.output_bytes[0]
        elif op.name not in (*VIEWS, "widenPlanes"):
            total += sum(op.input_bytes) + sum(op.output_bytes)
    return total


def live_bytes(traced: list[Operation]) -> int:
    """The most that the launches' outputs hold at once, if each is freed after its last use."""
    owners: dict[str, str] = {}
    spans: dict[str, list[int]] = {}
    for at, op in enumerate(traced):
        for name in op.inputs:
            if owners.get(name) in spans:
                spans[owners[name]][1] = at
        for name, size in zip(op.outputs, op.output_bytes, strict=True):
            if op.name in (*VIEWS, "SliceUpdate"):
                owners[name] = owners.get(op.inputs[0], "")
            else:
                owners[name], spans[name] = name, [at, at, size]
    live = np.zeros(len(traced), np.int64)
    for first, last, size in spans.values():
        live[first : last + 1] += size
    return int(live.max())


def host_seconds(new_step: Callable[[], Step]) -> float:
    """Each token has caches of its own, so that its graph is freed, as running it would."""
    steps, taken = [new_step() for _ in range(TOKENS + 1)], []

    token = mx.array([[0]])  # not the trace's own input, for which `mx.compile` stands aside

    def timed(traced: mx.array) -> mx.array:
        steps.pop()(token)
        start = time.thread_time()
        while steps:
            steps.pop()(token)
        taken.append(time.thread_time() - start)
        return traced

    with as_on_metal():
        trace(timed, mx.zeros((1, 1), mx.uint32))
    return taken[0]


def mistral(**changes: int) -> configs.Config:
    return configs.complete({"model_type": "mistral", "sliding_window": None, **changes}, "")


def main() -> None:
    config = mistral()
    ours, peer = Ours(config), Peer(config)
    steps = [functools.partial(ours.step, 1.0), functools.partial(ours.step, 0.5), peer.step]
    tokens = [operations(step()) for step in steps]
    rounds = [[host_seconds(step) for step in steps] for _ in range(ROUNDS)]
    batches = [operations(ours.step(effort, BATCH)) for effort in (1.0, 0.5)]

    def row(name: str, *cells: object) -> None:
        print(f"| {name} | {' | '.join(map(str, cells))} |")

    def beside(counts: list[int]) -> list[str]:
        return [*(f"{count} ({count / counts[-1]:.2f}x)" for count in counts[:-1]), str(counts[-1])]

    print("| A token | Fitted, effort 1 | Fitted, effort 0.5 | mlx-lm, 4 bits |\n|---|---|---|---|")
    row("Launches of products", *beside([launches(each, MATMULS) for each in tokens]))
    row("All launches", *beside([launches(each) for each in tokens]))
    ratios = [statistics.median(times[at] / times[-1] for times in rounds) for at in range(3)]
    row("Host time", *(f"{ratio:.2f}x" for ratio in ratios))
    row(f"A step of {BATCH} sequences: all launches", *map(launches, batches), "")
    row(f"A step of {BATCH} sequences: unpackings of a weight", *map(unpackings, batches), "")

    weights = sum(math.prod(s.shape) for s in layout.slots(config) if len(s.shape) == 2)
    weights -= config["vocab_size"] * config["hidden_size"]  # the embeddings
    prompts = [operations(step, LONGEST_CHUNK) for step in (ours.prompt(), peer.step())]
    moved = [weight_traffic(prompts[0]) + ours.weight_bytes, weight_traffic(prompts[1])]
    print(
        f"\n| A prompt piece of {LONGEST_CHUNK} tokens | Fitted | mlx-lm, 4 bits |\n|---|---|---|"
    )
    row("All launches", *map(launches, prompts))
    row("Bytes of weights moved, per weight", *(f"{each / weights:.2f}" for each in moved))
    activations = [f"{activation_traffic(each) / weights:.2f}" for each in prompts]
    row("Bytes of activations moved, per weight", *activations)
    row("Scratch in use at once", *(f"{live_bytes(each) / 1e6:.0f} MB" for each in prompts))
    row("Scratch that the check of memory allows", f"{memory.gpu_scratch(config) / 1e6:.0f} MB", "")


if __name__ == "__main__":
    main()
