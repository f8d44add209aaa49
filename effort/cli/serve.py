"""`effort serve`: a server for OpenAI's and Anthropic's clients."""

import argparse
import functools
import gc
import logging
import os
import signal
import socket
import sys
from typing import TYPE_CHECKING

from effort.cli import options
from effort.errors import one_line
from effort.io import files
from effort.io.terminal import say, warn

if TYPE_CHECKING:
    from effort.serve.app import Rules
    from effort.serve.service import Service

_CACHED_PROMPTS = 16


def key(text: str) -> str:
    if not text.strip():  # as from a variable that is not set
        raise argparse.ArgumentTypeError("is empty")
    return text.strip()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help=options.MODEL)
    options.add_session(parser, samples_as_the_model=False)
    parser.set_defaults(seed=None)
    add = parser.add_argument_group("the server").add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s")
    port = options.bounded(int, 0, 65535)
    add("--port", type=port, default=8080, help="default: 8080; 0 picks a free one")
    add("--api-key", type=key, default=os.environ.get("EFFORT_API_KEY"), metavar="KEY",
        help="refuse requests that do not bear it (default: $EFFORT_API_KEY)")  # fmt: skip
    add("--allowed-hosts", nargs="+", default=[], metavar="NAME",
        help="other names that clients may call this machine by, or *")  # fmt: skip
    add("--allowed-origins", nargs="+", default=[], metavar="ORIGIN",
        help="the web pages that may call the API, or * (default: none)")  # fmt: skip
    add("--parallel", type=options.bounded(int, 1, 256), default=8, metavar="N",
        help="the replies that are written at once (default: 8)")  # fmt: skip
    add("--max-queue", type=options.bounded(int, 0), default=32, metavar="N",
        help="the requests that may wait (default: 32)")  # fmt: skip
    add("--send-timeout", type=options.bounded(float, 0.01, 86_400), default=60, metavar="SECONDS",
        help="drop a client that reads nothing for this long (default: 60)")  # fmt: skip
    for flag, default, summary in (
        ("--max-body-bytes", "4MB", "default: 4MB"),
        ("--prompt-cache-bytes", None, "default: an eighth of the memory, if that much is left"),
        ("--kv-cache-bytes", None, "for the replies under way (default: the memory that is left)"),
    ):
        size = functools.partial(files.parse_size, flag=flag)
        add(flag, type=size, default=default, metavar="SIZE", help=summary)


def prepare(args: argparse.Namespace) -> "tuple[Service, Rules]":
    """Load the model, and share out the memory that it leaves."""
    from effort.cli.session import Session
    from effort.runtime import memory
    from effort.runtime.engine.prompts import PromptCache
    from effort.serve.service import Service

    session = Session(args)
    engine = session.engine
    engine.max_sequences = args.parallel
    print(one_line(session.model.description))
    engine.warm_up(say)
    asked = args.prompt_cache_bytes, args.kv_cache_bytes
    for_prompts, engine.max_cache_bytes = memory.share_out(session.model, *asked)
    engine.prompt_cache = PromptCache(for_prompts, _CACHED_PROMPTS)
    return Service(args.model, engine, session.defaults, session.variables), rules_of(args)


def rules_of(args: argparse.Namespace) -> "Rules":
    from effort.serve.app import Rules

    machine = socket.gethostname()
    own = [args.host, machine, f"{machine}.local", "host.docker.internal"]
    origins, hosts = (
        [name.strip(" /").lower() for listed in given for name in listed.split(",")]
        for given in (args.allowed_origins, [*own, *args.allowed_hosts])
    )
    limits = args.max_body_bytes, args.max_queue, args.send_timeout
    return Rules(args.api_key, origins, *limits, hosts)


def run(args: argparse.Namespace) -> None:
    from effort.serve import jobs, server

    port = server.Port(args.host, args.port)
    with port.socket:
        if not (port.loopback or args.api_key):
            warn(f"anyone who can reach {args.host} can use the model: set --api-key")
        service, rules = prepare(args)
        jobs.log.addHandler(logging.StreamHandler())
        jobs.log.setLevel(logging.INFO)
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        # A command collects garbage seldom, which suits a short life only.
        gc.freeze()
        gc.set_threshold(700)
        server.serve(port, service, rules, lambda url: print(f"serving at {url}", flush=True))
