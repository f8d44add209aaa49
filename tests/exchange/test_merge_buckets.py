import shutil

import mlx_lm
import pytest

import effort
from effort import store
from effort.convert import convert
from tests import models
from tests.converting.helpers import unseal
from tests.running import refuses, succeeds


def contents(folder):
    return {n: (t.spec, t.read().tobytes()) for n, t in store.open_store(folder).tensors.items()}


def merge(capsys, base, out, *flags):
    return succeeds(capsys, "merge", "--base", base, "--out", out, *flags)


def test_q8_feed_forward_on_fp16_attention(made, tmp_path, capsys):
    said = merge(capsys, made / "fp16", tmp_path, "--take", "*.feed_forward.*", made / "q8")
    assert "its FP16 buckets" in said and "its Q8 buckets" in said
    expected = {n: t for n, t in contents(made / "fp16").items() if "feed_forward" not in n}
    expected |= {n: t for n, t in contents(made / "q8").items() if "feed_forward" in n}
    assert contents(tmp_path) == expected
    assert sorted(path.name for path in tmp_path.glob("buckets-*")) == [
        "buckets-MIXED-00001-of-00002.safetensors",
        "buckets-MIXED-00002-of-00002.safetensors",
        "buckets-MIXED.safetensors.index.json",
    ]
    assert "MIXED: ok" in succeeds(capsys, "verify", tmp_path)


def test_a_mixed_folder_generates_text(made, tmp_path, capsys):
    merge(capsys, made / "fp16", tmp_path / "mixed", "--take", "*.feed_forward.*", made / "q8")
    flags = "--format", "hf", "--dtype", "f32", "--out", tmp_path / "hf"
    succeeds(capsys, "export", "--model", tmp_path / "mixed", *flags)
    expected = mlx_lm.generate(*mlx_lm.load(str(tmp_path / "hf")), "The quick", max_tokens=8)
    assert expected
    assert mlx_lm.generate(*effort.load(tmp_path / "mixed"), "The quick", max_tokens=8) == expected


@pytest.mark.parametrize("pattern", ["layers.1.attention.wq", "layers.1.attention.wq.probes"])
def test_a_matrix_moves_whole(pattern, made, tmp_path, capsys):
    merge(capsys, made / "fp16", tmp_path, "--take", pattern, made / "q8")
    merged, q8 = (
        {name: t for name, t in contents(folder).items() if "layers.1.attention.wq" in name}
        for folder in (tmp_path, made / "q8")
    )
    assert merged == q8


def test_the_later_take_wins_and_one_format_is_not_mixed(made, tmp_path, capsys):
    takes = "--take", "*.w1.*", made / "fp16", "--take", "*", made / "q8"
    merge(capsys, made / "fp16", tmp_path, *takes)
    assert store.open_store(tmp_path).index_path.name == store.index_name("Q8")
    assert contents(tmp_path) == contents(made / "q8")


def test_only_dense_copies_can_be_dropped(made, tmp_path, capsys):
    error = refuses(capsys, "merge", "--base", made / "fp16", "--drop", "*.core", "--out", tmp_path)
    assert "cannot run without output.core" in error
    merge(capsys, made / "fp16", tmp_path, "--drop", "layers.*.core")
    gone = contents(made / "fp16").keys() - contents(tmp_path).keys()
    assert gone == {f"layers.{n}.attention.w{w}.core" for n in (0, 1) for w in "qkvo"}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"seed": 1}, "layer 0 was converted from other weights"),
        ({"num_hidden_layers": 3}, "num_hidden_layers is 2 and 3"),
        ({"family": "qwen2"}, "model_type"),
    ],
)
def test_different_models(changes, named, made, tmp_path, capsys):
    other = tmp_path / "other"
    convert(models.save(tmp_path / "source", **changes), other, fp16=True, quiet=True)
    merge(capsys, made / "fp16", tmp_path / "mixed", "--take", "*.w2.*", made / "q8")
    for base in (made / "fp16", tmp_path / "mixed"):
        flags = "--take", "*.w1.*", other, "--out", tmp_path / "out"
        error = refuses(capsys, "merge", "--base", base, *flags)
        assert "different models" in error and named in error


def test_a_layer_of_unknown_origin_gets_no_fingerprint(made, tmp_path, capsys):
    other = shutil.copytree(made / "q8", tmp_path / "other")
    for shard in other.glob("*.safetensors"):
        data = shard.read_bytes().replace(b'"source"', b'"unused"', 1)
        shard.write_bytes(data.replace(b'"checksum"', b'"not_used"', 1))
    index = store.read_index(unseal(other / store.index_name("Q8")))
    models.edit_json(other / store.index_name("Q8"), metadata=index["metadata"] | {"shards": {}})
    merge(capsys, made / "fp16", tmp_path / "out", "--take", "layers.1.*.w1", other)
    records = store.open_store(tmp_path / "out").metadata["shards"]
    assert ["source" in record for record in records.values()] == [True, False]


@pytest.mark.parametrize(
    ("pattern", "folder", "named"),
    [("*.mlp.*", "q8", "'*.mlp.*' matches no tensor"), ("*", "source", "convert that first")],
)
def test_refusals(pattern, folder, named, made, tmp_path, capsys):
    flags = "--take", pattern, made / folder, "--out", tmp_path / "out"
    assert named in refuses(capsys, "merge", "--base", made / "fp16", *flags)
