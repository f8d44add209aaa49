"""The route on a CPU: one program for a whole pass, which all its sequences share."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from effort.backends.cpu.matmul import DECODE_TOKENS, chunks
from effort.backends.cpu.workspace import Workspace
from effort.runtime.cpu import parts
from effort.runtime.cpu.cache import KeyValues
from effort.runtime.cpu.mirror import Mirrors
from effort.runtime.cpu.program import ProgramPass
from effort.runtime.model.graph_route import GraphRoute
from effort.runtime.model.meter import Meter
from effort.runtime.model.route import Feed, Logits

_CACHED_PASSES = 32


class _Run(NamedTuple):
    """One sequence's tokens in a pass. `end` is its length once the whole call is done."""

    tokens: np.ndarray
    cache: KeyValues
    meter: Meter | None
    end: int


class ProgramRoute:
    lazy = False

    def __init__(self, model: Any, work: Workspace) -> None:
        self._model, self._decoder, self._work = model, parts.read(model), work
        self._graph, self._mirrors = GraphRoute(model, "of its caches"), Mirrors(self._decoder)
        kinds = list(map(parts.Positions.of, self._decoder.attentions))
        self._kinds = [kind for at, kind in enumerate(kinds) if kind not in kinds[:at]]
        self._new_pass = functools.partial(ProgramPass, self._decoder, self._kinds, work)
        self._decode_pass = functools.lru_cache(_CACHED_PASSES)(self._new_pass)

    def describe(self) -> str:
        return (
            "the CPU's program, one for each pass over the model and shared by its sequences, "
            f"because it knows the layers of {self._model.model_type}"
        )

    def new_cache(self) -> KeyValues:
        return KeyValues(self._decoder)

    def cache_bytes(self, length: int) -> int:
        return self.new_cache().bytes_at(length)

    def prefill(self, feed: Feed, effort: float, logits: bool = False) -> Logits | None:
        normed = self._alone(np.asarray(feed.tokens)[0], feed.cache, feed.meter, effort)
        return self._logits(normed, effort, feed.meter) if logits else None

    def decode(self, feeds: Sequence[Feed], effort: float) -> list[Logits]:
        """Decode in passes of few tokens, so that no result depends on how many share one."""
        runs = []
        for feed in feeds:
            tokens = np.asarray(feed.tokens)[0]
            end = feed.cache.length + len(tokens)
            runs += [_Run(token, feed.cache, feed.meter, end) for token in tokens[:, None]]
        meter = feeds[0].meter if len(feeds) == 1 else None
        logits = [
            self._logits(self._pass(runs[some], effort), effort, meter)
            for some in chunks(len(runs), DECODE_TOKENS)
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
            self._new_pass(DECODE_TOKENS + 1, 1.0)
        self.decode([Feed(mx.array([[0]]), self.new_cache())], self._model.effort)

    def _alone(
        self,
        tokens: np.ndarray,
        cache: KeyValues,
        meter: Meter | None,
        effort: float,
        layers: Any = None,
    ) -> np.ndarray:
        """Run one sequence's tokens, up to the final norm. `cache` may mirror mlx-lm's `layers`."""
        end, normed = cache.length + len(tokens), []
        for some in chunks(len(tokens)):
            normed.append(self._pass([_Run(tokens[some], cache, meter, end)], effort))
            if layers:
                self._mirrors.give(layers, cache)
        return np.concatenate(normed)

    def _pass(self, runs: Sequence[_Run], effort: float) -> np.ndarray:
        lengths, positions = {id(run.cache): run.cache.length for run in runs}, list[int]()
        for run in runs:
            start = lengths[id(run.cache)]
            lengths[id(run.cache)] += len(run.tokens)
            positions += range(start, lengths[id(run.cache)])
            run.cache.reserve(run.end)
        owners = [run for run in runs for _ in run.tokens]
        with self._work.lock:
            make = self._decode_pass if len(positions) <= DECODE_TOKENS else self._new_pass
            step, at = make(len(positions), effort), np.array(positions)
            tokens = np.concatenate([run.tokens for run in runs])
            step.hidden[:] = parts.embed(self._decoder, tokens, at)
            for number, run in enumerate(owners[: step.runs.shape[1]]):
                step.runs[:, number, :2], step.runs[:, number, 2] = run.cache.places, at[number]
            for kind, cos_sin, scales in zip(self._kinds, step.cos_sin, step.scales, strict=True):
                cos_sin[:], scales[:] = kind.cos_sin(at, [r.end for r in owners]), kind.scales(at)
            step.run()
            _count(step, runs)
            for run in runs:
                run.cache.length = lengths[id(run.cache)]
            return step.normed.copy()

    def _logits(self, normed: np.ndarray, effort: float, meter: Meter | None) -> np.ndarray:
        with self._model.dial.turned(effort, meter):
            return parts.logits(self._decoder, normed)


def _count(step: ProgramPass, runs: Sequence[_Run]) -> None:
    """Tell each sequence's meter the rows that its tokens read."""
    if not any(run.meter for run in runs):
        return
    edges = list(itertools.accumulate((len(run.tokens) for run in runs), initial=0))
    for (cost, per_token), counts in step.rows_read.items():
        by_token = np.add.reduce(counts, dtype=np.int64).reshape(-1, per_token).sum(axis=1).tolist()
        for run, (start, stop) in zip(runs, itertools.pairwise(edges), strict=True):
            if run.meter:
                vectors = len(counts) * per_token * (stop - start)
                run.meter.count(sum(by_token[start:stop]), vectors, cost)
