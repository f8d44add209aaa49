"""`effort chat`: a conversation, with the dial at hand."""

import argparse
import contextlib
import os
import sys

from effort.cli import options
from effort.errors import EffortError

HELP = "/effort 0.3 turns the dial, /reset forgets the conversation, /quit ends it"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_sampling(parser, max_tokens=512)
    options.add_conversation(parser)


def run(args: argparse.Namespace) -> None:
    from mlx_lm.models import cache as caches

    from effort.cli.session import Session

    session = Session(args)
    if not session.tokenizer.has_chat_template:
        raise EffortError(f"{args.model} has no chat template: use `effort generate`")
    print(HELP, file=sys.stderr)
    opening = list(session.messages)
    cache = caches.make_prompt_cache(session.model)
    cached: list[int] = []
    with contextlib.suppress(EOFError):
        while (line := input(">> ").strip()) not in ("/quit", "/exit"):
            command, _, value = line.partition(" ")
            if command == "/effort":
                try:
                    session.model.effort = float(value or session.model.effort)
                    print(f"effort {session.model.effort:g}")
                except (ValueError, EffortError):
                    print(f"effort must be above 0 and at most 1, not {value}", file=sys.stderr)
            elif command == "/reset":
                session.messages, cached = list(opening), []
            elif command.startswith("/"):
                print(HELP, file=sys.stderr)
            elif line:
                # A template may rewrite earlier turns: keep only the prefix that still holds.
                prompt = session.templated(line)
                same = len(os.path.commonprefix([cached, prompt[:-1]]))  # noqa: RUF071
                if same and caches.can_trim_prompt_cache(cache):
                    caches.trim_prompt_cache(cache, cache[0].offset - same)
                else:
                    cache, same = caches.make_prompt_cache(session.model), 0
                text, tokens = session.reply(prompt[same:], cache)
                cached = (prompt + tokens)[: cache[0].offset]
                session.messages += [
                    {"role": "user", "content": line},
                    {"role": "assistant", "content": text},
                ]
