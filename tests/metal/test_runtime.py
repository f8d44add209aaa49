"""A loaded model on the Metal back end."""

from collections import Counter

import mlx.core as mx
import numpy as np
import pytest

import effort
from effort.backends.metal import kernel, selftest
from effort.convert import convert
from effort.runtime.model import kvcache
from tests import models
from tests.metal.sweeps import sweep

pytestmark = pytest.mark.metal

LAYERS = models.TINY["num_hidden_layers"]


@pytest.mark.parametrize("family", ["mistral", "mixtral"])
@sweep(
    ("flag", "per_layer", "for_head"),
    {"q8": ("q8", 12, 0), "planes": ("planes", 8, 2)},
    ["planes"],
)
def test_launches_per_token_and_logits(tmp_path, monkeypatch, family, flag, per_layer, for_head):
    monkeypatch.setattr(selftest, "check_kernels", lambda fmt: None)  # test_guard.py runs it
    # On a GPU, fp16 attention would move a few rows across the cutoff. test_device.py checks it.
    monkeypatch.setattr(kvcache, "narrow", lambda model: None)
    source = models.save(tmp_path / "source", family)
    convert(source, tmp_path / "buckets", backend="reference", quiet=True, **{flag: True})
    model, _ = effort.load(tmp_path / "buckets", backend="metal")
    plain, _ = effort.load(tmp_path / "buckets", backend="reference")

    launches, load = Counter(), kernel.load
    with monkeypatch.context() as patch:
        patch.setattr(kernel, "load", lambda name: (launches.update([name]), load(name))[1])
        model.effort = plain.effort = 0.5
        np.testing.assert_allclose(model(mx.array([[5]])), plain(mx.array([[5]])), atol=0.01)
        assert 0 < launches.total() <= per_layer * LAYERS + for_head

        launches.clear()
        model.effort = plain.effort = 1.0
        prompt = mx.arange(40)[None]
        np.testing.assert_allclose(model(prompt), plain(prompt), atol=0.01)
        assert set(launches) <= {"decodeBuckets", "widenPlanes", "turnBack"}
