"""A model's fit, a layer at a time."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from effort.checkpoint import Checkpoint
from effort.families import layout
from effort.families.layout import Slot
from effort.formats import Matrix
from effort.quantize import coding, fisher
from effort.quantize.allocate import Forecast, Offers, fixed_bytes
from effort.quantize.arithmetic import PlainArithmetic
from effort.quantize.hessian import Factor, Inputs
from effort.quantize.layers import Batch, EndOfStage, Stack, Stages, by_expert
from effort.quantize.weights import SourceMatrices

BATCH_TOKENS = 2048
_SAMPLED_EXPERTS = 2  # of a projection, for the forecast
_CACHED_BYTES = 256 << 20


class Result(NamedTuple):
    """One matrix at each size."""

    slot: Slot
    matrices: list[Matrix]
    errors: list[float]  # of its outputs on the calibration text, relative to their size
    shift: float  # with its size, all that the rest of the fit needs to know of it


@contextlib.contextmanager
def _reusing_memory() -> Iterator[None]:
    """On a CPU, MLX keeps too little for a batch's arrays, and new pages are ten times slower."""
    limit = mx.set_cache_limit(_CACHED_BYTES)
    mx.set_cache_limit(max(limit, _CACHED_BYTES))
    try:
        yield
    finally:
        mx.set_cache_limit(limit)
        mx.clear_cache()


class Capture:
    """The inputs of the projections that one stage calls, and the size of their outputs."""

    def __init__(self, fit: Fit, wanted: set[Stack]) -> None:
        self._fit, self._wanted = fit, wanted
        self.groups: dict[Stack, tuple[Inputs, list[Stack]]] = {}  # by the first that takes them
        self.powers: dict[Stack, float] = {}
        self._last: tuple[Stack, np.ndarray, np.ndarray] | None = None

    def hook(self, stack: Stack, x: mx.array, experts: np.ndarray) -> mx.array:
        vectors = np.asarray(x)
        if stack in self._wanted:
            self._record(stack, vectors, experts)
        if is_head := stack[0].name == layout.HEAD_MATRIX:
            vectors = vectors[-32:]  # only their size is wanted, and logits are large
        y = by_expert(stack, vectors, experts, self._fit.source.forward)
        if stack in self._wanted:
            self.powers[stack] += float(np.vdot(y, y)) * len(x) / len(y)
        if is_head:
            raise EndOfStage
        return mx.array(y)

    def _record(self, stack: Stack, x: np.ndarray, experts: np.ndarray) -> None:
        if stack not in self.powers:
            self.powers[stack] = 0.0
            first, *given = self._last or (stack,)
            if given and len(first) == len(stack) and all(map(np.array_equal, given, (x, experts))):
                self.groups[first][1].append(stack)
            else:
                self.add_group(stack)
                self._last = stack, x, experts
        if stack in self.groups:
            self.groups[stack][0].add(x, experts)

    def add_group(self, stack: Stack) -> None:
        shape = len(stack), stack[0].shape[1], self._fit.checkpoint.config["hidden_size"]
        self.groups[stack] = Inputs(self._fit.arithmetic, *shape), [stack]

    def end_batch(self) -> None:
        self._last = None


