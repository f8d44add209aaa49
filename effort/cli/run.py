"""`effort run`: answer one prompt, or chat. `generate` and `chat` are its two halves."""

import argparse
import sys

from effort.cli import options
from effort.errors import EffortError
from effort.io.terminal import read_stdin_as_text, say, warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=options.MODEL)
    summary = "answer this and exit (default: standard input, or on a terminal a chat)"
    # With nargs="?", Python 3.11 would not take a prompt that follows a flag.
    parser.add_argument("prompt", metavar="[PROMPT]", help=summary).required = False
    options.add_conversation(parser)


def run(args: argparse.Namespace) -> None:
    if args.prompt is None and sys.stdin.isatty():
        chat(args)
    else:
        answer(args)


def chat(args: argparse.Namespace) -> None:
    from effort.cli.conversation import Conversation
    from effort.cli.session import Session

    if args.ignore_chat_template:
        raise EffortError("--ignore-chat-template applies to one prompt, not to a chat")
    session = Session(args)
    say(session.model.description)
    if not session.tokenizer.has_chat_template:
        raise EffortError(f"{args.model} has no chat template: use `effort generate`")
    session.engine.warm_up(say)
    Conversation(session).run()


def answer(args: argparse.Namespace) -> None:
    from effort.cli.console import Printer
    from effort.cli.session import Session
    from effort.text.replies import ReplyFormat

    text = args.prompt
    if text in (None, "-"):
        read_stdin_as_text()
        text = sys.stdin.read()
    text.encode()  # undecodable arguments arrive as surrogates: fail before loading
    if not (text if args.ignore_chat_template else text.strip()):
        raise EffortError("the prompt is empty: give one as an argument, or on standard input")

    session = Session(args)
    if session.tokenizer.has_chat_template and not args.ignore_chat_template:
        prompt, reply_format = session.encode([], text)
    else:
        why = "which is being ignored" if args.ignore_chat_template else "and the model has none"
        for flag in ("system_prompt", "chat_template_config"):
            if getattr(args, flag):
                warn(f"--{flag.replace('_', '-')} is left out: it needs a chat template, {why}")
        prompt, reply_format = session.tokenizer.encode(text), ReplyFormat(continuing=True)
    session.engine.check(prompt)
    settings = session.settings(reply_format)
    say(session.model.description)
    session.engine.warm_up(say)
    Printer().reply(session.engine, prompt, settings)
