"""A loaded model on the Metal back end."""

from collections import Counter

import mlx.core as mx
import numpy as np
import pytest

import effort
from effort.backends.metal import multiplier
from effort.convert import convert
from tests import models

pytestmark = pytest.mark.metal

PROJECTIONS = 7 * models.TINY["num_hidden_layers"]


@pytest.mark.parametrize("family", ["mistral", "mixtral"])
def test_launches_a_token_and_logits(tmp_path, monkeypatch, family):
    source = models.save(tmp_path / "source", family)
    convert(source, tmp_path / "buckets", q8=True, backend="reference", quiet=True)
    model, _ = effort.load(tmp_path / "buckets", backend="metal")
    plain, _ = effort.load(tmp_path / "buckets", backend="reference")

    launches = Counter()
    launch = multiplier.launch

    def counted(name, *args, **kwargs):
        launches[name] += 1
        return launch(name, *args, **kwargs)

    monkeypatch.setattr(multiplier, "launch", counted)
    token = mx.array([[5]])
    for share, scored in ((1.0, 0), (0.5, PROJECTIONS)):
        model.effort = plain.effort = share
        launches.clear()
        np.testing.assert_allclose(model(token), plain(token), atol=0.01)
        assert (launches["scoreRows"], launches["bucketMul"]) == (scored, PROJECTIONS)
        assert launches.total() <= scored + 2 * PROJECTIONS
