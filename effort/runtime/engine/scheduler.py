"""The engine: requests join and leave between steps, and a step advances all of them."""

import contextlib
import math
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx

from effort.errors import EffortError
from effort.runtime import device
from effort.runtime.engine import decoding, prompts
from effort.runtime.engine.events import End, Event
from effort.runtime.engine.prompts import Chunks, PromptCache
from effort.runtime.engine.sampling import Sampler
from effort.runtime.engine.sequence import Sequence
from effort.runtime.engine.settings import Settings
from effort.runtime.model.graph_route import GraphRoute, KVQuantization
from effort.runtime.model.meter import Meter
from effort.runtime.model.route import Route
from effort.text.lengths import ContextError
from effort.text.replies import MarkupParser

_SCORED_AT_ONCE = 128  # each token of a scored prompt has a row of logits
_RESERVED_TOKENS = 1024  # of a reply, when its sequence is admitted: few replies are longer
_STEPS_PER_CLEARING = 256  # MLX keeps freed buffers, and those of a growing cache never fit again


@dataclass
class Engine:
    """`context` counts a prompt and its reply. Without a tokenizer, replies have no text.

    A sequence waits while `max_sequences` are at work, or while its cache would take theirs past
    `max_cache_bytes`. All but `check` must be called on the model's thread.
    """

    model: Any
    tokenizer: Any = None
    context: int | None = None
    prompt_effort: float = 1.0
    draft_effort: float | None = None
    kv: KVQuantization | None = None
    prompt_cache: PromptCache = field(default_factory=lambda: PromptCache(0, 0))
    max_sequences: int = 8
    max_cache_bytes: float = math.inf

    def __post_init__(self) -> None:
        self.token_count: int = self.model.vocabulary
        self._turn_ends, self._spared = frozenset[int](), list[int]()
        if self.tokenizer is not None:
            self.token_count = min(self.tokenizer.token_count, self.token_count)
            self._turn_ends = frozenset(self.tokenizer.eos_token_ids)
            newline = self.tokenizer.encode("\n", add_special_tokens=False)
            self._spared = [*self._turn_ends, *newline]
        self.route: Route = self.model.route
        if self.kv:
            self.route = GraphRoute(self.model, "--kv-bits needs its caches", self.kv)
        elif self.model.rope_switch:
            self.route = GraphRoute(self.model, "longrope prefills a growing text again")
        if self.draft_effort and not self.route.new_cache().can_rewind(0):
            raise EffortError("--draft-effort needs a model whose cache can forget a wrong draft")
        self._waiting: list[Sequence] = []
        self._active: list[Sequence] = []  # the oldest first
        self._prefilling: list[Sequence] = []  # the active ones with prompt left, in their turns
        self._ended: list[Sequence] = []
        self._device = contextlib.ExitStack()  # holds the wired limit for as long as we are busy
        self._steps = 0

    def warm_up(self, say: Callable[[str], None]) -> None:
        """Compile, and meet now the failures that would otherwise come in the middle of a reply."""
        with device.generating(self.model):
            self.model.warm_up(say)
            if self.kv and isinstance(self.route, GraphRoute):
                if self.context is None or self.kv.start < self.context:
                    self.route.check_quantizing()
                if self.kv.start:
                    say(
                        f"--kv-bits acts once a text has {self.kv.start} tokens: "
                        "--quantized-kv-start 0 makes it act from the first"
                    )

    def check(self, prompt: list[int], replying: bool = True) -> None:
        """Refuse a prompt that cannot be run."""
        if not prompt:
            raise EffortError("the prompt is empty")
        if self.context is not None and len(prompt) + replying > self.context:
            full = ", which leaves no room for a reply" if len(prompt) == self.context else ""
            raise ContextError(f"{len(prompt)} tokens", f"{self.context}{full}")
        for token in (min(prompt), max(prompt)):
            if not 0 <= token < self.token_count:
                raise EffortError(f"the prompt has token {token}, which the model does not know")

    def add(
        self, prompt: Iterable[int], settings: Settings, meter: Meter | None = None
    ) -> Sequence:
        """`meter` counts the rows that the sequence's matmuls read."""
        prompt = list(prompt)
        limit = sys.maxsize if settings.max_tokens is None else settings.max_tokens
        self.check(prompt, replying=limit > 0)
        if self.context is not None:
            limit = min(limit, self.context - len(prompt))
        if settings.parser is None and self.tokenizer is not None:
            settings = replace(settings, parser=MarkupParser(self.tokenizer))
        chunks, lazy = self._cut(prompt[:-1], settings, limit), self.route.lazy
        with mx.stream(self.model.device):
            sampler = Sampler(settings.sampling, prompt, self.token_count, self._spared, lazy)
            sequence = Sequence(
                prompt, chunks, settings, limit, sampler, self._turn_ends, meter or Meter()
            )
        self._waiting.append(sequence)
        return sequence

    def cancel(self, sequence: Sequence) -> None:
        """It ends now, and the next step reports that. One that has ended is left as it is."""
        if sequence in self._waiting or sequence in self._active:
            self._retire(sequence)

    @property
    def busy(self) -> bool:
        """Whether a step has anything to do or to report."""
        return bool(self._waiting or self._active or self._ended)

    def step(self) -> list[tuple[Sequence, Event]]:
        """Prefill up to a chunk of prompts, and decode a token for each prefilled sequence."""
        if not self._steps:
            self._device.enter_context(device.wired(self.model))
        self._steps += 1
        with mx.stream(self.model.device):
            self._admit()
            running = self._within_memory()
            self._prefill(running)
            decodes = [each for each in running if not (each.ended or each.prefilling)]
            for effort in dict.fromkeys(each.settings.effort for each in decodes):
                alike = [each for each in decodes if each.settings.effort == effort]
                decoding.advance(self.route, alike, self.draft_effort or 0, self._guard)
            for sequence in [each for each in self._active if each.ended]:
                self._retire(sequence)
        events = []
        for sequence in (*self._ended, *self._active):
            events += [(sequence, event) for event in sequence.events]
            sequence.events = []
        if self._ended or self._steps % _STEPS_PER_CLEARING == 0:
            mx.clear_cache()
        self._ended = []
        if not self.busy:
            self._steps = 0
            self._device.close()
        return events

    def run(
        self, prompt: Iterable[int], settings: Settings, meter: Meter | None = None
    ) -> Generator[Event, None, None]:
        """The events of one request, for a client that has the engine to itself.

        A failure is raised. Closing the iterator cancels the request.
        """
        sequence = self.add(prompt, settings, meter)
        try:
            while self.busy:
                for _, event in self.step():
                    if isinstance(event, End) and event.error:
                        raise event.error
                    yield event
        finally:
            if self.busy:
                self.cancel(sequence)
                self.step()

    def _cut(self, tokens: list[int], settings: Settings, limit: int) -> Chunks:
        if settings.score_prompt:
            starts = range(0, len(tokens), _SCORED_AT_ONCE)
            return tuple(tuple(tokens[start : start + _SCORED_AT_ONCE]) for start in starts)
        return prompts.cut(tokens, self._turn_ends) if limit else ()

    def _bytes_needed(self, sequence: Sequence) -> int:
        reply = max(sequence.outcome.tokens, min(sequence.limit, _RESERVED_TOKENS))
        return self.route.cache_bytes(len(sequence.prompt) + reply)

    def _admit(self) -> None:
        for sequence in list(self._waiting):
            needed = sum(map(self._bytes_needed, (*self._active, sequence)))
            full = len(self._active) >= self.max_sequences or needed > self.max_cache_bytes
            if self._active and full:
                return
            if not any(self._prefills_for(other, sequence) for other in self._prefilling):
                self._waiting.remove(sequence)
                self._active.append(sequence)
                with self._guard(sequence):
                    self._start(sequence)

    @staticmethod
    def _prefills_for(other: Sequence, sequence: Sequence) -> bool:
        """Whether the other's next chunk is the sequence's too, which then waits for it."""
        if other.settings.score_prompt or sequence.settings.score_prompt:
            return False
        return prompts.shared(other.chunks, sequence.chunks) > other.prefilled

    def _start(self, sequence: Sequence) -> None:
        empty, longest = self.route.new_cache(), len(sequence.prompt) + sequence.limit
        if sequence.settings.score_prompt:  # it needs every token's logits, so it reuses nothing
            sequence.start(empty, 0, rewinds=False)
        else:
            # Quantizing cannot be undone, nor can longrope's second prefill.
            changes = self.kv is not None or longest > (self.model.rope_switch or math.inf)
            rewinds = not changes and empty.can_rewind(longest)
            if not rewinds:
                chunks, prefix = sequence.chunks, sequence.settings.prefix_tokens
                sequence.snapshots = self.prompt_cache.branches(chunks, prefix, self._turn_ends)
            cache, held = self._reusable(sequence.chunks)
            sequence.start(empty if cache is None else cache, held, rewinds)
        if sequence.prefilling:
            self._prefilling.insert(0, sequence)
        self._snapshot(sequence)

    def _reusable(self, chunks: Chunks) -> tuple[Any, int]:
        """A cache that holds leading chunks, from the prompt cache or from a sequence at work."""
        lender, most = None, self.prompt_cache.holds(chunks)
        for other in self._active:
            count = prompts.shared(other.chunks[: other.prefilled], chunks)
            if other.rewinds and count > most:
                lender, most = other, count
        if lender is None:
            return self.prompt_cache.take(chunks)
        cache = lender.cache.copy()
        cache.rewind(prompts.length(chunks[:most]))
        return cache, most

    def _within_memory(self) -> list[Sequence]:
        """Once replies outgrow the memory for caches, the younger ones wait for the oldest."""
        if sum(map(self._bytes_needed, self._active)) > self.max_cache_bytes:
            return self._active[:1]
        return list(self._active)

    def _prefill(self, running: list[Sequence]) -> None:
        """No more than a chunk's worth in all, so that the replies keep coming."""
        budget = prompts.LONGEST_CHUNK
        for sequence in [each for each in self._prefilling if each in running and not each.ended]:
            size = len(sequence.chunks[sequence.prefilled])
            if size > budget and budget < prompts.LONGEST_CHUNK:
                return
            budget -= size
            self._prefilling.remove(sequence)
            with self._guard(sequence):
                sequence.prefill_chunk(self.route, self.prompt_effort)
                self._snapshot(sequence)
                if sequence.prefilling:
                    self._prefilling.append(sequence)

    def _snapshot(self, sequence: Sequence) -> None:
        if sequence.prefilled in sequence.snapshots:
            done = sequence.chunks[: sequence.prefilled]
            self.prompt_cache.keep(done, sequence.cache, rewinds=False)

    def _retire(self, sequence: Sequence, error: Exception | None = None) -> None:
        for queue in (self._waiting, self._active, self._prefilling):
            if sequence in queue:
                queue.remove(sequence)
        if error is None:
            sequence.outcome.share_read = sequence.meter.share
            if sequence.rewinds and (done := sequence.chunks[: sequence.prefilled]):
                sequence.cache.rewind(prompts.length(done))
                self.prompt_cache.keep(done, sequence.cache, rewinds=True)
        sequence.ended, sequence.cache = True, None
        sequence.picks.clear()
        sequence.events.append(End(sequence.outcome, error))
        self._ended.append(sequence)

    @contextlib.contextmanager
    def _guard(self, *sequences: Sequence) -> Iterator[None]:
        try:
            with device.naming_shortage(self.model):
                yield
        except Exception as error:
            for sequence in sequences:
                if sequence in self._active:
                    self._retire(sequence, error)
        except BaseException:  # Ctrl-C: a cache may hold half a token, so none is kept
            for sequence in sequences:
                sequence.rewinds = False
            raise
