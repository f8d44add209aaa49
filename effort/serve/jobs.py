"""A checked request on its way through the model's thread, and the queue that leads there."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import queue
import threading
import time
import uuid
from collections import deque
from typing import Any

from effort.errors import EffortError
from effort.runtime.engine.generation import Listener, Outcome, Step
from effort.runtime.engine.sampling import Logprobs
from effort.serve.choices import ChatChoice, Choice, Json, TextChoice
from effort.serve.failures import ApiError
from effort.serve.schema import ChatRequest
from effort.serve.tasks import Completion, Prompt, Service
from effort.version import __version__

log = logging.getLogger("effort.serve")

# Waking the HTTP thread costs the model's thread the GIL, so a fast model's chunks go in bunches.
_SECONDS_BETWEEN_WAKINGS = 0.1


class Job(Listener):
    """Made on the HTTP thread, which reads `output` when `news` is set and may set `halted`."""

    def __init__(self, service: Service, task: Completion) -> None:
        self._service, self._task, self._request = service, task, task.request
        self.stream = self._request.stream
        self.output: deque[Json] = deque()  # a stream's chunks, or the one whole answer
        self.error: ApiError | None = None
        self.done = False
        self.news, self._loop, self._woken = asyncio.Event(), asyncio.get_running_loop(), 0.0
        chat = isinstance(self._request, ChatRequest)
        chat_kind = "chat.completion.chunk" if self.stream else "chat.completion"
        self._heading = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4()}",
            "object": chat_kind if chat else "text_completion",
            "created": int(time.time()),
            "model": self._request.model or service.name,
            "system_fingerprint": f"effort-{__version__}",
            "effort": task.settings.effort,
        }
        self._outcomes: list[Outcome] = []

    def run(self) -> None:
        choices, settings = [], self._task.settings
        for prompt, number in itertools.product(self._task.prompts, range(self._request.n)):
            if self.halted:
                break
            self._choice = self._new_choice(prompt)
            seed = self._request.seed
            sampling = dataclasses.replace(
                settings.sampling, seed=None if seed is None else (number, seed)
            )
            outcome = self._service.generator.reply(
                prompt.tokens, dataclasses.replace(settings, sampling=sampling), self
            )
            self._outcomes.append(outcome)
            self._choice.finish(outcome.finish)
            if self.stream:
                self._send_news(share_read=outcome.share_read)
            else:
                choices.append(self._choice.take())
        totals = self._totals()
        if not self.stream or self._request.stream_options.include_usage:
            self.output.append(self._heading | {"choices": choices} | totals)
        usage, verb = totals["usage"], "abandoned" if self.halted else "answered"
        log.info(
            f"{self._heading['id']} {verb} at effort {settings.effort:g}: "
            f"{usage['prompt_tokens']} + {usage['completion_tokens']} tokens"
        )

    def end(self, error: ApiError | None = None) -> None:
        self.error, self.done = error, True
        self._wake()

    def scored(self, scores: list[Logprobs]) -> None:
        self._choice.scored(scores)

    def step(self, step: Step) -> None:
        self._choice.add(step)
        if self.stream:
            self._send_news()

    def _new_choice(self, prompt: Prompt) -> Choice:
        index, tokenizer = len(self._outcomes), self._service.generator.tokenizer
        if isinstance(self._request, ChatRequest):
            return ChatChoice(index, tokenizer, self._request, prompt)
        return TextChoice(index, tokenizer, self._request, prompt)

    def _send_news(self, **last: Any) -> None:
        if choice := self._choice.take():
            self.output.append(self._heading | {"choices": [choice]} | last)
        due = last or time.monotonic() - self._woken > _SECONDS_BETWEEN_WAKINGS
        if due and self.output:
            self._wake()

    def _wake(self) -> None:
        self._woken = time.monotonic()
        with contextlib.suppress(RuntimeError):  # the HTTP thread has ended
            self._loop.call_soon_threadsafe(self.news.set)

    def _totals(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = self._outcomes[:: self._request.n]
        read = sum(outcome.prompt_tokens for outcome in firsts)
        written = sum(outcome.tokens for outcome in self._outcomes)
        usage = {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(o.cached_tokens for o in firsts)},
        }
        if drafted := sum(outcome.drafted for outcome in self._outcomes):
            accepted = sum(outcome.accepted for outcome in self._outcomes)
            usage["completion_tokens_details"] = {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": drafted - accepted,
            }
        shares = [outcome.share_read for outcome in self._outcomes]
        return {"usage": usage, "share_read": sum(shares) / max(len(shares), 1)}


def _stopping() -> ApiError:
    return ApiError("the server is stopping", status=503)


class Jobs:
    """First come, first served, one at a time: no request's effort can reach another."""

    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._lock, self._closed = threading.Lock(), False

    def add(self, job: Job) -> None:
        with self._lock:
            if self._closed:
                raise _stopping()
            self._waiting.put(job)

    def run_next(self, patience: float) -> None:
        try:
            job = self._waiting.get(timeout=patience)
        except queue.Empty:
            return
        error: ApiError | None = _stopping()
        try:
            job.run()
            error = None
        except (EffortError, MemoryError) as failure:
            error = ApiError(str(failure) or "out of memory", status=500)
            log.error(f"error: {error}")
        except Exception:
            error = ApiError("the server failed: its log says why", status=500)
            log.exception("a request failed")
        finally:
            job.end(error)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        while not self._waiting.empty():
            self._waiting.get().end(_stopping())
