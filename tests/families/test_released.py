"""Folders of generic families that the release 877d44d wrote, before there was a table.

Beside each lie the logits of that release's reference back end, at efforts 1 and 0.5.
"""

from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from effort import store
from effort.runtime import loading
from tests.running import succeeds

RELEASED = Path(__file__).with_name("released")


# One records a supplied window and a tied head, and the other experts and a supplied rope.
@pytest.mark.parametrize("family", ["gemma2", "olmoe"])
def test_a_folder_verifies_and_gives_its_logits(capsys, family):
    succeeds(capsys, "verify", RELEASED / family)
    model = loading.load_buckets(store.open_store(RELEASED / family), None, "reference")
    for model.effort, want in zip((1.0, 0.5), np.load(RELEASED / f"{family}.npy"), strict=True):
        np.testing.assert_allclose(model(mx.array([list(range(3, 15))]))[0], want, atol=1e-4)
