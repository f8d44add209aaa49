"""Columns of an output head that are nearly the same for every token.

A model such as GPT-2 uses them to shift all its logits at once, with inputs in the hundreds. The
shift changes no prediction, but a quantizer's error is in proportion to it, and does.
"""

import numpy as np

MOST_COLUMNS, SAMPLED_TOKENS = 16, 1024
# A column's mean, in its standard deviations: where it is an offset, and where that ruins a head.
# GPT-2's reach 242, and SmolLM2's and Granite's stay under 7.
NOTABLE, SEVERE = 2, 8


def columns_of(sample: np.ndarray, least_peak: float) -> list[int]:
    """From some of the head's rows, in fp32. There are none unless one passes `least_peak`."""
    means = np.abs(sample.mean(axis=0)) / np.maximum(sample.std(axis=0), 1e-30)
    largest = np.argsort(-means, kind="stable")[:MOST_COLUMNS].tolist()
    return [i for i in largest if means[i] > NOTABLE] if means.max() > least_peak else []
