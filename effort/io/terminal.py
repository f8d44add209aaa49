"""Messages that stay on one line, whatever text from a checkpoint they quote."""

import sys


def one_line(text: str) -> str:
    """Names can hold line breaks and terminal escapes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def warn(message: str) -> None:
    print(f"warning: {one_line(message)}", file=sys.stderr, flush=True)
