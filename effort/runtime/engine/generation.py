"""From a prompt's tokens to a reply: what `generate`, `chat` and `serve` share."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import KVCache, make_prompt_cache

from effort.errors import EffortError
from effort.runtime import device
from effort.runtime.engine import prompts
from effort.runtime.engine.decoding import Decoder, KVQuantization, Picks
from effort.runtime.engine.prompts import Cache, Pieces, PromptCache
from effort.runtime.engine.sampling import Logprobs, Sampler, Sampling, score
from effort.runtime.model import layers
from effort.text.stops import StopMatcher

_SCORED_AT_ONCE = 128  # each token of a scored prompt has a row of logits
_TOKENS_PER_CLEARING = 256  # MLX keeps freed buffers, and those of a growing cache never fit again

Finish = Literal["stop", "length", "halted"]


class ContextError(EffortError):
    """A prompt does not fit in the context."""


@dataclass(frozen=True)
class Settings:
    """What can differ from one reply to the next."""

    effort: float
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop: Sequence[str] = ()
    draft_tokens: int = 0  # per check, if the generator has a draft effort
    continuing: bool = False  # the reply carries on the prompt's text, so a first space counts
    top_logprobs: int | None = None  # None scores nothing
    score_prompt: bool = False


class Step(NamedTuple):
    """One token. Its text may come with a later step, or never if it is part of a stop string."""

    text: str
    score: Logprobs | None


@dataclass
class Outcome:
    """How a reply went. The prompt's time runs to the first token, the reply's includes it."""

    prompt_tokens: int
    cached_tokens: int = 0
    tokens: int = 0
    finish: Finish = "halted"
    prompt_seconds: float = 0.0
    reply_seconds: float = 0.0
    share_read: float = 0.0
    drafted: int = 0
    accepted: int = 0


class Listener:
    """Whom a reply is for."""

    halted = False  # looked at after each token, and each piece of the prompt

    def scored(self, scores: list[Logprobs]) -> None:
        """The scores of the prompt's tokens from the second on, if they were asked for."""

    def step(self, step: Step) -> None:
        """The reply's next token."""


