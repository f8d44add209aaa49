"""Files that earlier releases wrote: they open whole, and give the logits that they gave then."""

import shutil
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from safetensors.numpy import load_file

from effort import store
from effort.convert import convert
from effort.runtime import loading
from tests.running import succeeds

SAMPLES = Path(__file__).parent / "samples"
INDEXES = [str(path.relative_to(SAMPLES)) for path in sorted(SAMPLES.glob("*/*.index.json"))]
TOKENS = [[1, 5, 0, 2, 7, 3]]


def pinned(index, effort):
    """From the reference back end of the release that wrote the sample."""
    return load_file(SAMPLES / f"{index[:2]}-logits.safetensors")[f"{index} at {effort}"]


@pytest.mark.parametrize("index", INDEXES)
@pytest.mark.parametrize(("backend", "tolerance"), [("reference", 1e-5), ("cpu", 2e-3)])
def test_a_sample_verifies_and_gives_its_logits(capsys, index, backend, tolerance):
    assert "1 of 1 checksummed" in succeeds(capsys, "verify", SAMPLES / index)
    model = loading.load_buckets(store.open_store(SAMPLES / index), None, backend)
    for model.effort in (1.0, 0.5):
        logits = np.array(model(mx.array(TOKENS)))[0]
        np.testing.assert_allclose(logits, pinned(index, model.effort), atol=tolerance)


@pytest.mark.parametrize(
    ("sample", "settings"),
    [
        ("v1", {"fp16": True, "q8": True}),
        ("v1-slice", {"q8": True, "q8_ranges": "slice"}),
        ("v1-mixed", {"q8": True}),
    ],
)
def test_converting_into_a_released_folder_keeps_it(out, sample, settings):
    def identities():
        return {p.name: (p.stat().st_ino, p.read_bytes()) for p in out.glob("buckets-*")}

    shutil.copytree(SAMPLES / sample, out, ignore=shutil.ignore_patterns("model.*"))
    before = identities()
    convert(SAMPLES / "v1", out, quiet=True, **settings)
    assert before.items() <= identities().items()
