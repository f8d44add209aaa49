"""The turns of `effort chat`, typed at a terminal or read from a pipe."""

import argparse
import contextlib
import math
import signal
import sys
from collections.abc import Callable, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings

from effort.cli import console, options
from effort.cli.session import Session, Turn
from effort.errors import EffortError
from effort.io.terminal import read_stdin_as_text, say
from effort.runtime.engine.prompts import PromptCache
from effort.text.chat import ChatPrompt

HELP = (
    "/effort 0.3 turns the dial, /retry 1 answers again at another effort, "
    "/reset forgets the conversation, /quit ends it"
)
_PROMPT = ">> "
# Dropping a turn means a prefill of all the rest, so enough go to last for a while.
_FULL_AFTER_DROPPING = 0.75


def _editor() -> Callable[[], str]:
    """A line editor that takes a pasted block whole, whatever its length."""
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    editor: PromptSession[str] = PromptSession(_PROMPT, key_bindings=keys)

    def read() -> str:
        try:
            return editor.prompt()
        except KeyboardInterrupt:  # as in a shell, it abandons the line
            return ""

    return read


@contextlib.contextmanager
def _halting(printer: console.Printer) -> Iterator[None]:
    """Make Ctrl-C wait for the current token, since half of one would spoil the KV cache."""
    before = signal.signal(signal.SIGINT, lambda *_: setattr(printer, "halted", True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


class Conversation:
    def __init__(self, session: Session) -> None:
        self._session, self._effort = session, session.defaults.effort
        self._turns: list[Turn] = []
        self._asked: tuple[list[Turn], str] | None = None  # the last message, and what led to it
        self._typed = sys.stdin.isatty()
        session.engine.prompt_cache = PromptCache(math.inf, max_prompts=2)

    def run(self) -> None:
        say(HELP)
        if not self._typed:
            read_stdin_as_text()
        read = _editor() if self._typed else lambda: input(_PROMPT)
        with contextlib.suppress(EOFError):
            while (entry := read()).strip() not in ("/quit", "/exit"):
                try:
                    self._take(entry)
                except EffortError as error:
                    if not self._typed:  # later lines would be answered out of their context
                        raise
                    say(f"error: {error}")

    def _take(self, entry: str) -> None:
        line = entry.strip()
        command, _, value = line.partition(" ")
        if "\n" in line:  # pasted: it is no command, and its first line keeps its indent
            self._answer(self._turns, entry.strip("\n").rstrip(), self._effort)
        elif command == "/effort":
            if effort := self._parsed(value):
                self._effort = effort
                print(f"effort {effort:g}")
        elif command == "/retry":
            if self._asked is None:
                say("there is no message to answer again")
            elif effort := self._parsed(value):
                self._answer(*self._asked, effort)
        elif command == "/reset":
            self._turns, self._asked = [], None
        elif command.startswith("/"):
            say(HELP)
        elif line:
            self._answer(self._turns, line, self._effort)

    def _parsed(self, value: str) -> float | None:
        try:
            return options.effort(value) if value else self._effort
        except (ValueError, argparse.ArgumentTypeError):
            say(f"effort must be above 0 and at most 1, not {value}")
            return None

    def _answer(self, earlier: list[Turn], message: str, effort: float) -> None:
        printer = console.Printer()
        with _halting(printer) if self._typed else contextlib.nullcontext():
            earlier, prompt = self._trimmed(earlier, message)
            settings = self._session.settings(prompt.reply_format, effort=effort)
            printer.reply(self._session.engine, prompt.tokens, settings)
        self._asked = earlier, message
        # Templates refuse a reply without text, and two messages in a row from the user.
        self._turns = [*earlier, (message, printer.text)] if printer.text else earlier

    def _trimmed(self, earlier: list[Turn], message: str) -> tuple[list[Turn], ChatPrompt]:
        """The turns that leave room for a reply, and their prompt."""
        prompt, context = self._session.encode(earlier, message), self._session.engine.context
        if context is None:
            return earlier, prompt
        room = context - max(1, min(self._session.defaults.max_tokens or context, context // 4))
        dropped = 0
        if len(prompt.tokens) > room:
            while dropped < len(earlier) and len(prompt.tokens) > room * _FULL_AFTER_DROPPING:
                dropped += 1
                prompt = self._session.encode(earlier[dropped:], message)
        self._session.engine.check(prompt.tokens)  # a message that cannot fit costs no turn
        if dropped:
            gone = "turn is" if dropped == 1 else f"{dropped} turns are"
            say(f"the conversation outgrew {context} tokens of context: its oldest {gone} dropped")
        return earlier[dropped:], prompt
