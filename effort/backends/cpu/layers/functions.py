"""Functions of fp32 vectors, to fp32's precision."""

import math

from effort.backends.cpu import simd
from effort.backends.cpu.simd import Vec

LOWEST = -1e30


def exp(x: Vec) -> Vec:
    """Below -87 it gives nearly zero, and above 87 it stops growing."""
    x = simd.where(x < -87.0, x.like(-87.0), simd.where(x > 87.0, x.like(87.0), x))
    power = simd.nearest(x, 1 / math.log(2))
    rest = x
    for part in (0.693359375, math.log(2) - 0.693359375):  # the first product is exact
        rest = simd.multiply_add(power.to("f4"), -part, rest)
    series = rest.like(1 / math.factorial(7))
    for n in reversed(range(7)):
        series = simd.multiply_add(series, rest, 1 / math.factorial(n))
    return series * (power + 127 << 23).view("f4")


def tanh(x: Vec) -> Vec:
    return x.like(1.0) - x.like(2.0) / (exp(x * 2.0) + 1.0)


def silu(x: Vec) -> Vec:
    return x / (exp(x * -1.0) + 1.0)


def gelu_tanh(x: Vec) -> Vec:
    return x / (exp((x * x * 0.044715 + 1.0) * x * (-2 * math.sqrt(2 / math.pi))) + 1.0)


def gelu(x: Vec) -> Vec:
    """By formula 7.1.26 of Abramowitz and Stegun, whose error in erf is 1.5e-7."""
    t, series = x.like(1.0) / (abs(x) * (0.3275911 / math.sqrt(2)) + 1.0), x.like(0.0)
    for term in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + term) * t
    tail = series * exp(x * x * -0.5) * 0.5
    return x * simd.where(x < 0.0, tail, x.like(1.0) - tail)
