"""`effort generate`: stream the continuation of one prompt."""

import argparse
import sys

from effort.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--prompt", required=True, help="the text, or - to read it from stdin")
    parser.add_argument("--ignore-chat-template", action="store_true", help="continue raw text")
    options.add_sampling(parser, max_tokens=100)
    options.add_conversation(parser)


def run(args: argparse.Namespace) -> None:
    from effort.cli.session import Session

    text = sys.stdin.read() if args.prompt == "-" else args.prompt
    text.encode()  # undecodable arguments arrive as surrogates: fail before loading
    session = Session(args)
    as_chat = session.tokenizer.has_chat_template and not args.ignore_chat_template
    session.reply(session.templated(text) if as_chat else session.tokenizer.encode(text))
