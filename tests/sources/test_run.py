"""`effort run`: what it converts, what it says first, and how it answers."""

import io
import itertools
import json
import os
import queue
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
from effort.pipeline import keeping, sizes
from effort.runtime import memory
from effort.store import kept
from tests import models, scripts
from tests.converting.helpers import flipped
from tests.running import refuses, run, succeeds
from tests.sources.make_samples import SAMPLES

ASK = "The fox", "--max-tokens", 3


def shards(name):
    return sorted(kept.named(name).buckets.glob("*.safetensors"))


def test_the_first_run_converts_and_the_next_only_answers(capsys, source, out):
    before = models.snapshot(source)
    first = run(capsys, "run", source, *ASK)
    assert first.code == 0 and "converting, once: roughly" in first.err
    assert "kept as source" in first.err and models.snapshot(source) == before

    succeeds(capsys, "convert", "--model", source, "--planes", "--out", out)
    assert models.snapshot(kept.named("source").buckets) == models.snapshot(out)
    assert first.out == succeeds(capsys, "generate", "--model", out, "--prompt", *ASK)
    for model in (source, "source", "SOURCE", out):
        again = run(capsys, "run", model, "--max-tokens", 3, "The fox")
        assert again.out == first.out and "converting" not in again.err
    assert [model.name for model in kept.every()] == ["source"]


def test_a_hub_name_says_its_download_and_its_time_first(capsys, hub, waits, monkeypatch):
    said = []

    class Downloads(list):
        def append(self, name):
            if name == "model.safetensors":
                said.append(capsys.readouterr().err)

    hub.downloads = Downloads()
    succeeds(capsys, "run", "org/tiny", *ASK)
    assert "kB from the Hub" in said[0] and "roughly" in said[0]
    assert kept.named("tiny") == kept.for_source("https://huggingface.co/Org/Tiny")
    succeeds(capsys, "run", "org/tiny", "--revision", "v1", *ASK)
    assert [model.name for model in kept.every()] == ["org/tiny", "org/tiny@v1"]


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


@pytest.fixture
def defaults(capsys, source, monkeypatch):
    """The settings of a run whose model has this generation_config.json."""
    found = []

    def stop(self, **changes):
        found.append(self.defaults)
        raise SystemExit(0)

    def of(config, *flags):
        (source / "generation_config.json").write_text(json.dumps(config))
        result = run(capsys, "run", source, "Hi", *flags)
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


def test_what_does_not_fit_is_fitted_or_refused(capsys, tmp_path, monkeypatch):
    source = models.save(tmp_path / "wide", hidden_size=128, intermediate_size=256)
    config = open_checkpoint(Folder(source)).config
    model, beside = sizes.Sizes.of(config), memory.available() - sizes.memory_here(config, 256)
    monkeypatch.setattr(sizes, "FEWEST_TOKENS", 512)

    monkeypatch.setattr(memory, "available", lambda: beside + model.memory_at(1.5))
    result = run(capsys, "run", source, *ASK)
    assert result.code == 1 and "the smallest fit" in result.err and not kept.every()
    assert "fitting it" not in result.err

    monkeypatch.setattr(memory, "available", lambda: beside + model.memory_at(5))
    result = run(capsys, "run", source, *ASK)
    assert result.code == 0 and result.err.index("time: roughly") < result.err.index("layer 1/2")
    assert store.open_store("wide").kind == "Fitted"
    assert 4.8 <= float(succeeds(capsys, "list").split()[-1]) <= 5


def test_two_runs_at_once_convert_once(source):
    said = queue.Queue()
    progress = Progress(quiet=True)
    progress.say = said.put
    with ThreadPoolExecutor(2) as pool, files.locked(kept.for_source(source).folder):
        runs = [
            pool.submit(keeping.prepare, str(source), None, "cpu", None, progress) for _ in "ab"
        ]
        assert all("waiting for another run" in said.get(timeout=60) for _ in runs)
    assert all(each.result() for each in runs)
    assert "".join(said.queue).count("converting, once") == 1


@pytest.mark.slow
def test_two_processes_at_once_both_answer(source):
    command = [sys.executable, "-m", "effort", "run", source, *map(str, ASK)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with files.locked(kept.for_source(source).folder):  # so that neither can be done too soon
        runs = [
            subprocess.Popen(command, env=os.environ | {"EFFORT_THREADS": "1"}, **pipes)
            for _ in range(2)
        ]
        assert all("waiting for another run" in each.stderr.readline() for each in runs)
    answers, logs = zip(*(each.communicate(timeout=120) for each in runs), strict=True)
    assert [each.returncode for each in runs] == [0, 0], logs
    assert answers[0] == answers[1] and "".join(logs).count("converting, once") == 1


def test_a_changed_source_is_converted_again(capsys, source):
    first = succeeds(capsys, "run", source, *ASK)
    models.edit_tensors(source, lambda tensors: tensors["lm_head.weight"].neg_())
    assert "older than its source" in refuses(capsys, "chat", "--model", "source")
    assert succeeds(capsys, "run", "source", *ASK) != first


def test_damaged_or_purged_files_are_mended(capsys, source):
    answer = succeeds(capsys, "run", source, *ASK)
    before = models.snapshot(kept.named("source").buckets)
    shards("source")[1].unlink()
    assert succeeds(capsys, "run", "source", *ASK) == answer
    with flipped(shards("source")[2], -9):
        assert succeeds(capsys, "run", "source", *ASK) == answer
        assert models.snapshot(kept.named("source").buckets) == before


def test_an_interrupted_conversion_goes_on(capsys, source, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("effort.pipeline.publish.publish", lambda *_: sys.exit(130))
        assert run(capsys, "run", source, *ASK).code == 130
    assert "unfinished" in succeeds(capsys, "list")
    assert "was not finished" in refuses(capsys, "chat", "--model", "source")
    assert "kept 3 of 3 layers" in run(capsys, "run", "source", *ASK).err


def test_a_refused_source_leaves_nothing(capsys, source, home):
    assert "a name on the Hub is org/name" in refuses(capsys, "run", "llama3", *ASK)
    (source / "tokenizer.json").unlink()
    assert "has no tokenizer" in refuses(capsys, "run", source, *ASK)
    assert not list(home.glob("models/*"))
