"""One request inside the engine: its tokens, cache, sampler and parser."""

import time
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from effort.runtime.engine import prompts
from effort.runtime.engine.events import Event, Finish, Outcome, Prefilled, PromptLogprobs, Sampled
from effort.runtime.engine.prompts import Chunks
from effort.runtime.engine.sampling import Logprobs, Sampler, score
from effort.runtime.engine.settings import Settings
from effort.runtime.model.meter import Meter
from effort.runtime.model.route import Feed, Logits, Route
from effort.text.events import ReplyPart


class Pick(NamedTuple):
    """A token that is chosen but not yet reported. On a GPU it may still be on its way."""

    token: mx.array
    logits: Any


@dataclass(eq=False)
class Sequence:
    """One request's state. Only the engine calls its methods.

    The chunks are all of the prompt but its last token, whose pass gives the reply's first token
    and so has the reply's effort.
    """

    prompt: list[int]
    chunks: Chunks
    settings: Settings
    limit: int
    sampler: Sampler
    turn_ends: frozenset[int]
    meter: Meter

    def __post_init__(self) -> None:
        self.outcome, self._parser = Outcome(len(self.prompt)), self.settings.parser
        self.events: list[Event] = []  # since the last step
        self._reply: list[ReplyPart] = []
        self.ended = False

        self.cache: Any = None  # from its admission on
        self.rewinds = False  # whether that cache can go back to any earlier length
        self.snapshots: set[int] = set()  # if not, it is cached after these counts of chunks
        self.prefilled = 0
        self._prompt_logprobs: list[Logprobs] = []

        self.last = mx.array([self.prompt[-1:]])  # the token that the next pass takes
        self.position = len(self.prompt) - 1  # of that token
        self.picks: deque[Pick] = deque()
        self._started = self._decoding_since = 0.0

    @property
    def prefilling(self) -> bool:
        return self.prefilled < len(self.chunks)

    @property
    def left(self) -> int:
        """The tokens that may still be picked."""
        return self.limit - self.outcome.tokens - len(self.picks)

    def start(self, cache: Any, cached: int, rewinds: bool) -> None:
        self.cache, self.prefilled, self.rewinds = cache, cached, rewinds
        self.outcome.cached_tokens = prompts.length(self.chunks[:cached])
        self._started = time.perf_counter()
        self._after_prefill()

    def prefill_chunk(self, route: Route, prompt_effort: float) -> None:
        start = prompts.length(self.chunks[: self.prefilled])
        chunk = self.chunks[self.prefilled]
        if self.settings.score_prompt:
            feed = Feed(mx.array([chunk]), self.cache, self.meter)
            logits = np.asarray(route.prefill(feed, self.settings.effort, logits=True))
            top, count = self.settings.top_logprobs or 0, self.sampler.token_count
            for row, token in zip(logits, self.prompt[start + 1 :], strict=False):
                self._prompt_logprobs.append(score(row, token, top, count))
        else:
            route.prefill(Feed(mx.array([chunk]), self.cache), prompt_effort)
        self.prefilled += 1
        self.events.append(Prefilled(start + len(chunk), len(self.prompt) - 1))
        self._after_prefill()

    def _after_prefill(self) -> None:
        if self.prefilling:
            return
        if self.settings.score_prompt:
            self.events.append(PromptLogprobs(self._prompt_logprobs))
        self._decoding_since = time.perf_counter()
        self.outcome.prompt_seconds = self._decoding_since - self._started
        if not self.limit:
            self._end("length")

    def pick(self, logits: Logits) -> None:
        """Choose what follows `last`, from the logits of its pass."""
        constraint = self.settings.constraint
        allowed = constraint.allowed() if constraint else None
        self.last, row = self.sampler.pick(logits, self.last, self.position, allowed)
        self.position += 1
        self.picks.append(Pick(self.last, row))
        if self.sampler.lazy:
            mx.async_eval(self.last)

    def report(self) -> int:
        """Wait for the oldest pick, and turn it into events."""
        picked, logits = self.picks.popleft()
        token, top, outcome = int(picked.item()), self.settings.top_logprobs, self.outcome  # type: ignore[arg-type]
        outcome.tokens += 1
        now = time.perf_counter()
        outcome.reply_seconds = now - self._decoding_since
        if outcome.tokens == 1:
            outcome.prompt_seconds = now - self._started
        logprobs = None if top is None else score(logits, token, top, self.sampler.token_count)
        ends_turn = token in self.turn_ends
        self.events.append(Sampled(token, logprobs))
        if not ends_turn:
            if self.settings.constraint:
                self.settings.constraint.advance(token)
            if self._parser:
                self._hand_on(self._parser.add(token))
        if ends_turn or (self._parser and self._parser.stopped):
            self._end("stop")
        elif outcome.tokens == self.limit:
            self._end("length")
        return token

    def _hand_on(self, parts: list[ReplyPart]) -> None:
        self.events += parts
        self._reply += parts

    def _end(self, finish: Finish) -> None:
        if self._parser:
            self._hand_on(self._parser.finish())
            finish = "stop" if self._parser.stopped else finish
            if finish == "stop" and self.settings.constraint:
                self.settings.constraint.check(self._reply)
        self.outcome.finish, self.ended = finish, True
