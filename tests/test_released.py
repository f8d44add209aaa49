"""Files that earlier releases wrote: they open whole, and give the logits that they gave then."""

import re
import shutil
from pathlib import Path

import ml_dtypes  # noqa: F401  (lets safetensors read bf16)
import mlx.core as mx
import numpy as np
import pytest
from safetensors.numpy import load_file

import effort
from effort import store
from effort.convert import convert
from effort.runtime import loading
from tests.running import succeeds

SAMPLES = Path(__file__).parent / "samples"
INDEXES = [str(path.relative_to(SAMPLES)) for path in sorted(SAMPLES.glob("*/*.index.json"))]
ON_CPU = {"v1": 2e-3, "v2": 0.02, "v3": 0.05}  # Fitted's products round inputs to bytes
TOKENS = [[1, 5, 0, 2, 7, 3]]


def pinned(index, level):
    """From the reference back end of the release that wrote the sample."""
    return load_file(SAMPLES / f"{index[:2]}-logits.safetensors")[f"{index} at {level}"]


@pytest.mark.parametrize("index", INDEXES)
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_sample_verifies_and_gives_its_logits(capsys, index, backend):
    tolerance = 1e-5 if backend == "reference" else ON_CPU[index[:2]]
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
        ("v2", {"planes": True}),
        ("v2-two-ranks", {"planes": True, "ranks": 2}),
    ],
)
def test_converting_into_a_released_folder_keeps_it(out, sample, settings):
    def identities():
        return {p.name: (p.stat().st_ino, p.read_bytes()) for p in out.glob("buckets-*")}

    shutil.copytree(SAMPLES / sample, out, ignore=shutil.ignore_patterns("model.*"))
    before = identities()
    convert(SAMPLES / sample[:2], out, quiet=True, **settings)
    assert before.items() <= identities().items()


def test_the_revision_of_planes_stands_for_its_bytes(out):
    """If this fails on purpose, raise the format's revision and store another sample."""
    convert(SAMPLES / "v2", out, planes=True, quiet=True)
    (shard,) = (SAMPLES / "v2").glob("buckets-*.safetensors")
    assert (out / shard.name).read_bytes() == shard.read_bytes()


@pytest.fixture(scope="module")
def names():
    """What the code in the format's page defines."""
    page, found = (SAMPLES.parents[1] / "docs" / "format.md").read_text("utf-8"), {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.S)), found)
    return found


def test_the_decoder_in_the_docs_reads_version_3(names):
    (shard,) = (SAMPLES / "v3").glob("buckets-*.safetensors")
    opened, tensors = store.open_store(SAMPLES / "v3"), load_file(shard)
    assert np.sum([fmt.columns for fmt in opened.formats.values()], axis=0).all()  # every depth
    for slot in opened.formats:
        ours = effort.reference.decode(opened.matrix(slot))
        np.testing.assert_allclose(names["decode_fitted"](tensors, slot.name), ours, atol=1e-6)


def test_the_decoder_in_the_docs_reads_version_2(names):
    source = load_file(SAMPLES / "v2" / "model.safetensors")["model.layers.0.mlp.up_proj.weight"]
    for sample, error in (("v2", 0.01), ("v2-two-ranks", 0.12)):
        (shard,) = (SAMPLES / sample).glob("buckets-*.safetensors")
        got = names["decode"](load_file(shard), "layers.0.feed_forward.experts.0.w3")
        assert np.linalg.norm(got - source) < error * np.linalg.norm(source.astype(np.float32))
        ours = effort.load_matrix(SAMPLES / sample, "layers.0.feed_forward.experts.0.w3")
        np.testing.assert_allclose(got, effort.reference.decode(ours), atol=1e-6)
