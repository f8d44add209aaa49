"""Repositories as sources, served by a fake Hub on loopback."""

import os

import pytest

from effort.convert import PRESETS, convert
from effort.errors import EffortError
from tests import models
from tests.cases import assert_same_bytes
from tests.converting.fake_hub import COMMIT
from tests.converting.helpers import converted, index, python, stored


@pytest.fixture
def effort(hub, tmp_path):
    def run(*arguments, before="", **variables):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
        environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), **variables}
        environment |= {"NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        program = f"import sys, shutil; from effort import cli; {before}\nsys.exit(cli.main())"
        return python("-c", program, *arguments, env=environment, cwd=tmp_path)

    return run


def weights(names):
    return sorted(name for name in names if name.endswith((".safetensors", ".bin")))


CONVERT = "convert", "--q8", "--backend", "reference"


def test_only_what_is_needed_is_fetched_and_then_works_offline(hub, effort, source, tmp_path):
    for extra in ("consolidated.safetensors", "pytorch_model.bin", "params.json", "modeling.py"):
        (source / extra).write_text("not wanted")
    command = *CONVERT, "--model", "org/tiny", "--revision", "v1"
    plan = effort(*command, "--dry-run")
    assert "kB from the Hub" in plan.stdout and not weights(hub.downloads)

    assert effort(*command).returncode == 0
    assert weights(hub.downloads) == ["model.safetensors"] and "modeling.py" not in hub.downloads
    out = tmp_path / "models/tiny"
    assert_same_bytes(stored(out), converted(source, tmp_path / "local"))
    assert index(out)["metadata"]["source"] == {"repository": "org/tiny", "revision": COMMIT}
    assert weights(models.snapshot(out)) == weights(p.name for p in out.glob("buckets-*"))

    assert effort(*command, "--out", "offline", HF_HUB_OFFLINE="1").returncode == 0
    hub.stop()
    assert effort(*command, "--out", "unplugged").returncode == 0
    for folder in ("offline", "unplugged"):
        assert models.snapshot(tmp_path / folder) == models.snapshot(out)


def test_a_range_of_layers_fetches_only_its_shards(hub, effort, tmp_path):
    sharded = models.save(tmp_path / "sharded", saving={"max_shard_size": "30KB"})
    hub.repositories["org/sharded"] = sharded
    assert effort(*CONVERT, "--model", "org/sharded", "--layers", "1").returncode == 0
    assert 0 < len(weights(hub.downloads)) < len(weights(models.snapshot(sharded))) - 2


def test_the_preset_says_the_size_first(hub, effort, source, tmp_path):
    hub.repositories[PRESETS["mistral"]] = source
    said = effort(*CONVERT, "--mistral").stdout
    assert said.index("download: ") < said.index("layer 1/3")
    assert index(tmp_path / "models/mistral")["metadata"]["source"]["revision"] == COMMIT


def test_each_refusal_has_its_own_message_and_fetches_no_weights(hub, effort, source):
    def error(*flags, **options):
        result = effort(*CONVERT, *flags, **options)
        assert result.returncode == 1 and result.stderr.count("\n") == 1, result.stderr
        return result.stderr

    hub.repositories[PRESETS["mistral"]] = source
    hub.gated.add(PRESETS["mistral"])
    assert "is gated: accept its terms" in error("--mistral")
    assert "not found on the Hub" in error("--model", "org/other")
    assert "no such revision" in error("--model", "org/tiny", "--revision", "v9")
    # Room for the output, but not for the download as well.
    scarce = (
        "usage = shutil.disk_usage('.'); shutil.disk_usage = lambda _: usage._replace(free=4e5)"
    )
    assert "not enough disk space" in error("--model", "org/tiny", before=scarce)
    models.edit_tensors(source, lambda tensors: tensors.pop("model.norm.weight"))
    assert "no model.norm.weight" in error("--model", "org/tiny")
    assert not weights(hub.downloads)
    hub.repositories["org/planned"] = models.save(source.with_name("planned"))
    assert effort(*CONVERT, "--model", "org/planned", "--dry-run").returncode == 0
    hub.stop()
    assert "cannot reach the Hub" in error("--model", "org/unseen")
    assert "cannot reach the Hub" in error("--model", "org/planned")


def test_of_a_bucket_repository_only_one_format_is_fetched(hub, effort, source, out):
    convert(source, out, fp16=True, q8=True, quiet=True)
    hub.repositories["org/buckets"] = out
    result = effort("generate", "--model", "org/buckets", "--prompt", "The", "--max-tokens", "2")
    assert result.returncode == 0, result.stderr
    assert weights(hub.downloads) == weights(p.name for p in out.glob("*Q8*"))


STAGES = ["list", "HEAD", "header", "GET"]


@pytest.mark.parametrize("stage", STAGES)
def test_a_rate_limit_is_waited_out(hub, waits, out, stage):
    hub.failures[stage] = [(429, {"Retry_After": 30})] * 3
    assert convert("org/tiny", out, q8=True, quiet=True)
    assert waits and min(waits) >= 30


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    ("status", "headers", "cause"),
    [
        (402, {"X_Error_Code": "EgressLimitReached"}, "402.*download allowance"),
        (429, {}, "429.*too many requests"),
        (503, {}, "503.*try again later"),
        (403, {"X_Error_Message": "Access to this resource is disabled."}, "been disabled"),
    ],
)
def test_the_hubs_refusal_is_named(hub, waits, out, stage, status, headers, cause):
    hub.failures[stage] = [(status, headers)] * 20
    with pytest.raises(EffortError, match=cause):
        convert("org/tiny", out, q8=True, quiet=True)


def test_a_login_page_in_the_hubs_place(hub, waits, out):
    hub.failures["list"] = [(200, {})]
    with pytest.raises(EffortError, match="cannot reach the Hub"):
        convert("org/tiny", out, q8=True, quiet=True)


@pytest.mark.parametrize("kind", [RuntimeError, ConnectionError, PermissionError])
def test_a_failed_transfer_is_named(hub, waits, out, monkeypatch, kind):
    """These are the types that hf_xet raises."""
    from huggingface_hub import file_download

    transfer = file_download.http_get

    def failing(url, *arguments, **options):
        if url.endswith(".safetensors"):
            raise kind("CAS service error\nin detail")
        transfer(url, *arguments, **options)

    monkeypatch.setattr(file_download, "http_get", failing)
    with pytest.raises(EffortError, match=r"model.safetensors.*\(CAS service error\).*DISABLE_XET"):
        convert("org/tiny", out, q8=True, quiet=True)
