"""A reply as `run`, `generate` and `chat` show it."""

import os
import sys
from typing import Any

from tqdm import tqdm

from effort.io.files import size_text
from effort.io.terminal import inert, warn
from effort.runtime import memory
from effort.runtime.engine import End, Engine, Outcome, Prefilled, Settings
from effort.text.events import Text, Thought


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
        with _prefill_bar(len(prompt)) as bar:
            while engine.busy:
                if self.halted:
                    engine.cancel(sequence)
                for _, event in engine.step():
                    if isinstance(event, Prefilled):
                        bar.update(event.done - bar.n)
                        continue
                    bar.close()
                    if isinstance(event, Text):
                        self._show(event.text)
                    elif isinstance(event, Thought):
                        self._show_thought(event.text)
                    elif isinstance(event, End) and event.error:
                        raise event.error
        return sequence.outcome

    def _show_thought(self, text: str) -> None:
        """Thoughts go to stderr, so that a program reads only the answer."""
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


def _prefill_bar(total: int) -> Any:
    """A quick prompt shows nothing, and a log gets an update only now and then."""
    in_log = {"delay": 10, "mininterval": 10}
    pace = {"delay": 1, "leave": False} if sys.stderr.isatty() else in_log
    return tqdm(desc="reading the prompt", total=total, unit=" tokens", **pace)


def _dimmed(text: str) -> str:
    has_color = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    return f"\x1b[2m{text}\x1b[0m" if has_color else text


def _figures(outcome: Outcome) -> str:
    """The line of speeds and sizes. Scripts read it: add to its end only."""
    read = outcome.prompt_tokens - outcome.cached_tokens
    line = (
        f"prompt: {read} tokens, {read / outcome.prompt_seconds:.1f} tokens/s; "
        f"reply: {outcome.tokens} tokens, {outcome.tokens / outcome.reply_seconds:.1f} tokens/s; "
        f"share read: {outcome.share_read:.3f}; peak memory: {size_text(memory.peak())}"
    )
    if outcome.drafted:
        line += f"; drafts accepted: {outcome.accepted} of {outcome.drafted}"
    return line
