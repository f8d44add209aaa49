"""The pool, its governor, and the cache of compiled kernels."""

import itertools
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from effort import reference
from effort.backends.cpu import pool
from effort.backends.cpu.flow import loop
from effort.backends.cpu.governor import Governor
from effort.backends.cpu.matmul import Assignment, Operands
from effort.backends.cpu.multiplier import CpuMultiplier
from effort.backends.cpu.native import Kernel, Launch
from effort.backends.cpu.table import KERNELS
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


@pytest.mark.parametrize("reads_all", [True, False])
@pytest.mark.parametrize("vectors", [1, 40])
@pytest.mark.parametrize("fmt", ["Planes", "Fitted"])
def test_matmuls_that_run_side_by_side_keep_out_of_each_others_scratch(fmt, vectors, reads_all):
    """They may share an array that has a part for each thread, but only if they cut it alike."""
    work, spans = Workspace(4), []
    for lane, (outputs, depths) in enumerate([(256, [4]), (64, [0, 3])]):
        matrix = cases.fitted((outputs, 300), depths=depths)
        if fmt == "Planes":
            matrix = Matrix.whole(reference.encode(reference.decode(matrix), Planes()))
        packed = KERNELS[matrix.format].pack(work, [matrix])
        x, y = np.zeros((vectors, 300), "f4"), np.zeros((vectors, packed.padded_outputs), "f4")
        counts, assignment = np.zeros(vectors, "u4"), Assignment.to_first_expert(vectors)
        phases = packed.phases(Operands(x, y, np.ones(1), counts, assignment, 1, lane), reads_all)
        spans.append([each for phase in phases for job, _ in phase for each in job.arrays])
    for first, second in itertools.product(*spans):
        assert first.nbytes == second.nbytes or not np.may_share_memory(first, second)


@pytest.mark.parametrize("fmt", [Planes(), Q8(), FP16()], ids=repr)
def test_a_matmul_is_the_same_whichever_threads_and_callers_take_part(fmt, monkeypatch):
    matrix = Matrix.whole(reference.encode(cases.weights("random", (256, 1100)), fmt))
    xs = np.random.default_rng(0).normal(size=(12, 1, 1100)).astype(np.float32)
    alone, shared = (CpuMultiplier(n).place([matrix]).packed for n in (1, 5))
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


def test_the_environment_sets_the_count_of_each_new_workspace(monkeypatch):
    for count in (3, 5):
        monkeypatch.setenv("EFFORT_THREADS", str(count))
        assert Workspace().threads == count


@pytest.mark.parametrize(
    ("kinds", "fast"),
    [
        ({"Performance": 8, "Efficiency": 2}, 8),
        ({"Super": 6, "Performance": 12}, 18),
        ({"Super": 2, "Performance": 4, "Efficiency": 4}, 6),
    ],
)
def test_a_mac_counts_every_kind_of_core_but_the_slow_one(monkeypatch, kinds, fast):
    values = {"hw.nperflevels": bytes([len(kinds)])}
    for level, (name, count) in enumerate(kinds.items()):
        values[f"hw.perflevel{level}.name"] = name.encode()
        values[f"hw.perflevel{level}.physicalcpu"] = bytes([count])
    monkeypatch.delenv("EFFORT_THREADS", raising=False)
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(pool, "_sysctl", values.__getitem__)
    assert pool.core_count() == fast


def test_ctrl_c_before_a_program_starts_leaves_no_thread_spinning(monkeypatch):
    ours, left, run = pool.Pool(), threading.Event(), Launch.run

    def interrupted(job, number=0, thread=0):
        if not thread:
            raise KeyboardInterrupt
        run(job, number, thread)
        left.set()

    before, after = np.zeros(1, np.int64), np.zeros(4, np.int64)
    program = pool.Program([[(_add_up(before, 1, after), 4)]])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Launch, "run", interrupted)
        try:
            ours.run(program, 2)
        finally:
            assert left.wait(20)
    ours.run(program, 2)
    assert after.tolist() == [1] * 4


FORKING = """
import os, signal, sys
import mlx.core as mx, numpy as np
import effort

model, _ = effort.load(sys.argv[1], threads=2)
matrix = effort.load_matrix(sys.argv[1], "layers.0.attention.wq")

def work():
    y = effort.bucket_mul(matrix, np.ones(matrix.inputs), 0.5)
    return y.tolist(), model(mx.array([[5, 6]])).sum().item()

first = work()
if not os.fork():
    signal.alarm(60)
    os._exit(work() != first)
sys.exit(os.wait()[1] != 0 or work() != first)
"""


@pytest.mark.skipif(sys.platform == "darwin", reason="Metal does not survive a fork")
def test_a_program_can_fork_after_its_first_matmul(buckets):
    subprocess.run([sys.executable, "-c", FORKING, buckets], check=True)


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
