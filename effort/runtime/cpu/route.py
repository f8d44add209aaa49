"""The route on a CPU: one program for a whole pass, which all its sequences share."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from effort.backends.cpu.product import BRIEF_TOKENS, pieces
from effort.backends.cpu.workspace import Workspace
from effort.runtime.cpu import modules
from effort.runtime.cpu.cache import KeyValues
from effort.runtime.cpu.decoder import Decoder, Positions
from effort.runtime.cpu.mirror import Mirrors
from effort.runtime.cpu.program import ProgramPass
from effort.runtime.model.graph_route import GraphRoute
from effort.runtime.model.meter import Meter
from effort.runtime.model.route import Feed, Logits, Route

_KEPT_PASSES = 32


def choose(model: Any, work: Workspace) -> Route:
    try:
        return ProgramRoute(model, modules.read(model), work)
    except modules.NoProgram as reason:
        return GraphRoute(model, str(reason))


class _Run(NamedTuple):
    """One sequence's tokens in a pass. `end` is its length once the whole call is done."""

    tokens: np.ndarray
    cache: KeyValues
    meter: Meter | None
    end: int


class ProgramRoute:
    lazy = False

    def __init__(self, model: Any, decoder: Decoder, work: Workspace) -> None:
        self._model, self._decoder, self._work = model, decoder, work
        self._graph, self._mirrors = GraphRoute(model, "of its caches"), Mirrors(decoder)
        self._passes: dict[tuple[int, float], ProgramPass] = {}  # the brief ones, the oldest first
        self._speeds = [each.rotation and each.rotation.speeds(1) for each in decoder.positions]

    def describe(self) -> str:
        return (
            "the CPU's program, one for each pass over the model and shared by its sequences, "
            f"because it knows the layers of {self._model.model_type}"
        )

    def new_cache(self) -> KeyValues:
        return KeyValues(self._decoder)

    def cache_bytes(self, length: int) -> int:
        return self.new_cache().bytes_at(length)

    def read(self, feed: Feed, effort: float, logits: bool = False) -> Logits | None:
        normed = self._alone(np.asarray(feed.tokens)[0], feed.cache, feed.meter, effort)
        return self._logits(normed, effort, feed.meter) if logits else None

    def reply(self, feeds: Sequence[Feed], effort: float) -> list[Logits]:
        """Every pass is brief, so that no result depends on how many tokens share it."""
        runs = []
        for feed in feeds:
            tokens = np.asarray(feed.tokens)[0]
            end = feed.cache.length + len(tokens)
            runs += [_Run(token, feed.cache, feed.meter, end) for token in tokens[:, None]]
        meter = feeds[0].meter if len(feeds) == 1 else None
        logits = [
            self._logits(self._pass(runs[some], effort), effort, meter)
            for some in pieces(len(runs), BRIEF_TOKENS)
        ]
        rows = np.concatenate(logits) if len(logits) > 1 else logits[0]
        edges = itertools.accumulate((feed.tokens.size for feed in feeds), initial=0)
        return [rows[start:stop] for start, stop in itertools.pairwise(edges)]

    def with_layer_caches(
        self, tokens: mx.array, cache: Any, logits: bool = True, **options: Any
    ) -> mx.array | None:
        dial, (batch, length) = self._model.dial, tokens.shape
        mirror = self._mirrors.take(cache, length) if cache else None
        plain = tokens.size and all(value is None for value in options.values())
        if not plain or (cache and (batch > 1 or not mirror)):
            return self._graph.with_layer_caches(tokens, cache, logits, **options)
        normed = [
            self._alone(row, mirror or self.new_cache(), dial.meter, dial.effort, cache)
            for row in np.asarray(tokens)
        ]
        if not logits:
            return None
        return mx.array(np.stack([self._logits(each, dial.effort, dial.meter) for each in normed]))

    def warm_up(self) -> None:
        with self._work.lock:
            ProgramPass(self._decoder, self._work, BRIEF_TOKENS + 1, 1.0)
        self.reply([Feed(mx.array([[0]]), self.new_cache())], self._model.effort)

    def _alone(
        self,
        tokens: np.ndarray,
        cache: KeyValues,
        meter: Meter | None,
        effort: float,
        layers: Any = None,
    ) -> np.ndarray:
        """One sequence's normed last states. `cache` may mirror mlx-lm's `layers`."""
        end, normed = cache.length + len(tokens), []
        for some in pieces(len(tokens)):
            normed.append(self._pass([_Run(tokens[some], cache, meter, end)], effort))
            if layers:
                self._mirrors.give(layers, cache)
        return np.concatenate(normed)

    def _pass(self, runs: Sequence[_Run], effort: float) -> np.ndarray:
        lengths, positions = {id(run.cache): run.cache.length for run in runs}, list[int]()
        for run in runs:
            start, lengths[id(run.cache)] = (
                lengths[id(run.cache)],
                lengths[id(run.cache)] + len(run.tokens),
            )
            positions += range(start, lengths[id(run.cache)])
            run.cache.reserve(run.end)
        owners = [run for run in runs for _ in run.tokens]
        with self._work.lock:
            step = self._program(len(positions), effort)
            at = np.array(positions)
            step.hidden[:] = self._decoder.embed(np.concatenate([run.tokens for run in runs]), at)
            for number, run in enumerate(owners[: step.runs.shape[1]]):
                step.runs[:, number, :2], step.runs[:, number, 2] = run.cache.places, at[number]
            for number, kind in enumerate(self._decoder.positions):
                step.turns[number][:] = self._turns(number, at, [run.end for run in owners])
                step.scales[number][:] = _scales(kind, at)
            step.run()
            _count(step, runs)
            for run in runs:
                run.cache.length = lengths[id(run.cache)]
            return step.normed.copy()

    def _program(self, tokens: int, effort: float) -> ProgramPass:
        key = tokens, effort
        step = self._passes.pop(key, None) or ProgramPass(self._decoder, self._work, tokens, effort)
        if step.brief:
            self._passes[key] = step
            if len(self._passes) > _KEPT_PASSES:
                del self._passes[next(iter(self._passes))]
        return step

    def _turns(self, number: int, positions: np.ndarray, ends: list[int]) -> np.ndarray:
        shape, rotation, *_ = self._decoder.positions[number]
        if rotation is None:
            return shape.turns(np.empty((len(positions), 0)), 1.0)
        steady, speeds = rotation.steady_length, self._speeds[number]
        if max(ends) > steady:
            speeds = np.array([speeds if end <= steady else rotation.speeds(end) for end in ends])
        return shape.turns(positions[:, None] * speeds, rotation.magnitude)

    def _logits(self, normed: np.ndarray, effort: float, meter: Meter | None) -> np.ndarray:
        decoder = self._decoder
        with self._model.dial.turned(effort, meter):
            logits = np.asarray(decoder.head(normed))
        if decoder.logit_scale != 1:
            logits = logits * np.float32(decoder.logit_scale)
        return (
            np.tanh(logits / decoder.logit_cap) * decoder.logit_cap if decoder.logit_cap else logits
        )


def _scales(kind: Positions, positions: np.ndarray) -> np.ndarray | float:
    if kind.growth is None:
        return kind.scale
    beta, period = kind.growth
    return kind.scale * (1 + beta * np.log1p(positions // period))


def _count(step: ProgramPass, runs: Sequence[_Run]) -> None:
    if not any(run.meter for run in runs):
        return
    edges = list(itertools.accumulate((len(run.tokens) for run in runs), initial=0))
    for (cost, per_token), counts in step.rows_read.items():
        by_token = np.add.reduce(counts, dtype=np.int64).reshape(-1, per_token).sum(axis=1).tolist()
        for run, (start, stop) in zip(runs, itertools.pairwise(edges), strict=True):
            if run.meter:
                vectors = len(counts) * per_token * (stop - start)
                run.meter.count(sum(by_token[start:stop]), vectors, cost)
