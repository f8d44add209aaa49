"""`effort run`: what it converts, what it says first, and how it answers."""

import dataclasses
import io
import itertools
import json
import math
import os
import queue
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from effort import store
from effort.checkpoint import open_checkpoint
from effort.cli import session
from effort.io import files
from effort.io.folders import Folder
from effort.io.progress import Progress
from effort.pipeline import caching, sizes
from effort.runtime import memory
from effort.store import cache
from tests import models, scripts
from tests.converting.helpers import flipped
from tests.running import refuses, run, succeeds
from tests.sources.make_samples import SAMPLES

ASK = "The fox", "--max-tokens", 3


def shards(name):
    return sorted(cache.named(name).buckets.glob("*.safetensors"))


def test_the_first_run_converts_and_the_next_only_answers(capsys, source, out):
    before = models.snapshot(source)
    first = run(capsys, "run", source, *ASK)
    assert first.code == 0 and "converting, once" in first.err and "roughly" in first.err
    assert "cached as source" in first.err and models.snapshot(source) == before

    succeeds(capsys, "convert", "--model", source, "--planes", "--out", out)
    assert models.snapshot(cache.named("source").buckets) == models.snapshot(out)
    assert first.out == succeeds(capsys, "generate", "--model", out, "--prompt", *ASK)
    for model in (source, "source", "SOURCE", out):
        again = run(capsys, "run", model, "--max-tokens", 3, "The fox")
        assert again.out == first.out and "converting" not in again.err
    assert [model.name for model in cache.every()] == ["source"]


def test_a_hub_name_says_its_download_and_its_time_first(capsys, hub, waits, monkeypatch):
    said = []

    class Downloads(list):
        def append(self, name):
            if name == "model.safetensors":
                said.append(capsys.readouterr().err)

    hub.downloads = Downloads()
    succeeds(capsys, "run", "org/tiny", *ASK)
    assert "kB from the Hub" in said[0] and "roughly" in said[0]
    assert cache.named("tiny") == cache.for_source("https://huggingface.co/Org/Tiny")
    succeeds(capsys, "run", "org/tiny", "--revision", "v1", *ASK)
    assert [model.name for model in cache.every()] == ["org/tiny", "org/tiny@v1"]


def test_a_gguf_file_answers_after_it_has_gone(capsys, tmp_path):
    file = shutil.copy(SAMPLES / "llama3.gguf", tmp_path / "my $model;.gguf")
    answer = succeeds(capsys, "run", file, *ASK)
    file.unlink()
    assert succeeds(capsys, "run", "my $model;", *ASK) == answer
    shards("my $model;")[0].unlink()
    assert "is gone" in refuses(capsys, "run", "my $model;", *ASK)


def test_standard_input_is_one_prompt_and_a_terminal_a_chat(capsys, source, monkeypatch):
    answer = succeeds(capsys, "run", source, "The fox\nand the dog", *ASK[1:])
    monkeypatch.setattr(sys, "stdin", io.StringIO("The fox\nand the dog"))
    assert succeeds(capsys, "run", source, *ASK[1:]) == answer
    monkeypatch.setattr(sys, "stdin", io.StringIO(" \n"))
    assert "the prompt is empty" in refuses(capsys, "run", source)

    typed = iter(["The fox\nand the dog", "/quit"])
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr("effort.cli.conversation._editor", lambda: lambda: next(typed))
    assert succeeds(capsys, "run", source, *ASK[1:]) == answer


def test_thoughts_stay_off_stdout(capsys, tmp_path):
    folder = models.save(tmp_path / "model", vocab_size=336)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(folder)
    said = tokenizer.encode("\n<think>?</think>!</s>")
    result = run(capsys, "run", scripts.follow(folder, dict(itertools.pairwise(said))), "Hi")
    assert result.out == "!\n" and "?" in result.err


@pytest.fixture(params=[["run"], ["generate", "--prompt"], ["chat", "--system-prompt"]])
def defaults(request, capsys, source, monkeypatch):
    """The settings of a reply whose model has this generation_config.json."""
    found = []

    def stop(self, *_, **__):
        found.append(self.defaults)
        raise SystemExit(0)

    def of(config, *flags):
        (source / "generation_config.json").write_text(json.dumps(config))
        monkeypatch.setattr(sys, "stdin", io.StringIO("Hi"))
        command, *flag = request.param
        model = ["--model", source] if flag else [source]
        result = run(capsys, command, *model, *flag, "Hi", *flags)
        return (found.pop() if found else None), result.err

    monkeypatch.setattr(session.Session, "settings", stop)
    return of


