"""`effort chat`: a conversation, at a terminal or from a pipe."""

import argparse

from effort.cli import options
from effort.cli.run import chat

run = chat


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help=options.MODEL)
    options.add_conversation(parser)
