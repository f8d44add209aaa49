"""Text for a terminal, which obeys the escapes that text from a checkpoint may hold."""

import io
import logging
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from effort.errors import one_line

# The C0 and C1 controls, but tab and line feed.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def inert(text: str) -> str:
    """Running text: its lines and tabs stay, and other control characters are spelled out."""
    return _CONTROLS.sub(lambda control: repr(control[0])[1:-1], text)


def listing(names: Sequence[str], most: int = 12) -> str:
    """The first few of many names, for a message."""
    return ", ".join(names[:most]) + (", ..." if names[most:] else "")


def say(message: str) -> None:
    """Print one line on stderr, since stdout is for results."""
    print(one_line(message), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"warning: {message}")


def read_stdin_as_text() -> None:
    """Decode stdin as UTF-8, so that a BOM or CRLF makes no difference to the tokens."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)


class _InertRecord(logging.LogRecord):
    def getMessage(self) -> str:
        return inert(super().getMessage())


def guard_libraries() -> None:
    """Libraries quote configs and tokenizers in their own logs and warnings. For a process."""
    format_warning = warnings.formatwarning

    def formatted(*arguments: Any, **options: Any) -> str:
        return inert(format_warning(*arguments, **options))

    logging.setLogRecordFactory(_InertRecord)
    warnings.formatwarning = formatted
