"""Checked requests on their way through the engine, and their events on the way back."""

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections import deque

from effort.errors import EffortError
from effort.runtime.engine import End, Engine, Event, Outcome, Prefilled, Sequence
from effort.serve import failures
from effort.serve.failures import ApiError
from effort.serve.service import Completion

log = logging.getLogger("effort.serve")

# Waking the HTTP thread costs the model's thread the GIL, so events go in bunches.
_SECONDS_BETWEEN_WAKINGS = {True: 0.1, False: 1.0}  # for a stream, and for a whole response


class Job:
    """Made on the HTTP thread, which empties `events` whenever `news` is set."""

    def __init__(self, name: str, completion: Completion, stream: bool) -> None:
        self.name, self.completion = name, completion
        self.events: deque[tuple[int, Event]] = deque()  # each with the number of its choice
        self.error: ApiError | None = None
        self.done = False
        self.news = asyncio.Event()
        self._loop, self._patience = asyncio.get_running_loop(), _SECONDS_BETWEEN_WAKINGS[stream]

        # These belong to the model's thread.
        self.sequences: dict[Sequence, int] = {}  # in the engine now
        self.begun = 0
        self.outcomes: list[Outcome] = []
        self.abandoned = False
        self._woken = 0.0

    def wake_if_due(self) -> None:
        if self.events and time.monotonic() - self._woken > self._patience:
            self._wake()

    def end(self, error: ApiError | None = None) -> None:
        self.error, self.done = error, True
        self._wake()

    def _wake(self) -> None:
        self._woken = time.monotonic()
        with contextlib.suppress(RuntimeError):  # the HTTP thread has ended
            self._loop.call_soon_threadsafe(self.news.set)


def _stopping() -> ApiError:
    return ApiError("the server is stopping", status=503)


class Dispatcher:
    """Any thread may `add` and `abandon`. The model's thread calls `step`, and at last `close`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._inbox: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._lock, self._closed = threading.Lock(), False
        # The model's thread never changes this, so Ctrl-C cannot catch a job between two places.
        self._awaited: set[Job] = set()
        self._owners: dict[Sequence, Job] = {}
        # One request with many choices leaves places for the others.
        self._choices_at_once = max(engine.max_sequences // 2, 1)

    def add(self, job: Job) -> None:
        with self._lock:
            if self._closed:
                raise _stopping()
            self._awaited.add(job)
            self._inbox.put(job)

    def abandon(self, job: Job) -> None:
        """Due for every job, done or not, once nobody waits for it."""
        with self._lock:
            self._awaited.discard(job)
        if not job.done:
            job.abandoned = True
            self._inbox.put(job)

    def step(self, patience: float) -> None:
        """An idle engine waits `patience` seconds for a request."""
        with contextlib.suppress(queue.Empty):
            self._update(self._inbox.get(block=not self._engine.busy, timeout=patience))
            while True:
                self._update(self._inbox.get_nowait())
        if not self._engine.busy:
            return
        try:
            events = self._engine.step()
        except Exception as error:
            for job in set(self._owners.values()):
                self._fail(job, error)
            return
        for sequence, event in events:
            if owner := self._owners.get(sequence):
                self._deliver(owner, sequence, event)
        for job in self._owners.values():
            job.wake_if_due()

    def _update(self, job: Job) -> None:
        """Give the engine what the job now needs of it."""
        if job.done:
            return
        completion = job.completion
        if job.abandoned:
            for sequence in job.sequences:
                self._engine.cancel(sequence)
        try:
            while not job.abandoned and job.begun < completion.choices:
                if len(job.sequences) == self._choices_at_once:
                    break
                settings = completion.begin(job.begun)
                sequence = self._engine.add(completion.prompt_of(job.begun).tokens, settings)
                job.sequences[sequence], self._owners[sequence] = job.begun, job
                job.begun += 1
        except Exception as error:
            self._fail(job, error)
            return
        if not job.sequences:
            self._finish(job)

    def _deliver(self, job: Job, sequence: Sequence, event: Event) -> None:
        if isinstance(event, End) and event.error:
            self._fail(job, event.error)
            return
        if not isinstance(event, Prefilled):
            job.events.append((job.sequences[sequence], event))
        if isinstance(event, End):
            del job.sequences[sequence], self._owners[sequence]
            job.outcomes.append(event.outcome)
            self._update(job)

    def _finish(self, job: Job) -> None:
        read = sum(len(prompt.tokens) for prompt in job.completion.prompts)
        written = sum(outcome.tokens for outcome in job.outcomes)
        log.info(
            f"{job.name} {'abandoned' if job.abandoned else 'answered'} "
            f"at effort {job.completion.settings.effort:g}: {read} + {written} tokens"
        )
        job.end()

    def _fail(self, job: Job, error: Exception) -> None:
        for sequence in job.sequences:
            self._engine.cancel(sequence)
            del self._owners[sequence]
        job.sequences.clear()
        if isinstance(error, EffortError | MemoryError):
            failure = ApiError(str(error) or "out of memory", status=500)
            log.error(f"error: {failure}")
        else:
            failure = failures.unexpected()
            log.error("a request failed", exc_info=error)
        job.end(failure)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for job in self._awaited:
                job.end(job.error if job.done else _stopping())
