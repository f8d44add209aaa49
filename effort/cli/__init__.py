"""The `effort` command: finds the subcommand, and turns failures into one line."""

import argparse
import gc
import importlib
import os
import sys
import tempfile
from collections.abc import Sequence
from typing import NoReturn

from effort.errors import EffortError, one_line
from effort.io import files
from effort.io.terminal import guard_libraries, say
from effort.version import __version__

# A command's module has `add_arguments(parser)` and `run(args)`. It imports what is slow
# inside `run`, so that --help answers at once.
COMMANDS = {
    "run": ("effort.cli.run", "chat with a model or ask it once, converting it the first time"),
    "list": ("effort.cli.list", "show the models that run has cached"),
    "remove": ("effort.cli.remove", "delete a cached model"),
    "convert": ("effort.convert", "convert a checkpoint to bucket files"),
    "generate": ("effort.cli.generate", "answer one prompt"),
    "chat": ("effort.cli.chat", "talk with a model"),
    "serve": ("effort.cli.serve", "serve a model over OpenAI's and Anthropic's APIs"),
    "evaluate": ("effort.cli.evaluate", "measure quality at each effort"),
    "verify": ("effort.cli.verify", "check a bucket folder's structure and checksums"),
    "inspect": ("effort.cli.inspect", "describe a bucket folder"),
    "doctor": ("effort.cli.doctor", "test this machine's back ends, for a bug report"),
    "export": ("effort.cli.export", "write a model as GGUF or Hugging Face files"),
    "merge": ("effort.cli.merge", "combine the tensors of several folders"),
    "split": ("effort.cli.split", "write PowerInfer's table of GPU neurons"),
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {one_line(message)} (see {self.prog} --help)\n")


def _flush_stdout() -> None:
    try:
        sys.stdout.flush()
    except OSError:  # Python would try again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = Parser(prog="effort", description="Convert models to bucket files, and run them.")
    parser.add_argument("--version", action="version", version=f"effort {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:
            module = importlib.import_module(module_name)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    try:
        args = parser.parse_args(argv)
        try:
            return args.run(args) or 0
        finally:
            _flush_stdout()
    except BrokenPipeError:  # the reader has gone, as under `| head`
        return 141
    except KeyboardInterrupt:
        say("interrupted")
        return 130
    except EffortError as error:
        message = str(error)
    except OSError as error:
        # A job names its own output. These are the other places that can fill.
        places = f"in {tempfile.tempdir} or " * bool(tempfile.tempdir) + "to standard output"
        named = f"{error.filename}: {error.strerror}" if error.filename else error
        message = str(files.full_disk(error, places) or named)
    except UnicodeError:
        message = "the text, or the terminal, is not UTF-8"
    except MemoryError:
        message = "out of memory"
    say(f"error: {message}")
    return 1


def start(*command: str) -> NoReturn:
    """`main` as a process. Collecting over what imports made, then and at exit, only costs time."""
    gc.set_threshold(200_000)
    # After each matmul, OpenBLAS's threads would spin for 2^28 cycles on the kernels' cores.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "19")
    guard_libraries()
    code = main([*command, *sys.argv[1:]])
    gc.freeze()
    sys.exit(code)