class Fit:
    """To one or more budgets at once, in bytes of matrices: most of the work is the same for all.

    Call `weigh`, and then `stage` or `replay` for each layer in turn, and `stage` for the head.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        windows: np.ndarray,
        budgets: Sequence[int],
        arithmetic: PlainArithmetic,
        scratch: Path,
    ) -> None:
        self.checkpoint, self.arithmetic, self._windows = checkpoint, arithmetic, windows
        self.source = SourceMatrices(checkpoint, arithmetic)
        self._scratch = scratch
        # On the CPU at first, since a GPU's fused kernels may have no gradient.
        self._stages = Stages(checkpoint, mx.cpu, scratch)
        self._waiting = list(self._stages.stacks)
        slots = [slot for stack in self._waiting for slot in stack]
        self._rooms = np.array(budgets) - sum(map(fixed_bytes, slots))
        self._rates = self._rooms / sum(math.prod(slot.shape) for slot in slots)
        self._forecast = Forecast()
        self._worth: dict[Stack, np.ndarray] = {}
        self._sinks: dict[Stack, np.ndarray | None] = {}
        step = max(BATCH_TOKENS // windows.shape[1], 1)
        self._batches = [Batch(windows[n : n + step]) for n in range(0, len(windows), step)]

    def weigh(self, advanced: Callable[[], None]) -> None:
        """Find what each matrix is worth. `advanced` is called twice for each stage."""
        windows = fisher.sample(self._windows)
        with _reusing_memory():
            measured = fisher.measure(self._stages, self.source, windows, self._scratch, advanced)
        for stack, found in measured.items():
            if not found.outputs.any():  # it does nothing on this text, but may on another
                self._rooms -= len(stack) * self._average_share(stack[0])
                continue
            self._worth[stack], self._sinks[stack] = found.outputs, found.sinks
            sampled = stack[:_SAMPLED_EXPERTS]
            energies = [coding.level(self.source, slot, found.outputs).energies for slot in sampled]
            costs = np.mean(energies, axis=0) * found.inputs / found.vectors / len(stack)
            self._forecast.expect(stack[0], len(stack), Offers(stack[0], costs))
        if self.arithmetic.device != mx.cpu:
            del self._stages
            self._stages = Stages(self.checkpoint, self.arithmetic.device, self._scratch)

    def stage(self, number: int) -> Iterator[Result]:
        """The matrices of a layer. Those outside the layers come when the model first uses them."""
        last = number == self._stages.layers
        recording = self._run(number, {s for s in self._waiting if s[0].layer in (0, number)})
        for stack in self._waiting:
            is_due = last or 0 < number == stack[0].layer
            if is_due and stack not in recording.powers:
                recording.add_group(stack)
        while recording.groups:
            inputs, stacks = recording.groups.pop(next(iter(recording.groups)))
            self._waiting = [stack for stack in self._waiting if stack not in stacks]
            plain = [stack for stack in stacks if self._sinks.get(stack) is None]
            for sharing in filter(None, [plain, *([s] for s in stacks if s not in plain)]):
                yield from self._fit_together(sharing, inputs, recording.powers)

    def replay(self, number: int, sizes: Sequence[int], shifts: Mapping[str, float]) -> None:
        """Pass a layer that an earlier run fitted, given its matrices' bytes and their shifts."""
        self._run(number, set())
        self._rooms -= np.array(sizes)
        for stack in [stack for stack in self._waiting if stack[0].layer == number]:
            self._waiting.remove(stack)
            for slot in stack:
                self._rooms += fixed_bytes(slot)
                if stack in self._worth:
                    self._forecast.settle(stack[0], shifts[slot.name])
                else:
                    self._rooms += self._average_share(slot)

    def _run(self, number: int, wanted: set[Stack]) -> Capture:
        recording = Capture(self, wanted)
        with _reusing_memory():
            for batch in self._batches:
                self._stages.advance(number, batch, recording.hook)
                recording.end_batch()
        self.source.release()
        return recording

    def _average_share(self, slot: Slot) -> np.ndarray:
        return (self._rates * math.prod(slot.shape)).astype(int)

    def _fit_together(
        self, stacks: Sequence[Stack], inputs: Inputs, powers: Mapping[Stack, float]
    ) -> Iterator[Result]:
        """Projections that share a factor."""
        for expert in range(len(stacks[0])):
            factor = inputs.factor(expert, self._sinks.get(stacks[0]))
            for stack in stacks:
                power = powers.get(stack, 0) / max(inputs.counts.sum(), 1)
                yield self._fit(stack, expert, factor, inputs.share(expert), power)
            del factor

    def _fit(self, stack: Stack, expert: int, factor: Factor, share: float, power: float) -> Result:
        slot = stack[expert]
        gains, costs = coding.level(
            self.source, slot, self._worth.get(stack, np.ones(slot.shape[0]))
        )
        costs[factor.order] *= factor.costs * share
        offers, shift, others = Offers(slot, costs), 0.0, None
        if stack in self._worth:
            shift = self._forecast.shift_of(stack[0], offers)
            self._forecast.settle(stack[0], shift)
            rooms, others = self._rooms, self._forecast.curve()
        else:
            rooms = self._average_share(slot)
            self._rooms += rooms
        choices = [offers.depths(room, others) for room in rooms]
        coded = coding.code(self.source, slot, gains, factor, choices, self.arithmetic)
        sizes = [each.matrix.traffic.resident_bytes for each in coded]
        self._rooms -= np.array(sizes) - fixed_bytes(slot)
        errors = [math.sqrt(each.lost / power) if power else 0.0 for each in coded]
        return Result(slot, [each.matrix for each in coded], errors, shift)
