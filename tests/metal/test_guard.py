"""A faulty kernel never reaches a file or an answer: `auto` moves to the CPU, and `metal` stops."""

import os
import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest

from effort import backends, reference
from effort.backends.metal import kernel
from effort.backends.metal.guard import describe, guarded_encoder, guarded_multiplier
from effort.backends.plain import ReferenceEncoder, ReferenceMultiplier
from effort.cli import doctor
from effort.errors import BackendError, EffortError, NonFiniteError
from effort.formats import FP16, Q8
from tests import cases, models, running

pytestmark = pytest.mark.metal

STORE = "= tile[line * pitch + lane];"
SYNTAX_ERROR = ("rankBuckets.metal", "ulong sum = 0;", "ulong sum = nothing;")
WRONG_TIE_BREAK = (
    "network.h",
    "max(keys[a], keys[b]);\n  keys[b] = min(keys[a], keys[b]);",
    "max(keys[a] ^ 30u, keys[b] ^ 30u) ^ 30u;\n  keys[b] ^= keys[a] ^ larger;",
)
# The self-test has no matrix of 96 columns, so only the check of each matrix can see these.
LATE_BIT = ("rankBuckets.metal", STORE, STORE[:-1] + " ^ (inputs == 96u ? 0x100u : 0u);")
LATE_ALARM = ("rankBuckets.metal", "uint peak = 0u;", "uint peak = inputs == 96u ? 0x7C00u : 0u;")


@pytest.fixture
def on_a_mac(monkeypatch):
    monkeypatch.setattr(backends, "_wants_metal", lambda backend: backend in ("auto", "metal"))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return models.save(tmp_path_factory.mktemp("source"), num_hidden_layers=1)


