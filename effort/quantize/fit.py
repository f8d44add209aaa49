"""A model's fit, a layer at a time, into any number of targets at once."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from effort.checkpoint import Checkpoint
from effort.families import layout
from effort.families.layout import Slot
from effort.io.arrays import Tensors
from effort.quantize import fisher
from effort.quantize.allocate import Options, RunningBudget, allocate
from effort.quantize.arithmetic import PlainArithmetic
from effort.quantize.capture import Capture
from effort.quantize.codebooks import Codebook, Unit
from effort.quantize.fisher import Sensitivity
from effort.quantize.hessian import Hessians
from effort.quantize.layers import Batch, Stack, Stages
from effort.quantize.ldlq import Factor, nested_order
from effort.quantize.weights import SourceMatrices, SourceMatrix

BATCH_TOKENS = 2048
_SAMPLED_EXPERTS = 4  # of a projection, to estimate its losses
_CACHED_BYTES = 256 << 20


@dataclass(eq=False)
class Target:
    """A codebook and a budget, in bytes of packed matrices.

    With `units`, each gets one option before any is coded, and `types` has their names. Without,
    every matrix is fitted, and chooses when its Hessian is known.
    """

    codebook: Codebook
    budget: int
    units: Sequence[Unit] | None = None
    types: dict[str, str] = field(default_factory=dict)

    @functools.cached_property
    def unit_of(self) -> dict[Slot, Unit]:
        return {slot: unit for unit in self.units or () for slot in unit.slots}

    def takes(self, slot: Slot) -> bool:
        return slot.bucketed if self.units is None else slot in self.unit_of


class Record(NamedTuple):
    """What a resumed fit needs to know of a finished matrix."""

    size: int
    shift: float  # see `RunningBudget`
    kl: float  # as its Hessian and Fisher information predict


class Result(NamedTuple):
    """One matrix of one target."""

    target: Target
    slot: Slot
    tensors: Tensors
    error: float  # of its outputs on the calibration text, relative to their size
    record: Record


class Recipe(NamedTuple):
    """What a factor depends on, beside its inputs."""

    order: tuple[int, ...]
    ridge: float
    own: Sensitivity | None  # of a projection with sinks, or that no gradient reached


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


class Fit:
    """Call `allocate`, then `stage` or `replay` for each layer, and `stage` for the head."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        windows: np.ndarray,
        targets: Sequence[Target],
        arithmetic: PlainArithmetic,
        scratch: Path,
    ) -> None:
        self._checkpoint, self._windows, self._targets = checkpoint, windows, targets
        self._source, self._scratch = SourceMatrices(checkpoint, arithmetic), scratch
        self._stages = Stages(checkpoint, arithmetic.device, scratch)
        tables = {slot: None for t in targets for slot in t.unit_of if not slot.bucketed}
        self._waiting = [*self._stages.stacks, *((slot,) for slot in tables)]
        self._budgets = {t: RunningBudget(t.budget) for t in targets if t.units is None}
        self._measured: dict[Stack, Sensitivity] = {}
        step = max(BATCH_TOKENS // windows.shape[1], 1)
        self._batches = [Batch(windows[n : n + step]) for n in range(0, len(windows), step)]

    def allocate(self, advanced: Callable[[], None]) -> None:
        """Measure Fisher information, and share out the bytes. Each stage advances 3 times."""
        with _reusing_memory():
            given = self._stages, self._source, self._windows, self._waiting, self._scratch
            self._measured = fisher.measure(*given, advanced)
        losses: dict[tuple[Codebook, Slot], np.ndarray] = {}
        for layer in range(self._stages.layers + 1):
            for stack in self._waiting:
                if stack[0].layer == layer:
                    self._estimate(stack, losses)
            advanced()
        for target in self._targets:
            if target.units is not None and not target.types:
                _choose_types(target, losses)

    def _estimate(self, stack: Stack, losses: dict[tuple[Codebook, Slot], np.ndarray]) -> None:
        """The options of a projection's matrices, from a few of them."""
        first, found = stack[0], {}
        for target in self._targets:
            codebook = target.codebook
            if not target.takes(first) or target.types:
                continue
            if codebook not in found:
                costs = self._measured[stack].inputs / len(stack) + self._ridge(target, stack)
                sampled = stack[:: max(len(stack) // _SAMPLED_EXPERTS, 1)]
                each = [codebook.losses(self._matrix(target, stack, s), costs) for s in sampled]
                found[codebook] = np.mean(each, axis=0)
            if target.units is None:
                self._budgets[target].expect(
                    first, len(stack), _options(target, first, found[codebook])
                )
            else:
                losses |= {(codebook, slot): found[codebook] for slot in stack}

    def stage(self, number: int) -> Iterator[Result]:
        """The matrices of a layer. Those outside the layers come when the model first uses them."""
        last = number == self._stages.layers
        capture = self._run(number, {s for s in self._waiting if s[0].layer in (0, number)})
        for stack in self._waiting:
            is_due = last or 0 < number == stack[0].layer
            if is_due and stack not in capture.powers:
                capture.add_group(stack)
        while capture.groups:
            hessians, stacks = capture.groups.pop(next(iter(capture.groups)))
            self._waiting = [stack for stack in self._waiting if stack not in stacks]
            for expert in range(len(stacks[0])):
                yield from self._fit_together(stacks, expert, hessians, capture.powers)

    def replay(self, number: int, records: Mapping[Target, Mapping[str, Record]]) -> None:
        """Pass a layer that an earlier run fitted, given its matrices' records by name."""
        self._run(number, set())
        for stack in list(self._waiting):
            if any(stack[0].name in its for its in records.values()):
                self._waiting.remove(stack)
        first = {slot.name: stack[0] for stack in self._measured for slot in stack}
        for target, budget in self._budgets.items():
            for name, record in records[target].items():
                budget.settle(first[name], record.size, record.shift)

    def _run(self, number: int, wanted: set[Stack]) -> Capture:
        capture = Capture(self._source, self._checkpoint.config["hidden_size"], wanted)
        with _reusing_memory():
            for batch in self._batches:
                self._stages.advance(number, batch, capture.hook)
                capture.end_batch()
        self._source.release()
        return capture

    def _matrix(self, target: Target, stack: Stack, slot: Slot) -> SourceMatrix:
        columns = target.unit_of[slot].columns if target.units else None
        measured = self._measured[stack]
        return SourceMatrix(self._source, slot, measured.outputs, columns, measured.coupling)

    def _ridge(self, target: Target, stack: Stack) -> float:
        """With units there is no copy of tied embeddings, so their errors count in the head's."""
        is_head = stack[0].name == layout.HEAD_MATRIX
        return self._measured[stack].as_embeddings if is_head and target.units else 0.0

    def _fit_together(
        self,
        stacks: Sequence[Stack],
        expert: int,
        hessians: Hessians,
        powers: Mapping[Stack, float],
    ) -> Iterator[Result]:
        """Matrices with the same inputs. Each distinct factor is made once, and held alone."""
        jobs: dict[Recipe, dict[tuple[Stack, Codebook], list[Target]]] = {}
        for stack in stacks:
            slot, measured = stack[expert], self._measured[stack]
            squares = hessians.squares(expert, measured.sinks.get(expert))
            for target in (target for target in self._targets if target.takes(slot)):
                stored = self._matrix(target, stack, slot).stored
                order = tuple(stored[nested_order(squares[stored])].tolist())
                is_shared = expert not in measured.sinks and measured.is_reached
                recipe = Recipe(order, self._ridge(target, stack), None if is_shared else measured)
                jobs.setdefault(recipe, defaultdict(list))[stack, target.codebook].append(target)
        for (inputs, ridge, own), its in jobs.items():
            if own and not own.is_reached:
                factor = Factor(np.array(inputs), None, own.inputs[list(inputs)])
            else:
                sinks = own.sinks[expert] if own else None
                factor = hessians.factor(expert, np.array(inputs), sinks, ridge)
            for (stack, _), targets in its.items():
                power = powers.get(stack, 0) / max(hessians.counts.sum(), 1)
                yield from self._fit(
                    targets, stack, stack[expert], factor, hessians.share(expert), power
                )
            del factor

    def _fit(
        self,
        targets: Sequence[Target],
        stack: Stack,
        slot: Slot,
        factor: Factor,
        share: float,
        power: float,
    ) -> Iterator[Result]:
        """One matrix, for targets of one codebook."""
        codebook, matrix = targets[0].codebook, self._matrix(targets[0], stack, slot)
        costs = factor.costs[np.argsort(factor.order)] * share
        for target in targets:
            if target.units is None:
                options = _options(target, slot, codebook.losses(matrix, costs))
                choice, size, shift = self._budgets[target].spend(stack[0], options)
            else:
                prices, name = codebook.prices(slot), target.types[target.unit_of[slot].name]
                choice, size, shift = np.array([list(prices).index(name)]), int(prices[name]), 0.0
            tensors, lost = codebook.quantize(matrix, choice, factor)
            record = Record(size, shift, lost * share * float(matrix.fisher.mean()))
            yield Result(target, slot, tensors, math.sqrt(lost / power) if power else 0.0, record)


def _options(target: Target, slot: Slot, losses: np.ndarray) -> Options:
    return Options(np.array(list(target.codebook.prices(slot).values()), float), losses)


def _choose_types(target: Target, losses: Mapping[tuple[Codebook, Slot], np.ndarray]) -> None:
    def summed(slots: Iterable[Slot]) -> Options:
        each = [_options(target, slot, losses[target.codebook, slot]) for slot in slots]
        return Options(*(np.sum(part, axis=0) for part in zip(*each, strict=True)))

    units = target.units or ()
    chosen = allocate([summed(unit.slots) for unit in units], target.budget)
    for unit, option in zip(units, chosen, strict=True):
        target.types[unit.name] = list(target.codebook.prices(unit.slots[0]))[option]
