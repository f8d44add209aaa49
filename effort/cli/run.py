"""`effort run`: from a model's name to its answers, converting it the first time."""

import argparse
import contextlib
import sys
from collections.abc import Mapping

from effort.cli import generate, options
from effort.errors import EffortError
from effort.io.progress import Progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a kept model, a name on the Hub, a folder or a GGUF file")
    summary = "answer this and exit (default: standard input, or on a terminal a chat)"
    add("prompt", metavar="PROMPT", nargs="?", help=summary)
    options.add_loading(parser)
    options.add_replying(parser, max_tokens=None, samples_as_the_model=True)
    options.add_conversation(parser)
    parser.set_defaults(ignore_chat_template=False)


class _Brief(Progress):
    """Without a line for each layer of a plain conversion."""

    def layer(self, label: str, read: int, written: int, stages: Mapping[str, float]) -> None:
        self.step(read)


def run(args: argparse.Namespace) -> None:
    from effort import store
    from effort.cli import chat, sampling
    from effort.pipeline import keeping

    text = _prompt(args.prompt)
    with contextlib.redirect_stdout(sys.stderr):  # stdout is for the answer
        kept = keeping.prepared(args.model, args.revision, args.backend, args.max_context, _Brief())
    if kept:
        args.model, args.revision = kept, None
    sampling.follow_the_model(args, store.find_index(args.model, args.revision)[0])
    if text is None:
        chat.run(args)
    else:
        generate.answer(args, text)


def _prompt(given: str | None) -> str | None:
    """None for a chat."""
    if given is None and sys.stdin.isatty():
        return None
    text = generate.prompt_text("-" if given is None else given)
    if not text.strip():
        raise EffortError("the prompt is empty: give one after the model, or on standard input")
    return text