def shards(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


@pytest.mark.parametrize("pipeline", backends.PIPELINES)
def test_sound_kernels_pass(pipeline):
    encoder = guarded_encoder(pipeline, ReferenceEncoder, pytest.fail)
    for fmt in (*cases.FORMATS.values(), Q8("slice", 0)):
        weights = cases.weights("heavy-tailed", (80, 21), "bf16")
        cases.assert_same_bytes(encoder.encode(weights, fmt), reference.encode(weights, fmt))
    assert encoder.to_half(weights[:0]).shape == (0, 21)
    assert encoder.name == f"metal ({pipeline})"


def test_bad_input_is_not_blamed_on_the_gpu():
    encoder = guarded_encoder("fused", ReferenceEncoder, pytest.fail)
    weights = cases.weights("random", (32, 50))
    with pytest.raises(EffortError, match="multiple of 16"):
        encoder.encode(weights[:8], FP16())
    weights[20, 7] = np.nan
    with pytest.raises(NonFiniteError):
        encoder.encode(weights, FP16())
    with pytest.raises(NonFiniteError):
        encoder.to_half(weights)
    assert encoder.name == "metal (fused)"


@pytest.mark.parametrize(
    ("fault", "report"), [(SYNTAX_ERROR, "nothing"), (WRONG_TIE_BREAK, r"buckets\[")]
)
def test_the_self_test_catches(plant, fault, report):
    plant(*fault)
    with pytest.raises(BackendError, match=report) as caught:
        guarded_encoder("fused", None, pytest.fail)
    assert "\n" not in str(caught.value)
    warnings = []
    assert guarded_encoder("fused", ReferenceEncoder, warnings.append).name == "reference"
    assert len(warnings) == 1 and "carrying on with the CPU" in warnings[0]


@pytest.mark.parametrize(
    ("fault", "fmt"),
    [
        *((LATE_BIT, fmt) for fmt in cases.FORMATS.values()),
        (LATE_ALARM, FP16()),
        (("getProbes.metal", "ushort(probe[0])", "ushort(count == 96u ? 0u : probe[0])"), FP16()),
        (("sliceRanges.metal", "ushort(p5)", "ushort(p1)"), Q8("slice")),
    ],
)
def test_a_fault_after_the_self_test_is_caught_and_the_matrix_redone(plant, fault, fmt):
    plant(*fault)
    warnings = []
    encoder = guarded_encoder("fused", ReferenceEncoder, warnings.append)
    assert (encoder.name, warnings) == ("metal (fused)", [])
    weights = cases.weights("random", (64, 96))
    for _ in range(2):
        cases.assert_same_bytes(encoder.encode(weights, fmt), reference.encode(weights, fmt))
    assert (encoder.name, len(warnings)) == ("reference", 1)


def test_a_wrong_dense_tensor_is_caught(plant):
    plant("toHalf.metal", "ushort(loaded[k])", "ushort(count == 96u ? 0u : loaded[k])")
    with pytest.raises(BackendError, match="dense"):
        guarded_encoder("fused", None, pytest.fail).to_half(cases.weights("random", (96,)))


@pytest.mark.parametrize("fault", [None, SYNTAX_ERROR, LATE_BIT], ids=["sound", "compile", "late"])
def test_convert_writes_the_right_files_or_none(
    on_a_mac, plant, checkpoint, tmp_path, capsys, fault
):
    def convert(backend):
        flags = "--fp16", "--q8", "--backend", backend, "--out", tmp_path / backend
        return capsys, "convert", "--model", checkpoint, *flags

    if fault:
        plant(*fault)
    running.succeeds(*convert("reference"))
    auto = running.run(*convert("auto"))
    assert auto.code == 0
    assert shards(tmp_path / "auto") == shards(tmp_path / "reference") != {}
    assert auto.err.count("carrying on with the CPU") == bool(fault)
    assert ("cpu" if fault == SYNTAX_ERROR else "metal (fused)") in auto.out.splitlines()[0]
    if fault:
        assert "the Metal back end failed" in running.refuses(*convert("metal"))
        assert not list((tmp_path / "metal").glob("*index*"))


def test_a_sound_multiplier_passes():
    assert guarded_multiplier(ReferenceMultiplier, pytest.fail).name == "metal"


@pytest.mark.parametrize(
    "fault",
    [
        ("sumParts.metal", "float sum = 0.0f;", "float sum = nothing;"),
        ("bucketMul.metal", ">= cutoff", "> cutoff"),
        ("bucketMul.metal", "/ EF_TILE == tile", "/ EF_TILE == 0u"),
        ("batchMul.metal", "ushort(1u << r)", "ushort(1u)"),
    ],
    ids=["compile", "rows", "outliers", "batch"],
)
def test_a_faulty_multiplier_is_caught(plant, fault):
    plant(*fault)
    with pytest.raises(BackendError, match="Metal back end failed"):
        guarded_multiplier(None, pytest.fail)
    warnings = []
    assert guarded_multiplier(ReferenceMultiplier, warnings.append).name == "reference"
    assert len(warnings) == 1


def test_no_device(monkeypatch):
    monkeypatch.setattr(kernel, "has_device", lambda: False)
    with pytest.raises(BackendError, match="no Metal device"):
        backends.choose_encoder("metal", "fused", pytest.fail)
    with pytest.raises(BackendError, match="no Metal device"):
        backends.choose_multiplier("metal", pytest.fail)


def test_a_compile_report_becomes_one_line():
    report = "Unable to build metal library\nsource:3:1: warning: w\nsource:9:5: error: e\n  x\n"
    assert describe(RuntimeError(report)) == "Unable to build metal library: source:9:5: error: e"
    assert describe(MemoryError()) == "MemoryError"


def doctor_lines(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "SIDE", 64)
    monkeypatch.setattr(doctor, "PRODUCTS", 1)
    code, out, _ = running.run(capsys, "doctor")
    assert f"mlx {mx.__version__}" in out
    return code, {line[:28].strip(): line[28:] for line in out.splitlines() if line[:2] == "  "}


def test_doctor_names_the_faulty_kernel(plant, capsys, monkeypatch):
    plant("makeStats.metal", "column < n", "column + 1u < n")
    code, lines = doctor_lines(capsys, monkeypatch)
    failed = [name for name, result in lines.items() if result.startswith("FAIL")]
    assert (code, failed) == (1, ["makeStats", "convert, metal (staged)"])
    assert sum(result == "pass" for result in lines.values()) == len(kernel.names()) - 1
    assert "GB/s" in lines["convert, metal (fused)"] and "GB/s" in lines["multiply, metal"]


def test_doctor_without_metal(capsys, monkeypatch):
    monkeypatch.setattr(kernel, "has_device", lambda: False)
    code, lines = doctor_lines(capsys, monkeypatch)
    assert (code, list(lines)) == (0, ["convert, cpu", "convert, reference", "multiply, cpu"])
    assert all(result.endswith("GB/s") for result in lines.values())


def test_the_suite_passes_under_require_gpu_only_on_a_gpu(request):
    test = "tests/metal/test_stages.py::test_rounds_every_bf16_and_every_tie_between_halves"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", test]
    command += ["--confcutdir", "tests/metal"]
    env = os.environ | {"EFFORT_REQUIRE_GPU": "1"}
    done = subprocess.run(command, env=env, cwd=request.config.rootpath, capture_output=True)
    assert (b"1 passed" if mx.metal.is_available() else b"finds no Metal device") in done.stdout
