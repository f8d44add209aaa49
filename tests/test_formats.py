"""Formats as plug-ins, and what each refuses."""

import json
import subprocess
import sys
from dataclasses import dataclass

import mlx.core as mx
import numpy as np
import pytest

import effort
from effort import EffortError, reference, store
from effort.convert import convert, convert_to
from effort.formats import FP16, Q8, Format, Planes, register, registry, selection
from effort.io.arrays import F16, Spec
from effort.io.progress import Progress
from effort.runtime import loading
from tests import cases
from tests.running import refuses, succeeds


@dataclass(frozen=True)
class Toy(Format):
    """Rank 0 is each weight rounded to a grid, and rank 1 what that left."""

    name = "Toy"
    version = 4
    revision = 1
    size = 1
    all_ranks = 2
    row_parts = ("rows",)

    grid: int = 64

    def specs(self, outputs, inputs):
        return {"rows": Spec(F16, (2 * inputs, outputs))}


def encode_toy(halves, fmt):
    coarse = np.round(halves.T * fmt.grid) / fmt.grid
    return {"rows": np.concatenate([coarse, halves.T - coarse])}


TOY = reference.Codec(
    encode_toy,
    lambda matrix, rows: matrix.tensors["rows"][rows].astype(np.float32),
    lambda matrix, x: selection.bins(np.concatenate([x, x / 64])[: matrix.ranks * len(x)]),
)


@pytest.fixture
def toy():
    register(Toy)
    reference.CODECS.entries[Toy] = TOY
    yield Toy(32)
    del registry.FORMATS["Toy"], reference.CODECS.entries[Toy]


def test_a_format_registered_from_outside_converts_verifies_and_runs(capsys, source, out, toy):
    (index,) = convert_to([toy], source, out, Progress(quiet=True), "reference")
    assert index.name == "buckets-Toy.safetensors.index.json"
    assert "Toy: ok" in succeeds(capsys, "verify", out)
    assert effort.load_matrix(out, "layers.0.attention.wq").format == toy

    tokens = mx.array([[1, 5, 9, 2]])
    model, _ = effort.load(out, backend="reference")
    want = np.array(loading.load_dense(source)[0](tokens))
    np.testing.assert_allclose(np.array(model(tokens)), want, atol=2e-3)
    model.effort = 0.5
    assert 2e-3 < np.abs(np.array(model(tokens)) - want).max() < np.abs(want).max()

    with pytest.raises(EffortError, match="CPU back end does not know the format Toy"):
        effort.load(out, backend="cpu")
    with pytest.raises(EffortError, match="CPU back end does not know the format Toy"):
        convert_to([toy], source, out.with_name("other"), Progress(quiet=True), "cpu")


def test_a_folder_of_a_later_format_asks_for_an_upgrade(capsys, source, out, toy, monkeypatch):
    convert_to([toy], source, out, Progress(quiet=True), "reference")
    with monkeypatch.context() as patch:
        patch.delitem(registry.FORMATS, "Toy")
        assert "upgrade" in refuses(capsys, "verify", out / store.index_name("Toy"))


def test_each_format_has_its_own_version_and_revision(source, out, monkeypatch):
    indexes = convert(source, out, fp16=True, q8=True, planes=True, quiet=True)
    metadata = [json.loads(path.read_text())["metadata"] for path in indexes]
    assert [each["format_version"] for each in metadata] == [1, 1, 2]
    declared = metadata[2]["matrices"]["layers.1.attention.wo"]
    assert declared == {"format": "Planes", "ranks": 4, "shape": [64, 64]}

    before = {path: path.stat().st_ino for path in out.glob("buckets-*")}
    monkeypatch.setattr(Planes, "revision", 2)
    convert(source, out, fp16=True, q8=True, quiet=True)
    assert before == {path: path.stat().st_ino for path in out.glob("buckets-*")}


@pytest.mark.parametrize("value", [2.0, True, "2", -1, 9])
def test_counts_are_whole_numbers(value):
    for make in (lambda: Q8(outliers=value), lambda: Planes(ranks=value)):
        with pytest.raises(EffortError, match="whole number"):
            make()


@pytest.mark.parametrize("fmt", [FP16(), Q8(), Q8("slice"), Planes()], ids=repr)
def test_a_dict_of_the_first_ranks_decodes_as_its_matrix(fmt):
    tensors = reference.encode(cases.weights("random", (80, 48)), fmt)
    cut = effort.formats.Matrix.whole(tensors).first_ranks(2)
    np.testing.assert_array_equal(reference.decode(dict(cut.tensors)), reference.decode(cut))
    assert reference.decode(cut.tensors).shape == (80, 48)


@pytest.mark.parametrize("fmt", [FP16(), Q8()], ids=repr)
@pytest.mark.parametrize("kind", ["random", "narrow", "subnormal"])
def test_a_wide_dict_that_cannot_tell_its_inputs_is_refused(fmt, kind):
    whole = effort.formats.Matrix.whole(reference.encode(cases.weights(kind, (16, 8192)), fmt))
    assert whole.inputs == 8192
    for ranks in (1, fmt.size // 2) if kind == "random" else (1,):
        with pytest.raises(EffortError, match="only some ranks"):
            reference.decode(whole.first_ranks(ranks).tensors)


def test_tensors_of_an_unknown_type_or_shape_are_refused():
    tensors = reference.encode(cases.weights("random", (32, 8)), FP16())
    with pytest.raises(EffortError, match=r"no format has .*float32"):
        reference.decode(tensors | {"buckets": tensors["buckets"].astype(np.float32)})
    tensors = reference.encode(cases.weights("random", (200, 8)), Planes())
    with pytest.raises(EffortError, match="scales is uint8"):
        effort.bucket_mul(tensors | {"scales": tensors["scales"][:, :2]}, np.ones(8))


def test_the_documented_modules_come_with_the_package_and_only_when_used():
    script = "import sys, effort; assert 'numpy' not in sys.modules; "
    script += "effort.reference.encode, effort.formats.Planes"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("ranks", "of_head"), [(1, 3), (2, 3), (3, 4), (4, 4)])
def test_the_head_keeps_a_rank_more_whether_stored_or_loaded(source, tmp_path, ranks, of_head):
    (whole,) = convert(source, tmp_path / "whole", planes=True, quiet=True)
    (cut,) = convert(source, tmp_path / "cut", planes=True, ranks=ranks, quiet=True)
    for name, count in (("output", of_head), ("layers.2.attention.wo", ranks)):
        stored = effort.load_matrix(cut, name)
        assert stored.ranks == count
        cases.assert_same_bytes(stored.tensors, effort.load_matrix(whole, name, ranks).tensors)
