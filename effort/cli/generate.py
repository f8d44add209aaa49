"""`effort generate`: stream the continuation of one prompt."""

import argparse
import dataclasses
import sys

from effort.cli import options
from effort.io.terminal import warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_generation(parser, max_tokens=100)
    parser.add_argument("--prompt", required=True, help="the text, or - to read it from stdin")
    parser.add_argument("--ignore-chat-template", action="store_true", help="continue raw text")
    parser.add_argument("--json-schema", type=options.json_schema, metavar="SCHEMA",
                        help="reply with JSON of this schema: a text, or a file")  # fmt: skip
    options.add_conversation(parser)


def run(args: argparse.Namespace) -> None:
    answer(args, prompt_text(args.prompt))


def prompt_text(text: str) -> str:
    from effort.cli import console

    if text == "-":
        console.read_stdin_as_text()
        text = sys.stdin.read()
    text.encode()  # undecodable arguments arrive as surrogates: fail before loading
    return text


def answer(args: argparse.Namespace, text: str, parsed: bool = False) -> None:
    """A `parsed` reply has its thoughts on stderr, and none of the model's markers."""
    from effort.cli import console
    from effort.cli.session import Session, say
    from effort.text.chat import Chat
    from effort.text.replies import ReplyFormat
    from effort.text.tools import OutputFormat, ToolChoice

    session = Session(args)
    as_chat = session.tokenizer.has_chat_template and not args.ignore_chat_template
    schema = getattr(args, "json_schema", None)
    output_format = None if schema is None else OutputFormat(schema)
    chat = Chat((), tool_choice=ToolChoice(()), output_format=output_format)
    if as_chat:
        system = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
        chat = dataclasses.replace(chat, messages=[*system, {"role": "user", "content": text}])
        prompt, reply_format = session.encode(chat)
    else:
        why = "which is being ignored" if args.ignore_chat_template else "and the model has none"
        if args.system_prompt:
            warn(f"--system-prompt is left out: it needs a chat template, {why}")
        if session.variables:
            warn(f"--chat-template-config is left out: it needs a chat template, {why}")
        prompt, reply_format = session.tokenizer.encode(text), ReplyFormat(continuing=True)
    session.engine.check(prompt)
    if output_format or (parsed and as_chat):
        settings = session.chat_settings(chat, reply_format)
    else:  # the reply as the model wrote it, markers and all
        settings = session.settings(continuing=not as_chat)
    say(session.model.description)
    session.engine.warm_up(say)
    console.Printer().reply(session.engine, prompt, settings)
