"""The sampler, in NumPy and as the lazy graph that a GPU gets, against mlx-lm's."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import sample_utils

from effort.runtime.engine.sampling import Sampler, Sampling

LOGITS = np.random.default_rng(0).normal(0, 1.5, 24).astype(np.float32)
DRAWS = 600


def shares(sampling, lazy, token_count=24):
    sampler = Sampler(sampling, [0], token_count, spared=[int(LOGITS.argmax())], lazy=lazy)
    logits, fed = mx.array(LOGITS[None, None]), mx.array([[0]])
    tokens = [sampler.pick(logits, fed, position)[0].item() for position in range(DRAWS)]
    return np.bincount(tokens, minlength=len(LOGITS)) / DRAWS


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{}, {"top_p": 0.6}, {"top_k": 3}, {"min_p": 0.3}, {"top_p": 0.9, "xtc_probability": 1.0}],
)
def test_tokens_come_as_often_as_from_mlx_lm(monkeypatch, settings, lazy):
    monkeypatch.setattr(sample_utils, "categorical_sampling", lambda x, temp: mx.softmax(x / temp))
    theirs = sample_utils.make_sampler(
        0.8, xtc_threshold=0.05, xtc_special_tokens=[int(LOGITS.argmax())], **settings
    )
    mx.disable_compile()  # on a CPU it takes seconds
    try:
        wanted = np.array(theirs(mx.array(LOGITS) - mx.logsumexp(mx.array(LOGITS))))
    finally:
        mx.enable_compile()
    found = shares(Sampling(0.8, xtc_threshold=0.05, seed=1, **settings), lazy)
    assert not found[wanted == 0].any()
    assert np.all(abs(found - wanted) <= 4 * np.sqrt(wanted / DRAWS) + 1 / DRAWS)


@pytest.mark.parametrize("temperature", [0, 100])
def test_padding_rows_are_never_sampled(temperature):
    real = int(LOGITS.argmax())  # so the likeliest row is padding
    assert not shares(Sampling(temperature, seed=1), False, real)[real:].any()
