"""`effort generate`: stream the reply to one prompt."""

import argparse

from effort.cli import options
from effort.cli.run import answer

run = answer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help=options.MODEL)
    parser.add_argument("--prompt", required=True, help="the text, or - to read it from stdin")
    options.add_conversation(parser)
