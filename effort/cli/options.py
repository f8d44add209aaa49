"""The flags that the commands which run a model share."""

import argparse
import math
from collections.abc import Callable
from typing import TypeVar

from effort.backends import BACKENDS

Number = TypeVar("Number", int, float)


def bounded(kind: type[Number], least: float, most: float = math.inf) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        if not least <= (value := kind(text)) <= most:
            limits = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"must be {limits}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse names the type when the text is no number
    return parse


def effort(text: str) -> float:
    if not 0 < (value := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"effort must be above 0 and at most 1, not {text}")
    return value


def add_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="a bucket folder, its index file, or a Hub repository")
    add("--revision", help="the repository's branch, tag or commit")
    add("--ranks", type=bounded(int, 1, 16), metavar="N", help="load only the first N ranks")
    add("--backend", choices=BACKENDS, default="auto", help="auto: Metal on a Mac, else cpu")


def add_sampling(parser: argparse.ArgumentParser, max_tokens: int) -> None:
    add = parser.add_argument
    add("--effort", type=effort, default=1.0, help="the share of rows to read (default: 1)")
    add("--max-tokens", type=bounded(int, 1), default=max_tokens, help="default: %(default)s")
    add("--temp", type=bounded(float, 0), default=0.0, help="default: 0, the likeliest token")
    add("--top-p", type=bounded(float, 0, 1), default=1.0, help="default: 1")


def add_conversation(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=bounded(int, 0, 2**63), help="for repeatable sampling")
    parser.add_argument("--system-prompt", help="the chat's system message")
