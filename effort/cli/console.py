"""A reply as `generate` and `chat` show it."""

import io
import os
import sys

from effort.io.files import size_text
from effort.io.terminal import inert, warn
from effort.runtime import memory
from effort.runtime.engine.generation import Generator, Listener, Outcome, Settings, Step


def read_stdin_as_text() -> None:
    """A file with a BOM or CRLF then gives the tokens that a clean one does."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)


class Printer(Listener):
    """Streams one reply to stdout, and then its figures to stderr."""

    def __init__(self) -> None:
        self.text = ""
        self._terminal = sys.stdout.isatty()

    def step(self, step: Step) -> None:
        self.text += (text := step.text)
        if self._terminal:  # a model can spell escapes, which a terminal would obey
            text = inert(text.replace("\r", ""))
        print(text, end="", flush=True)

    def reply(self, generator: Generator, prompt: list[int], settings: Settings) -> None:
        outcome = generator.reply(prompt, settings, self)
        print(flush=True)
        if outcome.finish == "length" and outcome.tokens < settings.max_tokens:
            warn(f"the reply stopped where the context ends, at {generator.context} tokens")
        if outcome.tokens:
            dim = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
            print(("\x1b[2m{}\x1b[0m" if dim else "{}").format(_figures(outcome)), file=sys.stderr)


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
