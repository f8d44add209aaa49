"""`effort run`: from a model's name to its answers, converting it the first time."""

import argparse
import contextlib
import sys
from collections.abc import Mapping

from effort.cli import generate, options
from effort.errors import EffortError
from effort.io.progress import Progress
from effort.io.terminal import warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a kept model, a name on the Hub, a folder or a GGUF file")
    summary = "answer this and exit (default: standard input, or on a terminal a chat)"
    # With nargs="?", Python 3.11 would not take a prompt that follows a flag.
    add("prompt", metavar="[PROMPT]", help=summary).required = False
    options.add_loading(parser)
    options.add_replying(parser, max_tokens=None, samples_as_the_model=True)
    options.add_conversation(parser)
    parser.set_defaults(ignore_chat_template=False)


class _Brief(Progress):
    """Without a line for each layer of a plain conversion."""

    def layer(self, label: str, read: int, written: int, stages: Mapping[str, float]) -> None:
        self.step(read)


def run(args: argparse.Namespace) -> None:
    from effort.store.checks import DamagedError

    text = _prompt(args.prompt)
    is_kept = _prepare(args)
    try:
        _reply(args, text)
    except DamagedError:  # found while loading, so nothing has been said yet
        if not is_kept:
            raise
        warn(f"the kept files of {args.model} are damaged: converting it again")
        _prepare(args, mend=True)
        _reply(args, text)


def _prepare(args: argparse.Namespace, mend: bool = False) -> bool:
    from effort.pipeline import keeping

    needs = args.backend, args.max_context
    with contextlib.redirect_stdout(sys.stderr):  # stdout is for the answer
        return keeping.prepare(args.model, args.revision, *needs, _Brief(), mend)


def _reply(args: argparse.Namespace, text: str | None) -> None:
    from effort import store
    from effort.cli import chat, sampling

    sampling.follow_the_model(args, store.find_index(args.model, args.revision)[0])
    if text is None:
        chat.run(args)
    else:
        generate.answer(args, text, parsed=True)


def _prompt(given: str | None) -> str | None:
    """None for a chat."""
    if given is None and sys.stdin.isatty():
        return None
    text = generate.prompt_text("-" if given is None else given)
    if not text.strip():
        raise EffortError("the prompt is empty: give one after the model, or on standard input")
    return text
