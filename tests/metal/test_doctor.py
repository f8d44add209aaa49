"""`effort doctor`."""

import functools
import re

import mlx.core as mx
import numpy as np
import pytest

from effort import store
from effort.backends.metal import kernel, selftest
from effort.cli import doctor
from effort.convert import convert
from effort.quality import model_speed, speed
from tests import models, running, tiny

pytestmark = pytest.mark.metal


def doctor_lines(capsys, monkeypatch, *arguments):
    monkeypatch.setattr(doctor, "SIDE", 64)
    monkeypatch.setattr(doctor, "COPIES", 1)
    monkeypatch.setattr(speed, "RUNS", 1)
    code, out, _ = running.run(capsys, "doctor", *arguments)
    assert f"mlx {mx.__version__}" in out
    checks = [line for line in out.splitlines() if re.match(r"  \w", line)]
    return code, out, {line[:28].strip(): line[28:] for line in checks}


@pytest.mark.slow
def test_doctor_names_the_faulty_kernel_and_gives_its_whole_report(plant, capsys, monkeypatch):
    monkeypatch.setattr(selftest, "sample", functools.partial(small_sample, selftest.sample))
    monkeypatch.setattr(selftest, "check_kernels", lambda fmt: None)
    unknown = " + ".join(f"unknown{n}" for n in range(4))
    plant("makeStats.metal", "ulong sum = 0;", f"ulong sum = {unknown};")
    code, out, lines = doctor_lines(capsys, monkeypatch)
    failed = [name for name, result in lines.items() if result.startswith("FAIL")]
    assert (code, failed) == (1, ["makeStats", "convert, metal (staged)"])
    assert all(re.search(rf"error: .*unknown{n}", out) for n in range(4))
    assert [name for name in kernel.names() if lines[name] != "pass"] == ["makeStats"]
    assert "Planes" in lines["convert, metal (fused)"] and "GB/s" in lines["multiply, metal"]
    timed = [f"Planes {share}, metal" for share in (1, 0.5, 0.25)]
    timed += [f"quantized_matmul, {bits} bits" for bits in (8, 4)]
    assert all(lines[name].endswith(" us") for name in timed)


def small_sample(sample, shape=(48, 9), dtype=np.float32):
    return sample(shape, dtype)


def test_doctor_without_metal(capsys, monkeypatch):
    monkeypatch.setattr(kernel, "has_device", lambda: False)
    code, _, lines = doctor_lines(capsys, monkeypatch)
    assert (code, list(lines)[:3]) == (0, ["convert, cpu", "convert, reference", "multiply, cpu"])
    assert [result.split()[-1] for result in lines.values()] == ["GB/s"] * 3 + ["us"] * 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    source = models.save(tmp_path_factory.mktemp("source"), num_hidden_layers=1)
    convert(source, source, planes=True, backend="reference", quiet=True)
    return source


@pytest.fixture
def model_lines(capsys, monkeypatch, folder):
    """Only the model's part of the report, with a short reply."""
    for name in ("_kernel_checks", "_backend_checks", "_matvec_checks"):
        monkeypatch.setattr(doctor, name, lambda *_: ())
    monkeypatch.setattr(selftest, "check_kernels", lambda fmt: None)  # test_guard.py runs it
    for name, value in (("RUNS", 1), ("REPLY_TOKENS", 1), ("PROMPT_TOKENS", 3)):
        monkeypatch.setattr(model_speed, name, value)
    return lambda *more: doctor_lines(capsys, monkeypatch, "--model", folder, *more)


def test_doctor_times_a_model_beside_mlx_lm(model_lines):
    code, _, lines = model_lines("--backend", "metal")
    assert (code, lines["route"][:7]) == (0, "Metal's")
    assert float(lines["KL from mlx-lm's graph"]) < 1e-4
    rates = r"prompt \d+, reply [\d.]+"
    assert all(re.fullmatch(rates, lines[f"reply effort {effort}"]) for effort in (1, 0.5))
    ratios = r"; at effort [\d.]+ ours are [\d.]+x and [\d.]+x"
    assert re.fullmatch(rates + 2 * ratios, lines["mlx-lm, 4 bits"])


@pytest.mark.slow
def test_doctor_finds_a_route_that_answers_wrongly(model_lines, plant):
    plant("inverseRotation.metal", "residual[start + at] + results[k]", "results[k]")
    code, _, lines = model_lines("--backend", "metal")
    assert (code, lines["KL from mlx-lm's graph"][:4]) == (1, "FAIL")


def test_doctor_with_a_model_and_no_metal(model_lines, monkeypatch):
    monkeypatch.setattr(kernel, "has_device", lambda: False)
    code, _, lines = model_lines("--backend", "reference")
    assert (code, lines["mlx-lm, 4 bits"][:9]) == (0, "not timed")
    assert "because" in lines["route"]
    code, _, lines = model_lines("--backend", "metal")
    assert (code, list(lines)) == (1, ["loading"])


def test_doctor_refuses_a_folder_without_buckets(capsys, tmp_path):
    assert str(tmp_path) in running.refuses(capsys, "doctor", "--model", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "qwen2", "qwen3", "ministral3", "granitemoe"])
def test_the_peer_has_the_model_s_shapes_in_4_bits(tmp_path, monkeypatch, family):
    config = tiny.config_of(family, 2, intermediate_size=128, num_key_value_heads=4)
    tiny.build(config).save_pretrained(tmp_path)
    models.save_tokenizer(tmp_path)
    convert(tmp_path, tmp_path, planes=True, backend="reference", quiet=True)
    opened = store.open_store(tmp_path)
    monkeypatch.setattr(model_speed, "DISTINCT_BYTES", 0)
    peer = model_speed.peer(opened.config)
    layers = [m for layer in peer.layers for m in layer.modules() if "scales" in m]
    assert {m.bits for m in layers} == {4}
    routers = 2 * 4 * 64 * (family in ("mixtral", "granitemoe"))
    ours = sum(np.prod(slot.shape) for slot in opened.formats if slot != opened.head)
    assert sum(8 * m.weight.size for m in layers) == ours + routers
    assert len({id(m.weight) for m in layers}) == len({m.weight.shape for m in layers})
    assert mx.isfinite(peer(mx.array([[3, 4]]))).all()
