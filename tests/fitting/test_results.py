"""What the other commands make of a fitted folder."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import effort
from effort import reference, store
from tests.running import succeeds

NAME = "layers.1.feed_forward.experts.0.w2"


def test_verify_and_inspect(capsys, fitted, saved_mistral, tmp_path):
    printed = succeeds(capsys, "verify", fitted, "--model", saved_mistral)
    assert "Fitted: ok" in printed and 0.03 < float(printed.splitlines()[-1].split()[0]) < 0.3
    plot = tmp_path / "bits.svg"
    facts = json.loads(succeeds(capsys, "inspect", fitted, "--json", "--plot", plot))
    assert (facts["format"], facts["format_version"]) == ("Fitted", 3)
    assert facts["bits_with_head"] == pytest.approx(4.5, abs=0.005)
    assert "where the bits went" in plot.read_text()


def test_merge_stores_fewer_ranks_and_mixes_formats(capsys, fitted, saved_mistral, tmp_path):
    planes, out = tmp_path / "planes", tmp_path / "out"
    effort.convert.convert(saved_mistral, planes, planes=True, quiet=True)
    take = "--take", "*.attention.*", planes
    succeeds(capsys, "merge", "--base", fitted, *take, "--ranks", 2, "--out", out)
    assert "MIXED: ok" in succeeds(capsys, "verify", out)
    stored, loaded = effort.load_matrix(out, NAME), effort.load_matrix(fitted, NAME, ranks=2)
    assert stored.tensors["depths"].max() == 4 < loaded.tensors["depths"].max()
    np.testing.assert_array_equal(reference.decode(stored), reference.decode(loaded))


def test_export_decodes_it(capsys, fitted, out):
    succeeds(capsys, "export", "--model", fitted, "--format", "hf", "--dtype", "f32", "--out", out)
    tensors = {k: v for path in out.glob("*.safetensors") for k, v in load_file(path).items()}
    for name, theirs in ((NAME, "model.layers.1.mlp.down_proj"), ("output", "lm_head")):
        want = reference.decode(effort.load_matrix(fitted, name))
        np.testing.assert_allclose(tensors[f"{theirs}.weight"], want, atol=1e-5)


def test_depths_that_disagree_with_the_index_are_refused_even_unchecked(fitted, out):
    shutil.copytree(fitted, out)
    depths = store.open_store(out).tensors[f"{NAME}.depths"]
    with depths.path.open("r+b") as file:
        file.seek(depths.offset)
        file.write(bytes([8] * depths.spec.nbytes))
    with pytest.raises(effort.EffortError, match="its depths are not"):
        effort.load(out, verify=False)