@dataclass
class Generator:
    """A model that writes one reply at a time. `context` counts the prompt and the reply."""

    model: Any
    tokenizer: Any
    context: int | None
    prompt_effort: float = 1.0
    draft_effort: float | None = None
    kv: KVQuantization | None = None
    prompt_cache: PromptCache = field(default_factory=lambda: PromptCache(0, 0))

    def __post_init__(self) -> None:
        self.token_count: int = min(self.tokenizer.token_count, self.model.vocabulary)
        self._ends = frozenset(self.tokenizer.eos_token_ids)
        self._spared = [*self._ends, *self.tokenizer.encode("\n", add_special_tokens=False)]
        if self.draft_effort and not prompts.can_rewind(make_prompt_cache(self.model), 0):
            raise EffortError("--draft-effort needs a model whose cache can forget a wrong draft")

    def warm_up(self, say: Callable[[str], None]) -> None:
        """Compile, and meet now the failures that would otherwise come in the middle of a reply."""
        with device.generating(self.model):
            self.model.warm_up(say)
            if self.kv and (self.context is None or self.kv.start < self.context):
                self._try_quantizing(self.kv)

    def _try_quantizing(self, kv: KVQuantization) -> None:
        refusal = f"this model cannot take --kv-bits {kv.bits}"
        cache = make_prompt_cache(self.model)
        if not any(isinstance(layer, KVCache) for layer in cache):
            raise EffortError(
                f"{refusal}: each of its layers has a window or a state of fixed size"
            )
        self.model.prefill([0], cache, self.prompt_effort)
        try:
            kv._replace(start=0).apply(cache)
            self.model.prefill([0], cache, self.prompt_effort)
        except (ValueError, NotImplementedError) as error:
            raise EffortError(f"{refusal} with --kv-group-size {kv.group_size}: {error}") from None

    def check(self, prompt: Sequence[int], replying: bool = True) -> None:
        """Refuse a prompt that cannot be run. It needs no model, so any thread may call it."""
        if not prompt:
            raise EffortError("the prompt is empty")
        if self.context is not None and len(prompt) + replying > self.context:
            full = ", which leaves no room for a reply" if len(prompt) == self.context else ""
            raise ContextError(
                f"the prompt has {len(prompt)} tokens and the context holds {self.context}{full} "
                "(--max-context sets another limit)"
            )
        for token in (min(prompt), max(prompt)):
            if not 0 <= token < self.token_count:
                raise EffortError(f"the prompt has token {token}, which the model does not know")

    def reply(self, prompt: Sequence[int], settings: Settings, listener: Listener) -> Outcome:
        self.check(prompt, settings.max_tokens > 0)
        count = settings.max_tokens
        if self.context is not None:
            count = min(count, self.context - len(prompt))
        outcome, started = Outcome(len(prompt)), time.perf_counter()
        with device.generating(self.model), self.model.dial.turned(settings.effort):
            meter = self.model.dial.meter = layers.Meter()
            cache = make_prompt_cache(self.model)
            # Quantizing cannot be undone, so such a cache is copied rather than rewound.
            rewinds = self.kv is None and prompts.can_rewind(cache, len(prompt) + count)
            read: Pieces = ()
            if settings.score_prompt:
                self._score(prompt, cache, settings.top_logprobs or 0, listener)
            elif count:
                cache, read = self._read(prompt, cache, rewinds, listener, outcome)
            outcome.prompt_seconds = time.perf_counter() - started
            if not count:
                outcome.finish = "length"
            elif not listener.halted:
                self._write(prompt, cache, count, settings, listener, outcome)
            if rewinds and read:
                prompts.rewind(cache, prompts.length(read))
                self.prompt_cache.keep(read, cache, rewinds=True)
            outcome.share_read = meter.share
        del cache
        mx.clear_cache()
        return outcome

    def _read(
        self,
        prompt: Sequence[int],
        empty: Cache,
        rewinds: bool,
        listener: Listener,
        outcome: Outcome,
    ) -> tuple[Cache, Pieces]:
        """All but the last token, whose pass gives the reply's first and so has its effort."""
        pieces = prompts.cut(prompt[:-1], self._ends)
        cache, done = self.prompt_cache.take(pieces)
        cache = cache or empty
        outcome.cached_tokens = prompts.length(pieces[:done])
        while not listener.halted:
            # The last piece serves this prompt again, and those before it the chat's next turn.
            if not rewinds and done >= len(pieces) - 1:
                self.prompt_cache.keep(pieces[:done], cache, rewinds=False)
            if done == len(pieces):
                break
            self.model.prefill(list(pieces[done]), cache, self.prompt_effort)
            self._tidy(cache)
            done += 1
        return cache, pieces[:done]

    def _score(self, prompt: Sequence[int], cache: Cache, top: int, listener: Listener) -> None:
        scores = []
        for start in range(0, len(prompt) - 1, _SCORED_AT_ONCE):
            if listener.halted:
                return
            tokens = prompt[start : start + _SCORED_AT_ONCE + 1]
            logits = np.asarray(self.model(mx.array([tokens[:-1]]), cache=cache))[0]
            for row, token in zip(logits, tokens[1:], strict=True):
                scores.append(score(row, token, top, self.token_count))
            self._tidy(cache)
        listener.scored(scores)

    def _tidy(self, cache: Cache) -> None:
        if self.kv:
            self.kv.apply(cache)
        mx.clear_cache()

    def _write(
        self,
        prompt: Sequence[int],
        cache: Cache,
        count: int,
        settings: Settings,
        listener: Listener,
        outcome: Outcome,
    ) -> None:
        sampler = Sampler(
            settings.sampling, prompt, self.token_count, self._spared, lazy=layers.on_gpu()
        )
        decoder = Decoder(self.model, cache, len(prompt) - 1, sampler, self.kv)
        picks: Picks
        if self.draft_effort and self.draft_effort < settings.effort and settings.draft_tokens:
            picks = decoder.drafting(prompt[-1], count, self.draft_effort, settings.draft_tokens)
        else:
            picks = decoder.plain(prompt[-1], count)
        tokenizer, top = self.tokenizer, settings.top_logprobs
        speller = StopMatcher(
            tokenizer.continuing_detokenizer() if settings.continuing else tokenizer.detokenizer,
            settings.stop,
        )
        started = time.perf_counter()
        for outcome.tokens, (token, logits) in enumerate(picks, 1):
            if outcome.tokens == 1:
                outcome.prompt_seconds += time.perf_counter() - started
            ended, last = token in self._ends, outcome.tokens == count
            text = speller.add(None if ended else token, ended or last)
            scored = None if top is None else score(logits, token, top, self.token_count)
            listener.step(Step(text, scored))
            if ended or speller.stopped or last:
                outcome.finish = "stop" if ended or speller.stopped else "length"
                break
            if listener.halted:
                break
            if outcome.tokens % _TOKENS_PER_CLEARING == 0:
                mx.clear_cache()
        outcome.reply_seconds = time.perf_counter() - started
        outcome.drafted, outcome.accepted = decoder.drafted, decoder.accepted
