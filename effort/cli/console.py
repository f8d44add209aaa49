"""A reply as `generate` and `chat` show it."""

import contextlib
import os
import sys
import time
from typing import Any

from tqdm import tqdm

from effort.io.files import size_text
from effort.io.terminal import inert, warn
from effort.runtime import memory
from effort.runtime.engine import End, Engine, Outcome, PromptRead, Settings
from effort.text.events import Text, Thought

BAR_AFTER_SECONDS, SECONDS_BETWEEN_LINES = 1.0, 10.0


class _PromptProgress:
    """A bar on a terminal, and elsewhere a line now and then. A quick prompt shows nothing."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._start = self._said = time.monotonic()

    def show(self, read: PromptRead) -> None:
        now = time.monotonic()
        if self._bar is not None:
            self._bar.update(read.done - self._bar.n)
        elif read.done == read.total:
            return
        elif sys.stderr.isatty() and now - self._start >= BAR_AFTER_SECONDS:
            self._bar = tqdm(
                desc="prompt", initial=read.done, total=read.total, unit=" tokens", leave=False
            )
        elif now - self._said >= SECONDS_BETWEEN_LINES:
            self._said = now
            print(f"reading the prompt: {read.done} of {read.total} tokens", file=sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class Printer:
    """Streams one reply to stdout, and then its figures to stderr. Setting `halted` ends it."""

    def __init__(self) -> None:
        self.text, self.halted = "", False
        self._terminal = sys.stdout.isatty()
        self._thinking = False

    def reply(self, engine: Engine, prompt: list[int], settings: Settings) -> None:
        outcome = self._stream(engine, prompt, settings)
        self._end_thoughts()
        print(flush=True)
        if outcome.finish == "length" and outcome.tokens == settings.max_tokens:
            warn(f"the reply was cut at {outcome.tokens} tokens: --max-tokens sets another limit")
        elif outcome.finish == "length":
            warn(f"the reply stopped where the context ends, at {engine.context} tokens")
        if outcome.tokens:
            print(_dimmed(_figures(outcome)), file=sys.stderr)

    def _stream(self, engine: Engine, prompt: list[int], settings: Settings) -> Outcome:
        sequence = engine.add(prompt, settings)
        with contextlib.closing(_PromptProgress()) as progress:
            while engine.busy:
                if self.halted:
                    engine.cancel(sequence)
                for _, event in engine.step():
                    if isinstance(event, PromptRead):
                        progress.show(event)
                    elif isinstance(event, Text):
                        progress.close()
                        self._show(event.text)
                    elif isinstance(event, Thought):
                        progress.close()
                        self._show_thought(event.text)
                    elif isinstance(event, End) and event.error:
                        raise event.error
        return sequence.outcome

    def _show_thought(self, text: str) -> None:
        """On stderr, so that a program which reads the reply gets only the answer."""
        self._thinking = True
        print(_dimmed(inert(text.replace("\r", ""))), end="", file=sys.stderr, flush=True)

    def _end_thoughts(self) -> None:
        if self._thinking:
            print("\n", file=sys.stderr, flush=True)
        self._thinking = False

    def _show(self, text: str) -> None:
        self._end_thoughts()
        self.text += text
        if self._terminal:  # a model can spell escapes, which a terminal would obey
            text = inert(text.replace("\r", ""))
        print(text, end="", flush=True)


def _dimmed(text: str) -> str:
    """For stderr."""
    return (
        f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() and not os.environ.get("NO_COLOR") else text
    )


def _figures(outcome: Outcome) -> str:
    """Scripts read this line: add to its end only."""
    read = outcome.prompt_tokens - outcome.cached_tokens
    line = (
        f"prompt: {read} tokens, {read / outcome.prompt_seconds:.1f} tokens/s; "
        f"reply: {outcome.tokens} tokens, {outcome.tokens / outcome.reply_seconds:.1f} tokens/s; "
        f"share read: {outcome.share_read:.3f}; peak memory: {size_text(memory.peak())}"
    )
    if outcome.drafted:
        line += f"; drafts accepted: {outcome.accepted} of {outcome.drafted}"
    return line
