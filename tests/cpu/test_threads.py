"""The pool, its governor, and the cache of compiled kernels."""

import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from effort import reference
from effort.backends.cpu import pool
from effort.backends.cpu.flow import loop
from effort.backends.cpu.governor import Governor
from effort.backends.cpu.multiplier import CpuMultiplier
from effort.backends.cpu.native import Kernel
from effort.backends.cpu.workspace import Workspace
from effort.formats import FP16, Q8, Matrix, Planes
from tests import cases


@Kernel
def _add_up(task, before, count, after):
    for i in loop(count):
        after[task.number] += before[i] + 1


def test_a_phase_starts_only_when_the_last_is_done_and_each_task_runs_once():
    rng = np.random.default_rng(0)
    for threads in (1, 2, 7):
        for _ in range(30):
            levels = [np.zeros(size, np.int64) for size in rng.integers(1, 12, 9)]
            steps = list(itertools.pairwise(levels))
            Workspace(threads).run(*([(_add_up(a, len(a), b), len(b))] for a, b in steps))
            for before, after in steps:
                assert (after == (before + 1).sum()).all()


@pytest.mark.parametrize("fmt", [Planes(), Q8(), FP16()], ids=repr)
def test_a_product_is_the_same_whichever_threads_and_callers_take_part(fmt, monkeypatch):
    matrix = Matrix.whole(reference.encode(cases.weights("random", (256, 1100)), fmt))
    xs = np.random.default_rng(0).normal(size=(12, 1, 1100)).astype(np.float32)
    alone, shared = (CpuMultiplier(n).place([matrix]).resident for n in (1, 5))
    with ThreadPoolExecutor(4) as callers:
        got = list(callers.map(lambda x: shared(x, None, 0.5)[0], xs))
    np.testing.assert_allclose(got, [alone(x, None, 0.5)[0] for x in xs], atol=2e-5)
    monkeypatch.setattr(Governor, "threads", lambda *_: 1)
    np.testing.assert_array_equal(got, [shared(x, None, 0.5)[0] for x in xs])


def test_threads_that_lose_their_cores_are_dropped_and_later_tried_again():
    governor, now, used = Governor(), 0.0, []
    for step in range(3000):
        threads = governor.threads(8, now)
        busy = step < 1500 and threads > 2
        governor.observe(threads, 0.006 if busy else 0.0001, now, now + 0.01)
        now += 0.01
        used.append(threads)
    assert used[0] == used[-1] == 8 and min(used) == 2
    assert np.mean(np.array(used[:1500]) == 2) > 0.9


@pytest.mark.parametrize("name", ["EFFORT_THREADS", "NUMBA_NUM_THREADS"])
def test_the_environment_sets_the_default_count(monkeypatch, name):
    monkeypatch.setenv(name, "3")
    assert pool.core_count() == 3


ROUNDING = """
import numpy as np
from effort.backends.cpu import native
from effort.backends.cpu.encoder import CpuEncoder

with native.announcing(print):
    print(CpuEncoder().to_half(np.array([0.5], np.float32))[0])
"""


def rounds_with_cache_in(folder):
    options = {"env": os.environ | {"XDG_CACHE_HOME": str(folder)}, "text": True}
    *said, result = subprocess.check_output(
        [sys.executable, "-c", ROUNDING], **options
    ).splitlines()
    assert result == "0.5"
    return said


def test_a_kernel_is_compiled_once_and_again_if_its_file_is_damaged(tmp_path):
    assert "compiling" in rounds_with_cache_in(tmp_path)[0]
    assert not rounds_with_cache_in(tmp_path)
    (path,) = tmp_path.glob("effort/*/*")
    path.write_bytes(path.read_bytes()[:-40])
    assert rounds_with_cache_in(tmp_path)


def test_a_cache_that_cannot_be_written_only_costs_the_compile(tmp_path):
    (tmp_path / "file").touch()  # unlike permissions, this stops root too
    assert rounds_with_cache_in(tmp_path / "file")
