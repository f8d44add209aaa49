"""`python crashing.py SIGNAL N ARGS...` converts, and signals itself at its Nth file operation."""

import itertools
import os
import signal
import sys
from pathlib import Path

from effort import cli
from effort.io import files

name, fatal, *arguments = sys.argv[1:]
operations = itertools.count()


def counted(function):
    def call(*args, **kwargs):
        if next(operations) == int(fatal):
            os.kill(os.getpid(), getattr(signal, name))
        return function(*args, **kwargs)

    return call


signal.signal(signal.SIGINT, signal.default_int_handler)  # a test runner may be ignoring it
files.AtomicFile.write = counted(files.AtomicFile.write)
Path.replace = counted(Path.replace)
code = cli.main(["convert", "--backend", "reference", *arguments])
print(next(operations))
sys.exit(code)