def test_it_samples_as_the_model_says_unless_a_flag_does(defaults):
    asked = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}
    settings, _ = defaults(asked)
    got = settings.sampling
    assert (got.temperature, got.top_p, got.top_k, got.repetition_penalty) == (0.6, 0.9, 50, 1.1)
    assert got.repetition_context_size > 10**6 and settings.max_tokens is None
    got = defaults(asked, "--temp", 0, "--top-k", 3)[0].sampling
    assert (got.temperature, got.top_p, got.top_k) == (0, 0.9, 3)
    settings, said = defaults({"temperature": 0.6, "num_beams": 4})
    assert settings.sampling.temperature == 0 and "num_beams, which effort does not follow" in said
    assert "top_p cannot be 'x': set --top-p" in defaults(asked | {"top_p": "x"})[1]


@pytest.fixture
def wide(tmp_path, monkeypatch):
    """A source, and a function that gives this machine room for so many bits of each weight."""
    shape = {"hidden_size": 128, "intermediate_size": 256, "max_position_embeddings": 512}
    source = models.save(tmp_path / "wide", **shape)
    config = open_checkpoint(Folder(source)).config
    model, beside = sizes.Sizes.of(config), memory.available() - sizes.memory_here(config, 512)
    monkeypatch.setattr(sizes, "FEWEST_TOKENS", 512)

    def room_for(bits):
        monkeypatch.setattr(memory, "available", lambda: beside + model.memory_at(bits))

    return source, room_for


def killed_at_the_end(capsys, monkeypatch, *arguments):
    with monkeypatch.context() as patch:
        patch.setattr("effort.io.commit.commit", lambda *_: sys.exit(130))
        result = run(capsys, "run", *arguments, *ASK)
    assert result.code == 130
    return result.err


def test_what_does_not_fit_is_fitted_once_or_refused(capsys, wide, monkeypatch):
    source, room_for = wide
    room_for(1.5)
    result = run(capsys, "run", source, *ASK)
    assert result.code == 1 and "the smallest fit" in result.err and not cache.every()
    assert "fitting it" not in result.err

    room_for(5)
    said = killed_at_the_end(capsys, monkeypatch, source)
    assert said.index("time: roughly") < said.index("layer 1/2")
    finished = {path: path.stat().st_ino for path in shards("wide")}
    entry = cache.named("wide")
    dataclasses.replace(entry, weights=1).save()  # as if the source had another shape then
    assert "--force throws it away" in refuses(capsys, "run", source, *ASK)
    entry.save()
    negate_head(source)
    assert "start again with --force" in run(capsys, "run", source, *ASK).err
    negate_head(source)

    result = run(capsys, "run", source, "--max-context", 64, *ASK)
    assert result.code == 0 and "--force starts again" in result.err
    assert len(finished) == 2 and finished == {path: path.stat().st_ino for path in shards("wide")}
    assert store.open_store("wide").kind == "Fitted"
    assert 4.8 <= float(succeeds(capsys, "list").split()[-1]) <= 5


def test_another_format_is_written_beside_the_model(capsys, wide, monkeypatch, home):
    source, room_for = wide
    succeeds(capsys, "run", source, *ASK)
    room_for(5)
    killed_at_the_end(capsys, monkeypatch, source, "--force")
    assert "Planes: ok" in succeeds(capsys, "verify", "wide")
    assert "layer 1/2" not in run(capsys, "run", source, "--force", *ASK).err
    assert succeeds(capsys, "verify", "wide").startswith("Fitted: ok")
    assert not list(home.rglob("*Planes*"))
    succeeds(capsys, "remove", "wide")
    assert not list(home.glob("models/*"))


def test_two_runs_at_once_convert_once(source):
    said = queue.Queue()
    progress = Progress(quiet=True)
    progress.say = said.put
    with ThreadPoolExecutor(2) as pool, files.locked(cache.for_source(source).folder):
        runs = [pool.submit(caching.runnable, str(source), None, progress) for _ in "ab"]
        assert all("waiting for another run" in said.get(timeout=60) for _ in runs)
    assert all(each.result() for each in runs)
    assert "".join(said.queue).count("converting, once") == 1


