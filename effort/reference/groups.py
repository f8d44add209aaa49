"""Coding groups of inputs with error feedback, and packing bits: the right answers, in NumPy."""

from __future__ import annotations

import numpy as np

from effort.formats.grid import Grid
from effort.io.arrays import F16, F32, U8, U16


def code_groups(
    grid: Grid,
    weights: np.ndarray,
    carried: np.ndarray,
    feedback: np.ndarray | None,
    costs: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Code `weights[columns, outputs]`, the last column first: errors, fields and losses.

    Column `j` aims at its weights, plus `carried[j]`, plus `feedback[j, i]` times the error of each
    later column `i`. Each output's loss is the sum of `costs[j]` times its squared miss. Every
    group is coded with each of the grid's trials, feedback included, and keeps the best.
    """
    count, outputs = weights.shape
    feedback = np.zeros((count, count), F32) if feedback is None else feedback
    errors, losses = np.zeros_like(weights), np.zeros(outputs, F32)
    fields = np.zeros((count // grid.block, grid.fields, outputs), U8)

    def aims(some: slice) -> np.ndarray:
        """The values of these columns that would miss nothing."""
        for j in reversed(range(some.start, some.stop)):
            errors[j] = -(carried[j] + feedback[j, j + 1 :] @ errors[j + 1 :])
        return weights[some] - errors[some]

    for number in reversed(range(len(fields))):
        block, its = slice(number * grid.block, (number + 1) * grid.block), fields[number]
        words, units = np.zeros((grid.groups + 1, 2, outputs), U16), None
        if grid.multiples:
            units = _block_scales(grid, aims(block), costs[block])
            words[-1] = units.astype(F16).view(U16)
        for n in reversed(range(grid.groups)):
            own = slice(n * grid.group, (n + 1) * grid.group)
            group = slice(block.start + own.start, block.start + own.stop)
            aimed = aims(group)
            scale, bias, stored = _tried(grid, aimed, grid.trials, units)
            codes, values, loss = _run(
                grid, aimed, scale, bias, feedback[group, group], costs[group]
            )
            best, each = np.nan_to_num(loss, nan=np.inf).argmin(axis=0), np.arange(outputs)
            its[own], words[n] = codes[:, best, each].astype(np.int8), stored[:, best, each]
            errors[group] = weights[group] - values[:, best, each]
            losses += loss[best, each]
        its[grid.block :] = np.stack([words & 255, words >> 8], axis=2).reshape(-1, outputs)
    return errors, fields, losses


def _block_scales(grid: Grid, aimed: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """The least that let each group have its best scale and bias, as found without feedback."""
    assert grid.multiples
    needed, each = np.zeros((2, aimed.shape[1]), F32), np.arange(aimed.shape[1])
    for group, its_costs in zip(*(np.split(a, grid.groups) for a in (aimed, costs)), strict=True):
        low, top = _ends(grid, group, grid.trials[::2])
        low = np.minimum(low, 0)
        scale = (top - low) / F32.type(grid.highest)
        best = _run(grid, group, scale, low, None, its_costs)[2].argmin(axis=0)
        needed = np.maximum(needed, [np.abs(scale[best, each]), -low[best, each]])
    return (needed / F32.type(grid.multiples[1])).astype(F16).astype(F32)


def _ends(grid: Grid, aimed: np.ndarray, trials: np.ndarray) -> np.ndarray:
    """`[2, trials, outputs]`: the values of level 0 and of the highest level."""
    low, high = aimed.min(axis=0), aimed.max(axis=0)
    if not grid.has_bias:
        low, high = np.zeros_like(low), np.where(high > -low, high, low)
    elif grid.multiples:
        low = np.minimum(low, 0)
    return low + trials.T[..., None] * (high - low)


def _tried(
    grid: Grid, aimed: np.ndarray, trials: np.ndarray, units: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each trial's scale and bias, rounded to what the file holds, and the words of both."""

    def rounded(values: np.ndarray, which: int) -> tuple[np.ndarray, np.ndarray]:
        if units is not None and grid.multiples:
            unit, least = (-units[1], 0) if which else (units[0], grid.multiples[0])
            count = np.floor(values * _inverse(unit) + 0.5).clip(least, grid.multiples[1])
            return count * unit, count.astype(np.int16).view(U16)
        if not grid.bf16:
            return values.astype(F16).astype(F32), values.astype(F16).view(U16)
        bits = values.view(np.uint32)
        word = bits + 0x7FFF + (bits >> 16 & 1) >> 16
        return (word << 16).view(F32), word.astype(U16)

    low, top = _ends(grid, aimed, trials)
    bias, bias_word = rounded(low, 1)
    scale, scale_word = rounded((top - bias) / F32.type(grid.highest), 0)
    return scale, bias, np.stack([scale_word, bias_word])


def _inverse(values: np.ndarray) -> np.ndarray:
    return np.divide(1, values, out=np.zeros_like(values), where=np.abs(values) > 1e-30)


def _run(
    grid: Grid,
    aimed: np.ndarray,
    scale: np.ndarray,
    bias: np.ndarray,
    feedback: np.ndarray | None,
    costs: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One group under each trial: its codes and values, `[group, trials, outputs]`, and losses."""
    codes, values, errors = np.zeros((3, len(aimed), *scale.shape), F32)
    loss, inverse, table = np.zeros_like(scale), _inverse(scale), np.array(grid.table, F32)
    for j in reversed(range(len(aimed))):
        target = aimed[j]
        if feedback is not None:
            target = target + np.tensordot(feedback[j, j + 1 :], errors[j + 1 :], 1)
        place = (target - bias) * inverse
        if grid.table:
            codes[j] = index = np.searchsorted((table[1:] + table[:-1]) / 2, place)
            level = table[index]
        else:
            codes[j] = level = np.floor(place + 0.5).clip(grid.lowest, grid.highest)
        values[j] = level * scale + bias
        errors[j] = aimed[j] - values[j]
        loss += costs[j] * np.square(target - values[j])
    return codes.astype(np.int16), values, loss


def gather_bits(fields: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Bytes `[outputs, len(sources)]`, from bytes `fields[rows, outputs]`.

    `sources[k, b]` says where bit `b` of byte `k` comes from: 8 times a row plus one of its bits,
    or the complement of that number for the bit inverted.
    """
    inverted = sources < 0
    places = np.where(inverted, ~sources, sources)
    bits = (fields[places // 8] >> (places % 8).astype(U8)[..., None] ^ inverted[..., None]) & 1
    return np.ascontiguousarray(np.packbits(bits, axis=1, bitorder="little")[:, 0].T)
