"""`effort chat`: a conversation, with the dial at hand."""

import argparse

from effort.cli import options
from effort.errors import EffortError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_generation(parser, max_tokens=512)
    options.add_conversation(parser)


def run(args: argparse.Namespace) -> None:
    from effort.cli.conversation import Conversation
    from effort.cli.session import Session, say

    session = Session(args)
    say(session.model.description)
    if not session.tokenizer.has_chat_template:
        raise EffortError(f"{args.model} has no chat template: use `effort generate`")
    session.engine.warm_up(say)
    Conversation(session, args.system_prompt).run()
