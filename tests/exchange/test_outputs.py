"""An output appears whole or not at all, and never in an input's place."""

import shutil
import tracemalloc
from pathlib import Path

import pytest

from effort import cli
from effort.convert import convert
from effort.exchange import streams
from effort.io.progress import Progress
from tests import models
from tests.running import refuses, run, succeeds

JOBS = {
    "gguf": ["export", "--format", "gguf", "--model"],
    "hf": ["export", "--format", "hf", "--model"],
    "merge": ["merge", "--base"],
}
every_job = pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def interrupt(*_):
    raise KeyboardInterrupt


@every_job
def test_an_existing_output_needs_force(job, made, tmp_path, capsys):
    command = *job, made / "q8", "--out", tmp_path / "out"
    assert succeeds(capsys, *command, "--quiet") == ""
    first = tree(tmp_path)
    assert "--force" in refuses(capsys, *command)
    succeeds(capsys, *job, made / "fp16", "--out", tmp_path / "out", "--force")
    assert tree(tmp_path) != first
    succeeds(capsys, *command, "--force")
    assert tree(tmp_path) == first


@every_job
@pytest.mark.parametrize("existing", [False, True])
def test_ctrl_c_changes_nothing(job, existing, made, tmp_path, capsys, monkeypatch):
    if existing:
        succeeds(capsys, *job, made / "fp16", "--out", tmp_path / "out")
    before = tree(tmp_path)
    monkeypatch.setattr(Progress, "layer", interrupt)
    assert run(capsys, *job, made / "q8", "--out", tmp_path / "out", "--force").code == 130
    assert tree(tmp_path) == before


@pytest.mark.parametrize("moves", [0, 3, 6])
def test_ctrl_c_while_files_move_ends_the_move(moves, made, tmp_path, capsys, monkeypatch):
    out = tmp_path / "out"
    succeeds(capsys, *JOBS["hf"], made / "q8", "--out", out)
    want, replace, seen = tree(tmp_path), Path.replace, []
    succeeds(capsys, *JOBS["hf"], made / "fp16", "--out", out, "--force")

    def failing(source, target):
        if target.parent == out:
            seen.append(source)
            if len(seen) == moves + 1:
                raise KeyboardInterrupt
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", failing)
    assert run(capsys, *JOBS["hf"], made / "q8", "--out", out, "--force").code == 130
    assert tree(tmp_path) == want


@every_job
def test_inputs_are_never_replaced(job, source, tmp_path, capsys):
    (tmp_path / "link").symlink_to(source / "model.safetensors" if "gguf" in job else source)
    before = tree(source)
    error = refuses(capsys, *job, source, "--out", tmp_path / "link", "--force")
    assert "one of the inputs" in error
    assert tree(source) == before


def test_force_spares_other_files_and_other_weights(made, source, capsys):
    assert "another kind" in refuses(
        capsys, *JOBS["merge"], made / "q8", "--out", source, "--force"
    )
    (source / "notes.md").write_text("mine")
    succeeds(capsys, *JOBS["hf"], made / "q8", "--out", source, "--force")
    assert (source / "notes.md").read_text() == "mine"
    assert not (source / "model.safetensors").exists()  # loaders would prefer it to the new shards


@every_job
def test_a_second_run_to_one_output_is_refused(job, made, tmp_path, capsys, monkeypatch):
    command, codes = [*job, str(made / "q8"), "--out", str(tmp_path / "out"), "--force"], []
    succeeds(capsys, *command)
    want = tree(tmp_path)
    monkeypatch.setattr(Progress, "layer", lambda *_: codes.append(cli.main(command)))
    first = run(capsys, *command)
    assert (first.code, set(codes)) == (0, {1}) and "another run is writing" in first.err
    assert tree(tmp_path) == want


def test_a_file_that_appears_meanwhile_is_not_replaced(made, tmp_path, capsys, monkeypatch):
    out = tmp_path / "m.gguf"
    monkeypatch.setattr(Progress, "layer", lambda *_: out.write_text("mine"))
    assert "--force" in refuses(capsys, *JOBS["gguf"], made / "q8", "--out", out)
    assert tree(tmp_path) == {out: b"mine"}


def test_what_a_killed_run_left_is_deleted(made, tmp_path, capsys):
    for name in (".m.gguf.00000000.tmp", ".m.gguf.lock"):
        (tmp_path / name).touch()
    succeeds(capsys, *JOBS["gguf"], made / "q8", "--out", tmp_path / "m.gguf")
    assert list(tmp_path.iterdir()) == [tmp_path / "m.gguf"]


@every_job
def test_too_little_disk(job, made, tmp_path, capsys, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "not enough disk space" in refuses(capsys, *job, made / "q8", "--out", tmp_path / "out")
    assert not tree(tmp_path)


@every_job
def test_a_damaged_shard_is_not_passed_on(job, made, tmp_path, capsys):
    shard = shutil.copytree(made / "q8", tmp_path / "q8") / "buckets-Q8-00002-of-00002.safetensors"
    data = bytearray(shard.read_bytes())
    data[-999] ^= 1
    shard.write_bytes(data)
    assert f"{shard} is damaged" in refuses(capsys, *job, shard.parent, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("target", "dtype", "value"),
    [("hf", "f16", 1e5), ("hf", "f32", "nan"), ("gguf", "f16", "-inf"), ("gguf", "q8_0", 1e8)],
)
def test_a_value_that_does_not_fit_is_named(target, dtype, value, source, tmp_path, capsys):
    name = "model.layers.1.mlp.up_proj.weight"
    models.edit_tensors(source, lambda tensors: tensors[name][3, 4].fill_(float(value)))
    flags = "--format", target, "--dtype", dtype, "--out", tmp_path / "out"
    assert name in refuses(capsys, "export", "--model", source, *flags)
    assert list(tmp_path.iterdir()) == [source]


@pytest.fixture(scope="module")
def many_experts(tmp_path_factory):
    root = tmp_path_factory.mktemp("experts")
    sizes = {"num_local_experts": 32, "intermediate_size": 1024, "num_hidden_layers": 1}
    convert(
        models.save(root / "source", "mixtral", **sizes), root / "buckets", fp16=True, quiet=True
    )
    return root / "buckets"


@every_job
def test_memory_stays_below_one_stack_of_experts(job, many_experts, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(streams, "PIECE_ELEMENTS", 1 << 14)
    succeeds(capsys, *job, many_experts, "--out", tmp_path / "imports done")
    tracemalloc.start()
    try:
        succeeds(capsys, *job, many_experts, "--out", tmp_path / "out")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 32 * 1024 * 64 * 2 / 2
