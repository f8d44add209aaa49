"""The threads that run kernels.

A program is a list of phases, each a list of tasks that may run in any order. Threads take tasks
from one counter, and only tasks that can start. So no thread waits for another to arrive: one
that is asleep, or that the system has put aside, is simply left out. Results never depend on
which thread ran what.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import time
from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from effort.backends.cpu import emit, flow, native
from effort.backends.cpu.emit import current
from effort.backends.cpu.flow import Pointer, Variable, when
from effort.backends.cpu.governor import Governor
from effort.backends.cpu.native import Kernel, Launch, Task
from effort.backends.cpu.simd import Vec

Phase = Sequence[tuple[Launch, int]]  # each job with its count of tasks

# The shared words. The three counters only ever grow, and each has a cache line to itself.
_TAKEN, _DONE, _READY, _STALLED = 0, 16, 32, 64
_FIRST, _END, _LENGTH, _TABLE, _THREADS = range(48, 53)
_CODE, _ARGUMENTS, _NUMBER, _PHASE_END, _NEXT_PHASE_END = range(5)  # the columns of a table

_IDLE_NS = 500_000  # a thread outlasts the gap between two programs, and then sleeps
_YIELD_NS = 200_000  # longer than a task of a decode step takes: let the thread that has it run
_STALL_NS = 1_000_000  # a wait this long means that a thread lost its core


def core_count() -> int:
    """The default count of threads: `EFFORT_THREADS`, or else the cores.

    An efficiency core of a Mac would hold up each phase, so only the fast ones count.
    """
    if (asked := os.environ.get("EFFORT_THREADS", "")).isdecimal() and int(asked):
        return int(asked)
    if sys.platform != "darwin":
        return len(os.sched_getaffinity(0))
    # The kinds of core are listed from the fastest. A chip may have several that are not for saving
    # power, or no other kind.
    kinds = [f"hw.perflevel{n}." for n in range(_number("hw.nperflevels"))]
    fast = [kind for kind in kinds if not _sysctl(kind + "name").startswith(b"Efficiency")]
    return sum(_number(kind + "physicalcpu") for kind in fast) or os.cpu_count() or 1


def _sysctl(name: str) -> bytes:
    """Zeros if macOS has no such value."""
    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    ctypes.CDLL(None).sysctlbyname(
        name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return value.raw


def _number(name: str) -> int:
    return int.from_bytes(_sysctl(name), "little")


def _read(place: Pointer) -> Vec:
    return Vec(current.builder.load_atomic(place.typed(), "acquire", 8), "i8")


def _write(place: Pointer, value: Vec) -> None:
    current.builder.store_atomic(value.value, place.typed(), "release", 8)


def _increase(place: Pointer, amount: Vec) -> Vec:
    return Vec(current.builder.atomic_rmw("add", place.typed(), amount.value, "acq_rel"), "i8")


def _take(place: Pointer, ticket: Vec) -> Vec:
    values = ticket.value, (ticket + 1).value
    outcome = current.builder.cmpxchg(place.typed(), *values, "acq_rel", "acquire")
    return Vec(current.builder.extract_value(outcome, 1), "?")


def _now() -> Vec:
    spec, clock = flow.stack(2, "i8"), ir.IntType(32)(time.CLOCK_MONOTONIC)
    emit.call("clock_gettime", ir.IntType(32), clock, spec.typed())
    return spec[0] * 1_000_000_000 + spec[1]


def _run_ticket(shared: Pointer, ticket: Vec, thread: Vec) -> None:
    """While a task is held its program cannot end, so the table stays in place."""
    first = shared[_FIRST]
    row = Pointer.at(shared[_TABLE], "i8") + (ticket - first) * 5
    phase_end, next_end = first + row[_PHASE_END], first + row[_NEXT_PHASE_END]
    code = current.builder.inttoptr(row[_CODE].value, native.SIGNATURE.as_pointer())
    arguments = Pointer.at(row[_ARGUMENTS], "i8").typed()
    current.builder.call(code, [arguments, row[_NUMBER].value, thread.value])
    done = _increase(shared + _DONE, flow.count(1)) + 1
    with when(done.equals(phase_end) & (next_end > phase_end)):
        _write(shared + _READY, next_end)


@Kernel
def _work(task: Task, shared: Pointer) -> None:
    """Thread 0 starts the program and stays to its end. The others stay while there is work."""
    leads = task.thread.equals(0)
    with when(leads):  # here, since Python could be stopped between announcing and starting it
        shared[_FIRST] = _read(shared + _DONE)
        _write(shared + _END, shared[_FIRST] + shared[_LENGTH])
        _write(shared + _READY, shared[_FIRST] + Pointer.at(shared[_TABLE], "i8")[_PHASE_END])
    staying, since = Variable(1), Variable(0)
    with flow.as_long_as(lambda: (staying.value > 0) & (task.thread < _read(shared + _THREADS))):
        ticket = _read(shared + _TAKEN)
        ready = ticket < _read(shared + _READY)
        with when(ready), when(_take(shared + _TAKEN, ticket)):
            since.value = flow.count(0)
            _run_ticket(shared, ticket, task.thread)
        with when(ready ^ 1):
            now = _now()
            with when(since.value.equals(0)):
                since.value = now
            waited, running = now - since.value, _read(shared + _DONE) < _read(shared + _END)
            staying.value = (running | (leads ^ 1) & (waited < _IDLE_NS)).to("i8")
            with when(running & (waited > _YIELD_NS)):
                emit.call("sched_yield", ir.IntType(32))
                waited = _now() - since.value
                with when(waited > _STALL_NS):
                    _increase(shared + _STALLED, waited)
                    since.value += waited


class Program:
    """Phases as a table that the threads can read. `brief` says that every task is short."""

    def __init__(self, phases: Sequence[Phase], brief: bool = False) -> None:
        self.brief, self._phases = brief, phases  # the jobs keep their arrays alive
        jobs: list[tuple[int, ...]] = []
        sizes = [sum(count for _, count in phase) for phase in phases]
        end = 0
        for phase, size, following in zip(phases, sizes, [*sizes[1:], 0], strict=True):
            assert size, "an empty phase would never open the next"
            end += size
            jobs += [
                (j.address, j.arguments.ctypes.data, n, end, end + following) for j, n in phase
            ]
        counts = np.array(jobs, np.int64)[:, _NUMBER]
        self.table = np.array(jobs, np.int64).repeat(counts, axis=0)
        self.table[:, _NUMBER] = np.arange(end) - (counts.cumsum() - counts).repeat(counts)
        self.address = self.table.ctypes.data


class Pool:
    """The process's threads. Hold `lock` from filling a program's inputs to reading its results."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._start_afresh()
        os.register_at_fork(
            before=self.lock.acquire,
            after_in_parent=self.lock.release,
            after_in_child=self._after_fork,
        )

    def _start_afresh(self) -> None:
        self._shared = np.zeros(_STALLED + 16, np.int64)
        self._job: Launch | None = None
        self._alarms: list[threading.Lock] = []  # releasing one wakes its thread, in one step
        self._governor = Governor()

    def _after_fork(self) -> None:
        """A child has none of the threads."""
        self._start_afresh()
        self.lock.release()

    def run(self, program: Program, threads: int) -> None:
        with self.lock:
            shared, start = self._shared, time.monotonic()
            job = self._job = self._job or _work(shared)
            if program.brief:
                threads = self._governor.threads(threads, start)
            shared[_LENGTH : _THREADS + 1] = len(program.table), program.address, threads
            shared[_STALLED] = 0
            self._wake(job, min(threads, len(program.table)) - 1)
            job.run()
            if program.brief and threads > 1:
                stalled = int(shared[_STALLED]) / 1e9 / threads
                self._governor.observe(threads, stalled, start, time.monotonic())

    def _wake(self, job: Launch, count: int) -> None:
        while len(self._alarms) < count:
            alarm = threading.Lock()
            arguments = job, len(self._alarms) + 1, alarm
            self._alarms.append(alarm)
            threading.Thread(target=_serve, args=arguments, daemon=True).start()
        for alarm in self._alarms[:count]:
            if alarm.locked():
                alarm.release()


def _serve(job: Launch, thread: int, alarm: threading.Lock) -> None:
    while alarm.acquire():
        job.run(thread=thread)


POOL = Pool()
