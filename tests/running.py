"""Running the `effort` command inside the test process."""

from typing import NamedTuple

from effort import cli


class Result(NamedTuple):
    code: int
    out: str
    err: str


def run(capsys, *arguments):
    capsys.readouterr()
    try:
        code = cli.main([str(argument) for argument in arguments])
    except SystemExit as stop:
        code = stop.code
    return Result(code, *capsys.readouterr())


def succeeds(capsys, *arguments):
    """The command's stdout."""
    result = run(capsys, *arguments)
    assert result.code == 0, result.err
    return result.out


def refuses(capsys, *arguments):
    """The command's error, which must be one line."""
    result = run(capsys, *arguments)
    assert result.code != 0
    assert result.err.startswith("error: ") and result.err.count("\n") == 1, result.err
    return result.err
