"""`effort generate`: stream the continuation of one prompt."""

import argparse
import sys

from effort.cli import options
from effort.io.terminal import warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_generation(parser, max_tokens=100)
    parser.add_argument("--prompt", required=True, help="the text, or - to read it from stdin")
    parser.add_argument("--ignore-chat-template", action="store_true", help="continue raw text")
    options.add_conversation(parser)


def run(args: argparse.Namespace) -> None:
    from effort.cli import console
    from effort.cli.session import Session, say

    text = args.prompt
    if text == "-":
        console.read_stdin_as_text()
        text = sys.stdin.read()
    text.encode()  # undecodable arguments arrive as surrogates: fail before loading
    session = Session(args)
    as_chat = session.tokenizer.has_chat_template and not args.ignore_chat_template
    if as_chat:
        system = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
        prompt = session.templated([*system, {"role": "user", "content": text}])
    else:
        why = "which is being ignored" if args.ignore_chat_template else "and the model has none"
        if args.system_prompt:
            warn(f"--system-prompt is left out: it needs a chat template, {why}")
        if session.variables:
            warn(f"--chat-template-config is left out: it needs a chat template, {why}")
        prompt = session.tokenizer.encode(text)
    session.engine.check(prompt)
    say(session.model.description)
    session.engine.warm_up(say)
    console.Printer().reply(session.engine, prompt, session.settings(continuing=not as_chat))
