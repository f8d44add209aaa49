"""A mixture of experts: choosing them for each token, and mixing what they give."""

from effort.backends.cpu import simd
from effort.backends.cpu.flow import Pointer, Rows, Variable, loop, when
from effort.backends.cpu.layers import LANES, functions
from effort.backends.cpu.matmul import Assignment
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.simd import Vec


def _exp(x: Vec) -> Vec:
    return functions.exp(simd.full(LANES, x, "f4")).lane(0)


@Kernel
def choose(
    task: Task, scores: Rows, count: Vec, top_k: Vec, of_all: Vec, experts: Pointer, shares: Pointer
) -> None:
    """A token's best experts, with their softmax: `of_all` the experts, or of the chosen.

    It uses up the logits. Whatever they hold, even a NaN, it names different experts: the
    matmuls have room for each expert once a token.
    """
    logits, first = scores.row(task.number), task.number * top_k
    peak, total, chosen_total = (Variable(logits[0].like(v)) for v in (functions.LOWEST, 0.0, 0.0))
    for expert in loop(count):
        logits[expert] = simd.maximum(logits[expert], functions.LOWEST)
        peak.value = simd.maximum(peak.value, logits[expert])
    for expert in loop(count * of_all):
        total.value += _exp(logits[expert] - peak.value)
    for vector in loop(first + top_k, start=first):
        best, highest = Variable(0), Variable(logits[0])
        for expert in loop(count):
            best.value = simd.where(logits[expert] > highest.value, expert, best.value)
            highest.value = simd.maximum(logits[expert], highest.value)
        experts[vector], shares[vector] = best.value, _exp(highest.value - peak.value)
        chosen_total.value += shares[vector]
        logits[best.value] = float("-inf")
    for vector in loop(first + top_k, start=first):
        shares[vector] /= simd.where(of_all > 0, total.value, chosen_total.value)


@Kernel
def sort(_: Task, assignment: Assignment, vectors: Vec, count: Vec, ends: Pointer) -> None:
    """Complete an assignment whose experts are chosen, as `Assignment.fill` does."""
    place, segment = Variable(0), Variable(0)
    ends.clear(count)
    for vector in loop(vectors):
        ends[assignment.experts[vector]] += 1
    for expert in loop(count):
        with when(ends[expert] > 0):
            assignment.starts[segment.value] = place.value
            segment.value += 1
        ends[expert], place.value = place.value, place.value + ends[expert]
    for unused in loop(vectors + 1, start=segment.value):
        assignment.starts[unused] = vectors
    for vector in loop(vectors):
        expert = assignment.experts[vector]
        assignment.order[ends[expert]] = vector
        ends[expert] += 1


@Kernel
def mix(task: Task, xs: Rows, ys: Rows, width: Vec, shares: Pointer, top_k: Vec) -> None:
    """Sum a token's experts, each times its share."""
    first = task.number * top_k
    for i in loop(width, LANES):
        total = Variable(simd.full(LANES, 0.0, "f4"))
        for vector in loop(first + top_k, start=first):
            x = (xs.row(vector) + i).load(LANES)
            total.value = simd.multiply_add(x, shares[vector], total.value)
        (ys.row(task.number) + i).store(total.value)


@Kernel
def add_shared(task: Task, ys: Rows, xs: Rows, width: Vec, gates: Rows) -> None:
    """Add an expert that every token takes, times the sigmoid of its gate."""
    y, x = ys.row(task.number), xs.row(task.number)
    divisor = _exp(gates.row(task.number)[0] * -1.0) + 1.0
    for i in loop(width, LANES):
        (y + i).add((x + i).load(LANES) / divisor)
