"""The flags that the commands which run a model share."""

import argparse
import math
from collections.abc import Callable
from typing import Any, TypeVar

from effort.backends import BACKENDS
from effort.errors import EffortError
from effort.io import files
from effort.text import json_text

MODEL = "a cached model's name, a bucket folder or index, a Hub name, a checkpoint or a GGUF file"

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


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json_text.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError('must be a JSON object, as {"key": "value"} is')
    return value


def _json_schema(text: str) -> dict[str, Any]:
    """The schema itself, or the path of a file that holds it."""
    try:
        is_inline = text.lstrip().startswith("{")
        return _json_object(text if is_inline else files.read_text(files.expand(text)))
    except (EffortError, OSError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None


# Each flag's type, default and help.
SAMPLING: dict[str, tuple[Callable[[str], float], float, str]] = {
    "temp": (bounded(float, 0), 0.0, "the temperature; 0 takes the likeliest token"),
    "top_p": (bounded(float, 0, 1), 1.0, "keep the likeliest tokens, up to this probability"),
    "top_k": (bounded(int, 0), 0, "keep this many tokens; 0 is no limit"),
    "min_p": (bounded(float, 0, 1), 0.0, "drop tokens under this share of the likeliest"),
    "repetition_penalty": (bounded(float, 0, 1000), 0.0, "above 1 discourages repeats; 0 is none"),
    "repetition_context_size": (bounded(int, 0, 2**31 - 1), 20, "the tokens that it looks over"),
}


def add_loading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--revision", help="the repository's branch, tag or commit")
    add("--ranks", type=bounded(int, 1, 16), metavar="N", help="load only the first N ranks")
    add("--backend", choices=BACKENDS, default="auto", help="auto: Metal on a Mac, else cpu")


def add_conversation(parser: argparse.ArgumentParser) -> None:
    """The flags of `run`, `chat` and `generate`."""
    add_session(parser, samples_as_the_model=True)
    add = parser.add_argument
    add("--seed", type=bounded(int, 0, 2**63), help="for repeatable sampling")
    add("--system-prompt", help="the chat's system message")
    add("--ignore-chat-template", action="store_true", help="continue one prompt as raw text")
    summary = "reply with JSON of this schema: a text, or a file"
    add("--json-schema", type=_json_schema, metavar="SCHEMA", help=summary)


def add_session(parser: argparse.ArgumentParser, samples_as_the_model: bool) -> None:
    """The flags that `serve` has too. Its sampling does not depend on the model."""
    add_loading(parser)
    count = bounded(int, 1)
    add = parser.add_argument
    add("--force", action="store_true", help="convert a cached model anew, dropping a partial fit")
    add("--adapter-path", metavar="DIR", help="a LoRA adapter that mlx-lm trained")
    add("--no-verify", action="store_true", help="load without checking the checksums")
    add("--threads", type=count, metavar="N", help="for the cpu back end")
    add("--max-tokens", type=count, help="default: to the end of the reply, or of the context")
    add("--max-context", type=bounded(int, 2), metavar="N", help="default: the model's")
    add("--chat-template-config", "--chat-template-args", type=_json_object, default={},
        metavar="JSON", help="variables for the chat template")  # fmt: skip

    add = parser.add_argument_group("the dial").add_argument
    add("--effort", type=effort, default=1.0, help="the share of rows to read (default: 1)")
    add("--prompt-effort", type=effort, default=1.0, help="the same for the prompt (default: 1)")
    add("--draft-effort", type=effort, help="propose tokens at this effort, and check them")
    add("--num-draft-tokens", type=count, default=3, metavar="N", help="per check (default: 3)")

    add = parser.add_argument_group("sampling").add_argument
    for name, (kind, default, summary) in SAMPLING.items():
        value, usual = (None, "the model's") if samples_as_the_model else (default, default)
        flag = f"--{name.replace('_', '-')}"
        add(flag, type=kind, default=value, metavar="N", help=f"{summary} (default: {usual})")

    add = parser.add_argument_group("the KV cache").add_argument
    add("--kv-bits", type=int, choices=(2, 4, 8), help="quantize it (default: no)")
    add("--kv-group-size", type=int, choices=(32, 64, 128), default=64, help="default: 64")
    add("--quantized-kv-start", type=bounded(int, 0), default=5000, metavar="N",
        help="once it holds N tokens (default: 5000)")  # fmt: skip
