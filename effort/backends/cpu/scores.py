"""`formats.selection`, the rule that turns an effort into rows, as kernel code."""

from effort.backends.cpu import simd
from effort.backends.cpu.simd import Vec
from effort.formats.selection import BIN_SHIFT, BINS, FIRST_BIN


def bin_of(scores: Vec) -> Vec:
    bits = scores.view("i4") & 0x7FFFFFFF
    return simd.maximum(simd.minimum((bits >> BIN_SHIFT) - FIRST_BIN, BINS - 1), 0)


def rows_wanted(effort: Vec, rows: Vec) -> Vec:
    share = effort * rows
    whole = share.to("i8")
    return whole + (share > whole)
