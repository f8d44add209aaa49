"""`verify` and `inspect`, and files that earlier releases wrote."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import effort
from effort import reference, store
from effort.convert import convert
from effort.quality import analysis
from tests import models
from tests.converting.helpers import flipped, index
from tests.running import refuses, succeeds

SAMPLE = Path(__file__).parents[1] / "samples" / "v1"


def test_verify_lists_errors_worst_first(capsys, source, out):
    convert(source, out, q8=True, quiet=True)
    models.edit_tensors(source, lambda t: t["model.layers.1.self_attn.v_proj.weight"].neg_())
    lines = succeeds(capsys, "verify", out, "--model", source).splitlines()[1:-1]
    errors = [float(line.split()[0]) for line in lines]
    assert len(errors) == 21 and errors == sorted(errors, reverse=True)
    assert lines[0].endswith("layers.1.attention.wv")
    assert errors[0] == pytest.approx(2, abs=0.01) and 0.001 < errors[1] < 0.03


@pytest.mark.parametrize("tied", [False, True])
def test_verify_measures_planes_with_its_head_by_rank(capsys, tmp_path, out, tied):
    source = models.save(tmp_path / "source", tie_word_embeddings=tied)
    convert(source, out, planes=True, quiet=True)
    for ranks, layers, head in ((4, 0.006, 0.006), (2, 0.1, 0.025)):
        lines = succeeds(capsys, "verify", out, "--model", source, "--ranks", ranks).splitlines()
        errors = {name: float(error) for error, name in map(str.split, lines[1:-1])}
        assert errors.pop("output") == pytest.approx(head, rel=0.2)
        assert list(errors.values()) == pytest.approx([layers] * 14, rel=0.2)
    assert "add --model" in refuses(capsys, "verify", out, "--ranks", 2)


def test_python_gets_what_the_commands_print(capsys, source, out):
    convert(source, out, fp16=True, q8=True, quiet=True)
    printed = json.loads(succeeds(capsys, "inspect", out, "--json", "--ranks", 2))
    assert effort.inspect(out, ranks=2) == printed
    q8, fp16 = effort.verify(out, source)
    assert (q8.format, fp16.format, q8.checksummed, q8.unchecked) == ("Q8", "FP16", 3, [])
    assert min(q8.errors.values()) < q8.error < max(q8.errors.values()) < 0.03
    (alone,) = effort.verify(out / store.index_name("FP16"))
    assert (alone.bytes, alone.errors, alone.error) == (fp16.bytes, {}, None)
    assert capsys.readouterr() == ("", "")
    with pytest.raises(effort.EffortError, match="ranks must be"):
        effort.inspect(out, ranks=-1)
    with flipped(next(out.glob("*FP16-*")), -9), pytest.raises(effort.EffortError, match="FP16-"):
        effort.verify(out)


def test_inspect_planes(capsys, source, out, tmp_path):
    def facts(folder, *flags):
        return json.loads(succeeds(capsys, "inspect", folder, "--json", *flags))

    convert(source, out, planes=True, quiet=True)
    convert(source, tmp_path / "two", planes=True, ranks=2, quiet=True)
    whole, two = facts(out, "--plot", tmp_path / "a.svg"), facts(tmp_path / "two")
    assert (whole["format"], whole["format_version"]) == ("Planes", 2)
    assert (whole["head"]["ranks"], two["head"]["ranks"]) == (4, 3)
    assert whole["bucketed_weights"] == 3 * 30720
    assert whole["bytes"]["dense"] == 2 * (320 * 64 + 7 * 64)  # the embeddings and the norms
    loaded = facts(out, "--ranks", 2)
    assert loaded["bits_per_weight"] == two["bits_per_weight"] < 0.6 * whole["bits_per_weight"]
    assert (loaded["head"], loaded["bytes"]["buckets"]) == (two["head"], two["bytes"]["buckets"])
    assert "output, Planes" in (tmp_path / "a.svg").read_text()
    sizes = analysis.magnitude_by_rank(store.open_store(out))["attention.wq, Planes"]
    assert np.divide(sizes[:-1], sizes[1:]) == pytest.approx([4, 4, 4])


def test_inspect(capsys, source, out, tmp_path):
    convert(source, out, fp16=True, q8=True, quiet=True)
    facts = json.loads(succeeds(capsys, "inspect", out, "--json", "--plot", tmp_path / "a.png"))
    assert (facts["format"], facts["model"]["layers"]) == ("Q8", 3)
    assert facts["bytes"]["files"] == sum(p.stat().st_size for p in out.glob("*Q8-*"))
    assert facts["bits_per_weight"] == round(8 * facts["bytes"]["buckets"] / (3 * 30720), 3)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert "FP16" in succeeds(capsys, "inspect", out / store.index_name("FP16"))
    assert "ends in" in refuses(capsys, "inspect", out, "--plot", tmp_path / "a.txt")


@pytest.mark.parametrize("flag", ["fp16", "q8", "planes"])
def test_estimated_errors_are_near_the_measured_ones(tmp_path, out, flag):
    source = models.save(tmp_path / "wide", hidden_size=256, intermediate_size=512)
    opened = store.open_store(convert(source, out, quiet=True, **{flag: True})[0])
    for ranks in (None, 2):
        measured = analysis.decoding_errors(opened, analysis.source_of(opened, str(source)), ranks)
        estimated = analysis.estimated_errors(opened, ranks)
        assert analysis.pooled(estimated) == pytest.approx(analysis.pooled(measured), rel=0.15)


def test_folders_that_cannot_be_read(capsys, source, out):
    assert "no bucket files" in refuses(capsys, "verify", source)
    (path,) = convert(source, out, q8=True, quiet=True)
    convert(source, out, layers=range(1), quiet=True)
    assert "Planes files" in refuses(capsys, "verify", out)
    models.edit_json(path, metadata=index(out)["metadata"] | {"format_version": 99})
    assert "upgrade" in refuses(capsys, "inspect", out)
    path.unlink()
    assert "incomplete" in refuses(capsys, "inspect", out)


def test_files_from_another_writer_need_only_what_the_format_fixes(capsys, source, out):
    (path,) = convert(source, out, q8=True, quiet=True)
    for shard in out.glob("*.safetensors"):
        save_file(load_file(shard), shard)
    models.edit_json(
        path, metadata={"format_version": 1, "config": index(out)["metadata"]["config"]}
    )
    assert "0 of 3 checksummed" in succeeds(capsys, "verify", out)


@pytest.mark.parametrize("kind", ["FP16", "Q8"])
def test_the_stored_sample_of_version_1_opens_whole(capsys, kind):
    path = SAMPLE / store.index_name(kind)
    assert "1 of 1 checksummed" in succeeds(capsys, "verify", path)
    want = load_file(SAMPLE / "model.safetensors")["model.layers.0.mlp.up_proj.weight"]
    got = reference.decode(effort.load_matrix(path, "layers.0.feed_forward.experts.0.w3"))
    assert np.linalg.norm(got - want) < 0.02 * np.linalg.norm(want.astype(np.float32))


def test_the_encoder_revision_stands_for_its_bytes(out):
    """If this fails on purpose, raise the format's revision and store another sample."""
    convert(SAMPLE, out, fp16=True, q8=True, quiet=True)
    for shard in SAMPLE.glob("buckets-*.safetensors"):
        assert (out / shard.name).read_bytes() == shard.read_bytes()
