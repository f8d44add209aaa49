"""macOS, and drives that lack what a local disk has. Their system calls are stood in for."""

import contextlib
import errno
import fcntl
import os
import resource
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from effort.io import files
from tests.converting.helpers import python
from tests.running import refuses, run, succeeds

JOBS = {
    "convert": ["convert", "--q8", "--model"],
    "gguf": ["export", "--format", "gguf", "--model"],
    "hf": ["export", "--format", "hf", "--model"],
    "merge": ["merge", "--base"],
}
every_job = pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)


def failing(code):
    def call(*_):
        raise OSError(code, os.strerror(code))

    return call


@every_job
def test_the_refusal_for_space_names_a_way_past_it(capsys, source, out, monkeypatch, job):
    usage = shutil.disk_usage(source)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert f"{files.SKIP_SPACE_CHECK}=1" in refuses(capsys, *job, source, "--out", out)
    monkeypatch.setenv(files.SKIP_SPACE_CHECK, "1")
    succeeds(capsys, *job, source, "--out", out)


@every_job
@pytest.mark.parametrize("code", [errno.ENOTSUP, errno.ENOLCK])
def test_a_drive_without_locks_or_flushing(capsys, source, out, monkeypatch, job, code):
    monkeypatch.setattr(fcntl, "flock", failing(code))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", failing(errno.ENOTSUP))
    monkeypatch.setattr(os, "fsync", failing(errno.ENOTSUP))
    result = run(capsys, *job, source, "--out", out)
    assert result.code == 0 and result.err.count(f"warning: cannot lock {out}") == 1


@every_job
def test_a_failed_flush_is_an_error(capsys, source, out, monkeypatch, job):
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", failing(errno.EIO))
    assert os.strerror(errno.EIO) in refuses(capsys, *job, source, "--out", out)
    assert not out.is_file() and not list(out.glob("*.index.json"))


@every_job
def test_the_drive_holds_every_file_before_the_last_is_named(capsys, source, out, monkeypatch, job):
    cached, stored, when_named, replace = set(), set(), [], Path.replace

    def fsync(descriptor):
        cached.add(os.fstat(descriptor).st_ino)

    def full_fsync(descriptor, command):
        assert command == fcntl.F_FULLFSYNC
        fsync(descriptor)
        stored.update(cached)

    def naming(old, new):
        if new == out or (new.parent == out and new.name.endswith(".index.json")):
            when_named.append(set(stored))
        return replace(old, new)

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_fsync)
    monkeypatch.setattr(Path, "replace", naming)
    succeeds(capsys, *job, source, "--out", out)
    written = [out] if out.is_file() else [out, *out.iterdir()]
    assert {path.stat().st_ino for path in written} <= when_named[0]


@contextlib.contextmanager
def files_of_at_most(size):
    """A real failure of `write`, as on a full disk. Python ignores the signal that goes with it."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        with mock.patch.object(sys, "dont_write_bytecode", True):  # it would be cut short
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


FIT = ["convert", "--bits", 4, "--calibration-tokens", 512, "--model"]


@pytest.mark.parametrize("job", [*JOBS.values(), FIT], ids=[*JOBS, "fit"])
def test_a_full_disk_is_named(capsys, source, out, job):
    with files_of_at_most(20_000):
        said = run(capsys, *job, source, "--out", out).err.splitlines()[-1]
    assert said.startswith("error: cannot write") and str(out) in said


def test_so_is_one_under_a_plot_or_a_scratch_file(capsys, buckets, tmp_path, monkeypatch):
    def scratching(_):
        with tempfile.TemporaryFile() as file:
            np.save(file, np.zeros(50_000))

    monkeypatch.setattr("effort.cli.list.run", scratching)
    plot = "inspect", buckets, "--plot", tmp_path / "a.svg"
    succeeds(capsys, *plot)  # matplotlib writes its font cache
    with files_of_at_most(20_000):
        assert f"cannot write {plot[-1]}" in refuses(capsys, *plot)
        assert f"cannot write in {tempfile.gettempdir()}" in refuses(capsys, "list")


def test_a_librarys_logs_and_warnings_hold_no_escape():
    program = r"""
import logging, warnings
from effort import cli
def main(_):
    logging.getLogger("library").warning("value %s", "\x1b[2J")
    warnings.warn("key \x9b2J")
cli.main = main
cli.start()
"""
    said = python("-c", program).stderr
    assert r"value \x1b[2J" in said and r"key \x9b2J" in said