@pytest.mark.slow
def test_two_processes_at_once_both_answer(source):
    command = [sys.executable, "-m", "effort", "run", source, *map(str, ASK)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with files.locked(cache.for_source(source).folder):  # so that neither can be done too soon
        runs = [
            subprocess.Popen(command, env=os.environ | {"EFFORT_THREADS": "1"}, **pipes)
            for _ in range(2)
        ]
        assert all("waiting for another run" in each.stderr.readline() for each in runs)
    answers, logs = zip(*(each.communicate(timeout=120) for each in runs), strict=True)
    assert [each.returncode for each in runs] == [0, 0], logs
    assert answers[0] == answers[1] and "".join(logs).count("converting, once") == 1


def negate_head(source):
    models.edit_tensors(source, lambda tensors: tensors["lm_head.weight"].neg_())


def test_a_changed_source_is_converted_again(capsys, source):
    first = succeeds(capsys, "run", source, *ASK)
    negate_head(source)
    assert "older than its source" in run(capsys, "verify", "source").err
    assert succeeds(capsys, "generate", "--model", "source", "--prompt", *ASK) != first
    assert not run(capsys, "verify", "source").err


@pytest.mark.parametrize(
    ("added", "deleted", "is_stale"),
    [
        (["NOTES.md", "optimizer.pt", "export.gguf", "adapter_model.safetensors"], [], False),
        ([], ["model.safetensors"], False),
        (["export.gguf"], ["model.safetensors"], False),
        ([], ["chat_template.jinja"], True),
        (["additional_chat_templates/tool_use.jinja"], [], True),
    ],
)
def test_only_what_a_conversion_reads_makes_a_model_stale(capsys, source, added, deleted, is_stale):
    answer = succeeds(capsys, "run", source, *ASK)
    for name in added:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("text")
    for name in deleted:
        (source / name).unlink()
    result = run(capsys, "run", source, *ASK)
    assert result.code == 0 and ("converting" in result.err) == is_stale
    assert is_stale or (result.out == answer and "its source" not in result.err)


def test_a_record_that_lists_no_files_goes_by_their_times(capsys, source):
    answer = succeeds(capsys, "run", source, *ASK)
    entry = cache.named("source")
    old = {"name": "source", "source": entry.source, "revision": None, "stamp": "0123456789abcdef"}
    entry.record.write_text(json.dumps(old))
    assert "converting" not in run(capsys, "run", "source", *ASK).err
    negate_head(source)
    assert succeeds(capsys, "run", "source", *ASK) != answer


def test_a_model_runs_until_its_replacement_is_whole(capsys, source):
    answer = succeeds(capsys, "run", source, *ASK)
    negate_head(source)
    with files.locked(cache.named("source").folder):  # another run is converting it
        assert succeeds(capsys, "run", "source", *ASK) == answer
    broken = "model.layers.2.mlp.up_proj.weight"
    models.edit_tensors(source, lambda tensors: tensors[broken].fill_(math.nan))
    result = run(capsys, "run", "source", *ASK)
    assert result.out == answer and re.search("as it was before its source.*NaN", result.err)
    assert "unfinished" not in succeeds(capsys, "list")
    assert "Planes: ok" in succeeds(capsys, "verify", "source")
    assert "NaN" in run(capsys, "run", "source", "--force", *ASK).err.splitlines()[-1]


def test_damaged_or_purged_files_are_mended(capsys, source):
    answer = succeeds(capsys, "run", source, *ASK)
    before = models.snapshot(cache.named("source").buckets)
    shards("source")[1].unlink()
    assert succeeds(capsys, "run", "source", *ASK) == answer
    with flipped(shards("source")[2], -9):
        assert succeeds(capsys, "run", "source", *ASK) == answer
        assert models.snapshot(cache.named("source").buckets) == before


def test_an_interrupted_conversion_goes_on(capsys, source, monkeypatch):
    killed_at_the_end(capsys, monkeypatch, source)
    assert "unfinished" in succeeds(capsys, "list")
    assert "is unfinished" in refuses(capsys, "verify", "source")
    assert "kept 3 of 3 layers" in run(capsys, "run", "source", *ASK).err


def test_a_refused_source_leaves_nothing(capsys, source, home):
    assert "a name on the Hub is org/name" in refuses(capsys, "run", "llama3", *ASK)
    (source / "tokenizer.json").unlink()
    assert "has no tokenizer" in refuses(capsys, "run", source, *ASK)
    assert not list(home.glob("models/*"))
