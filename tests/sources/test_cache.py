"""Cached models: where they lie, finding them by name, `effort list` and `effort remove`."""

import argparse
import io
import json
import shutil
import socket
import sys
import threading

import platformdirs
import pytest

from effort import store
from effort.cli import serve
from effort.io import files
from effort.io.progress import Progress
from effort.pipeline import caching
from effort.store import cache
from tests import models
from tests.running import refuses, run, succeeds


def keep(model):
    caching.runnable(str(model), None, Progress(quiet=True), backend="cpu")
    return cache.for_source(str(model))


def test_the_usual_place_is_the_platforms_cache(monkeypatch):
    monkeypatch.delenv("EFFORT_HOME")
    assert cache.models_folder().parent == platformdirs.user_cache_path("effort")


def test_every_command_finds_a_name_with_no_network(capsys, hub, waits, tmp_path, monkeypatch):
    keep("org/tiny")
    text = tmp_path / "text.txt"
    text.write_text(models.TEXT)
    evaluate = "evaluate", "--text", text, "--efforts", 1, "--mlx-bits", "", "--json"
    evaluate += "--windows", 1, "--window-tokens", 32
    hub.stop()
    found = json.loads(succeeds(capsys, *evaluate, "--model", "tiny"))  # against its own source
    assert 0 < found["results"][-1]["kl"] < 0.004

    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it went online"))
    shutil.rmtree(tmp_path / "hf")
    few = "--max-tokens", 2
    answer = succeeds(capsys, "run", "org/tiny", "Hi", *few)
    assert succeeds(capsys, "generate", "--model", "org/tiny", "--prompt", "Hi", *few) == answer
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n"))
    assert answer in succeeds(capsys, "chat", "--model", "tiny", *few)
    succeeds(capsys, *evaluate, "--model", "org/tiny", "--reference", hub.repositories["org/tiny"])
    serve.add_arguments(parser := argparse.ArgumentParser())
    assert serve.prepare(parser.parse_args(["--model", "org/tiny"]))[0].name == "org/tiny"
    assert "Planes: ok" in succeeds(capsys, "verify", "tiny")
    succeeds(capsys, "export", "--model", "tiny", "--format", "hf", "--out", tmp_path / "plain")


def test_only_a_cached_model_needs_no_reference(capsys, buckets):
    flags = "--model", buckets, "--text", buckets / "config.json"
    assert "--reference is needed" in refuses(capsys, "evaluate", *flags)


def test_the_list_has_names_sizes_and_bits(capsys, source, tmp_path, home):
    empty = run(capsys, "list")
    assert (empty.code, empty.out) == (0, "") and str(home) in empty.err
    first, twin = keep(source), keep(shutil.copytree(source, tmp_path / "other/source"))
    (home / "models/mine").mkdir()
    next(twin.buckets.glob("*.safetensors")).unlink()
    heading, one, two = (line.split() for line in succeeds(capsys, "list").splitlines())
    size = files.size_text(sum(map(len, models.snapshot(first.buckets).values())))
    assert heading == ["NAME", "SIZE", "BITS"] and one[:3] == ["source", *size.split()]
    assert 8 <= float(one[3]) < 11 and (two[0], two[3]) == ("source-2", "damaged")


def test_a_short_name_must_mean_one_model(capsys, hub, waits, source):
    hub.repositories["other/tiny"] = source
    keep("org/tiny"), keep("other/tiny")
    assert "org/tiny or other/tiny" in refuses(capsys, "remove", "tiny")
    assert "hf cache rm model/other/tiny" in succeeds(capsys, "remove", "other/tiny")
    assert [model.name for model in cache.every()] == ["org/tiny"]


def test_a_name_that_is_also_a_folder_here_is_not_removed(capsys, source, tmp_path, monkeypatch):
    a, b = (keep(shutil.copytree(source, tmp_path / name / "final")) for name in "ab")
    monkeypatch.chdir(tmp_path / "b")
    assert store.open_store("final").folder.path == b.buckets
    refusal = refuses(capsys, "remove", "final")
    assert a.source in refusal and b.source in refusal and cache.every() == [a, b]
    assert succeeds(capsys, "remove", "./final") == "removed final-2\n"
    assert "could be" in refuses(capsys, "remove", "final")
    monkeypatch.chdir(tmp_path / "a")
    assert succeeds(capsys, "remove", "final") == "removed final\n"


def test_serve_converts_what_run_would(source):
    serve.add_arguments(parser := argparse.ArgumentParser())
    serve.prepare(parser.parse_args(["--model", str(source)]))
    assert store.open_store("source").kind == "Planes"


def test_a_folder_of_two_formats_says_which_it_runs(capsys, buckets):
    flags = "--prompt", "Hi", "--max-tokens", 1
    said = run(capsys, "generate", "--model", buckets, *flags).err
    assert said.startswith("Q8 buckets") and "for the folder's FP16, give that index" in said
    said = run(capsys, "generate", "--model", buckets / store.index_name("FP16"), *flags).err
    assert said.startswith("FP16 buckets") and "the folder's" not in said


def test_remove_deletes_only_what_effort_wrote(capsys, source, home):
    before = models.snapshot(source)
    keep(source)
    succeeds(capsys, "remove", source)
    assert models.snapshot(source) == before and not list(home.glob("models/*"))

    model = keep(source)
    mine = [model.buckets / name for name in ("notes.txt", "chat_template.jinja")]
    for path in mine:
        path.write_text("mine")
    succeeds(capsys, "verify", "source", "--accept", "chat_template.jinja")
    result = run(capsys, "remove", "source")
    assert result.code == 0 and result.err.count("which effort did not write") == 2
    assert {path for path in home.rglob("*") if path.is_file()} == set(mine)


@pytest.mark.parametrize("name", ["", ".", "..", "*", "/", "models", "org/other"])
def test_remove_takes_no_other_name(capsys, source, home, monkeypatch, name):
    keep(source)
    before = set(home.rglob("*"))
    monkeypatch.chdir(home)
    assert "no model is cached as" in refuses(capsys, "remove", "source", name)
    assert set(home.rglob("*")) == before


def test_a_model_is_not_removed_while_it_is_converted(capsys, source):
    with files.locked(keep(source).folder):
        assert "another run is writing" in refuses(capsys, "remove", "source")


def test_a_lock_holds_when_its_folder_was_deleted_during_the_wait(tmp_path):
    folder, waiting = tmp_path / "model", threading.Event()
    inside, done = threading.Event(), threading.Event()

    def second():
        with files.locked(folder, waiting.set):
            inside.set()
            done.wait(30)

    with files.locked(folder):
        threading.Thread(target=second).start()
        assert waiting.wait(30)
        folder.rmdir()
    assert inside.wait(30)
    with pytest.raises(Exception, match="another run"), files.locked(folder):
        pass
    done.set()
