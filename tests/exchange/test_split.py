"""PowerInfer's table, read back by a parser that knows only the format."""

import itertools
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from effort.convert import convert
from tests import models
from tests.running import refuses, succeeds

LAYERS = 11  # so that activation_10.pt sorts before activation_2.pt by name
COUNTS = [0, 7, 3, 1, 2, 3, 4, 5, 6, 2, 1]


def parse(path):
    """Each layer's neurons on the GPU."""
    data, at, tensors = path.read_bytes(), 4, []

    def integers(count):
        nonlocal at
        at += 4 * count
        return [int.from_bytes(data[n : n + 4], "little") for n in range(at - 4 * count, at, 4)]

    version, count = integers(2)
    assert (data[:4], version) == (b"plgg", 1)
    for name in [b"gpu_idx", b"gpu_bucket"] * (count // 2):
        rank, length, kind, size = integers(4)
        start = (at + length + 31) // 32 * 32
        assert (rank, length, kind) == (1, len(name), 18)
        assert data[at:start] == name.ljust(start - at, b"\0")
        at = start
        tensors.append(integers(size))
    assert at == len(data)
    for flags, bucket in zip(tensors[::2], tensors[1::2], strict=True):
        assert set(flags) <= {0, 1}
        assert [n for n, flag in enumerate(flags) if flag] == bucket
    return tensors[1::2]


def profile(folder, rows):
    folder.mkdir(exist_ok=True)
    for layer, row in enumerate(rows):
        torch.save(torch.as_tensor(row), folder / f"activation_{layer}.pt")
    return "split", "--activations", folder, "--out", folder / "table.bin"


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


FORMS = {
    "inline": None,
    "json": json.dumps(COUNTS, indent=1).replace("\n", "\r\n").encode("utf-8-sig"),
    "pickle": pickle.dumps(COUNTS),
    "the solver's NumPy floats": pickle.dumps(list(np.array(COUNTS, np.float64))),
    "protocol 2": pickle.dumps(list(np.array(COUNTS, np.int32)), protocol=2),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_most_active_neurons_of_each_layer(form, tmp_path, capsys):
    rows = np.random.default_rng(0).integers(5, size=(LAYERS, 7)).tolist()
    counts = ",".join(map(str, COUNTS))
    if FORMS[form]:
        counts = tmp_path / "counts"
        counts.write_bytes(FORMS[form])
    said = succeeds(capsys, *profile(tmp_path, rows), "--counts", counts)
    expected = [
        sorted(sorted(range(7), key=lambda n: -row[n])[:count])
        for row, count in zip(rows, COUNTS, strict=True)
    ]
    assert parse(tmp_path / "table.bin") == expected
    share = sum(row[n] for row, kept in zip(rows, expected, strict=True) for n in kept)
    assert f"cover {share / np.sum(rows):.1%}" in said


def test_no_other_counts_cover_more_for_the_budget(tmp_path, capsys):
    config = {"model_type": "llama", "hidden_act": "relu", "hidden_size": 64}
    config |= {"intermediate_size": 5, "num_hidden_layers": 3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    rows = np.random.default_rng(1).random((3, 5)) * [[1], [4], [2]]
    command = *profile(tmp_path, rows), "--model", tmp_path, "--budget", "2.5KiB"
    succeeds(capsys, *command)
    chosen = parse(tmp_path / "table.bin")
    fit = 2560 // (3 * 64 * 2)
    assert sum(map(len, chosen)) == fit
    best = max(map(sum, itertools.combinations(rows.ravel(), fit)))
    assert sum(row[k].sum() for row, k in zip(rows, chosen, strict=True)) == pytest.approx(best)
    (tmp_path / "activation_2.pt").unlink()
    assert "2 layers with 10 neurons" in refuses(capsys, *command, "--force")


def test_pickles_run_no_code(tmp_path, capsys):
    command, trap = profile(tmp_path, [[1, 2]]), Trap(tmp_path / "ran")
    (tmp_path / "counts.pkl").write_bytes(pickle.dumps([trap]))
    assert "could run code" in refuses(capsys, *command, "--counts", tmp_path / "counts.pkl")
    torch.save(trap, tmp_path / "activation_0.pt")
    assert "could run code" in refuses(capsys, *command, "--counts", "1")
    assert not trap.path.exists()


@pytest.mark.parametrize(
    ("rows", "flags", "named"),
    [
        ([[1, 2]] * 2, ["--counts", "1"], "1 counts for 2 layers"),
        ([[1, 2]] * 2, ["--counts", "14336," * 80], "80 counts"),  # too long for a file's name
        ([[1, 2]] * 2, ["--counts", "1,3"], "layer 1 has 2 neurons"),
        ([[1, 2]] * 2, ["--counts", "1,-1"], "layer 1 needs a whole number"),
        ([[1, 2]] * 2, ["--counts", "1.5,1"], "1.5"),
        ([[1, 2]], ["--counts", "nowhere.json"], "nowhere.json"),
        ([[1, 2]], ["--budget", "4GiB"], "need --model"),
        ([[1, 2]], ["--budget", "4 or so"], "is a size such as"),
        ([[1, float("nan")]], ["--counts", "1"], "activation_0.pt holds a NaN"),
        ([[[1, 2], [3, 4]]], ["--counts", "1"], "one vector"),
        ([[0, 0]], ["--counts", "1"], "adds up to 0"),
        ([], ["--counts", "1"], "no activation_N.pt"),
    ],
)
def test_refusals(rows, flags, named, tmp_path, capsys):
    assert named in refuses(capsys, *profile(tmp_path, rows), *flags)
    assert not (tmp_path / "table.bin").exists()


def test_a_missing_layer_and_an_input_as_the_output(tmp_path, capsys):
    command = *profile(tmp_path, [[1, 2]] * 3), "--counts", "1,1,1"
    error = refuses(capsys, *command, "--out", tmp_path / "activation_1.pt", "--force")
    assert "one of the inputs" in error
    (tmp_path / "activation_1.pt").unlink()
    assert "activation_1.pt is missing" in refuses(capsys, *command)


@pytest.mark.parametrize(("folder", "agreeing"), [("source", 1.0), ("fp16", 0.9), ("planes", 0.9)])
def test_measured_activity_is_what_transformers_shows(folder, agreeing, made, tmp_path, capsys):
    path = tmp_path / folder if folder == "planes" else made / folder
    if folder == "planes":
        convert(made / "source", path, planes=True, quiet=True)
    (tmp_path / "text").write_text(models.TEXT)
    flags = "--text", tmp_path / "text", "--max-tokens", 600, "--counts", "20,30"
    said = succeeds(capsys, "split", "--model", path, *flags, "--out", tmp_path / "table")
    assert "measured 600 tokens" in said

    model, activity = models.build().float(), torch.zeros(2, 96)
    for row, layer in zip(activity, model.model.layers, strict=True):

        def record(_, inputs, row=row):
            sizes = inputs[0][0].abs()
            row += (sizes / sizes.sum(1, keepdim=True)).sum(0)

        layer.mlp.down_proj.register_forward_pre_hook(record)
    tokens = transformers.AutoTokenizer.from_pretrained(made / "source").encode(models.TEXT)
    with torch.no_grad():
        for window in (tokens[:512], tokens[512:600]):
            model(torch.tensor([window]))
    for row, chosen, count in zip(activity, parse(tmp_path / "table"), (20, 30), strict=True):
        assert len(set(chosen) & set(row.topk(count).indices.tolist())) >= agreeing * count


def test_ranks_reach_the_measurement(made, tmp_path, capsys):
    (tmp_path / "text").write_text(models.TEXT)
    command = "split", "--text", tmp_path / "text", "--max-tokens", 64, "--counts", "20,30"
    for name, flags in (("all", []), ("one", ["--ranks", 1])):
        succeeds(capsys, *command, "--model", made / "q8", *flags, "--out", tmp_path / name)
    assert parse(tmp_path / "all") != parse(tmp_path / "one")
    flags = "--model", made / "source", "--ranks", 1, "--out", tmp_path / "none"
    assert "is a checkpoint" in refuses(capsys, *command, *flags)


@pytest.mark.parametrize(
    ("kind", "named"), [("mixtral", "has experts"), ("gpt2", "a 'gpt2' model")]
)
def test_a_model_that_the_table_cannot_describe(kind, named, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    flags = "--model", tmp_path, "--budget", "4GiB"
    assert named in refuses(capsys, *profile(tmp_path, [[1]]), *flags)
