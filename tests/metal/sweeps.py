"""Sweeps of which the quick suite runs a few cases, and `-m slow` the rest."""

import pytest


def sweep(names, cases, quick, ids=None):
    """`parametrize`, where `quick` has the keys (of a dict) or the values that are not slow."""
    keyed = cases.items() if isinstance(cases, dict) else [(case, case) for case in cases]
    assert all(any(key == each for key, _ in keyed) for each in quick), "a quick case is missing"
    parameters = [
        pytest.param(
            *(case if isinstance(names, tuple) else [case]),
            id=key if isinstance(cases, dict) else None,
            marks=() if key in quick else pytest.mark.slow,
        )
        for key, case in keyed
    ]
    return pytest.mark.parametrize(names, parameters, ids=ids)
