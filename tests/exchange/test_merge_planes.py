"""Merges with Planes, whose head is a matrix where the other formats' is dense or tied."""

import json

import mlx.core as mx
import numpy as np
import pytest
import torch

import effort
from effort import store
from effort.convert import convert
from tests import models
from tests.exchange.test_merge_buckets import contents, merge
from tests.running import refuses, succeeds

TOKENS = [[1, 5, 9, 200, 31]]


@pytest.fixture(scope="module", params=[False, True], ids=["untied", "tied"])
def root(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("planes")
    source = models.save(root / "source", tie_word_embeddings=request.param)
    for name, flag, ranks in (("planes", "planes", None), ("two", "planes", 2), ("q8", "q8", None)):
        convert(source, root / name, ranks=ranks, quiet=True, **{flag: True})
    with torch.no_grad():
        model = models.build(tie_word_embeddings=request.param).float()
        np.save(root / "logits.npy", model(torch.tensor(TOKENS)).logits.numpy())
    return root


@pytest.mark.parametrize(
    ("base", "pattern", "other", "moved"),
    [
        ("q8", "*.feed_forward.*", "planes", "feed_forward"),
        ("planes", "*.attention.*", "q8", ".attention."),
        ("q8", "output*", "planes", "output."),
        ("planes", "output", "q8", "output."),
    ],
)
def test_the_result_holds_what_was_asked_for_and_runs(
    capsys, root, out, base, pattern, other, moved
):
    merge(capsys, root / base, out, "--take", pattern, root / other)
    expected = {name: t for name, t in contents(root / base).items() if moved not in name}
    expected |= {name: t for name, t in contents(root / other).items() if moved in name}
    assert contents(out) == expected
    succeeds(capsys, "verify", out)
    facts = json.loads(succeeds(capsys, "inspect", out, "--json"))
    assert facts["format_version"] == 2
    assert facts["format"] == ("Planes" if pattern == "output" else "MIXED")
    assert facts["head"]["format"] == ("Planes" if "output.planes" in expected else "dense")
    logits, want = np.array(effort.load(out)[0](mx.array(TOKENS))), np.load(root / "logits.npy")
    assert np.linalg.norm(logits - want) < 0.06 * np.linalg.norm(want)


def test_taking_everything_takes_the_head_too(capsys, root, tmp_path):
    for base, other, version in (("q8", "planes", 2), ("planes", "q8", 1)):
        merge(capsys, root / base, tmp_path / base, "--take", "*", root / other)
        assert contents(tmp_path / base) == contents(root / other)
        assert store.open_store(tmp_path / base).metadata["format_version"] == version


def test_ranks_make_a_smaller_folder_without_the_source(capsys, root, out):
    flags = "--base", root / "q8", "--ranks", 2, "--out", out
    assert "applies to Planes" in refuses(capsys, "merge", *flags)
    merge(capsys, root / "planes", out, "--ranks", 2)
    assert contents(out) == contents(root / "two")


def test_ranks_can_differ_between_matrices(capsys, root, out, tmp_path):
    merge(capsys, root / "two", out, "--take", "layers.1.*", root / "planes")
    formats = store.open_store(out).formats
    assert {slot.layer for slot, fmt in formats.items() if fmt.ranks == 4} == {1}
    succeeds(capsys, "inspect", out, "--plot", tmp_path / "plot.png")
