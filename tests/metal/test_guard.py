"""A faulty kernel never reaches a file or an answer: `auto` moves to the CPU, and `metal` stops."""

import functools
import os
import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest

import effort
from effort import backends, reference
from effort.backends.metal import kernel, selftest
from effort.backends.metal.guard import describe, guarded_encoder, guarded_multiplier
from effort.backends.metal.multiplier import MetalMultiplier
from effort.backends.metal.selftest import SMALL, Case
from effort.backends.metal.stock import StockMultiplier
from effort.backends.plain import ReferenceEncoder, ReferenceMultiplier
from effort.errors import BackendError, EffortError, NonFiniteError
from effort.formats import FP16, Q8, Fitted, Planes
from effort.runtime import matrices
from tests import cases, models, running
from tests.metal.sweeps import sweep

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
LATE_FIELD = ("encodePlanes.metal", STORE, STORE[:-1] + " ^ (inputs == 96u ? 1u : 0u);")
LATE_ALARM = ("rankBuckets.metal", "uint peak = 0u;", "uint peak = inputs == 96u ? 0x7C00u : 0u;")


@pytest.fixture
def on_a_mac(monkeypatch):
    monkeypatch.setattr(backends, "_wants_metal", lambda backend: backend in ("auto", "metal"))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return models.save(tmp_path_factory.mktemp("source"), num_hidden_layers=1)


def shards(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


@sweep("pipeline", backends.PIPELINES, ["fused"])
def test_sound_kernels_pass(pipeline):
    encoder = guarded_encoder(pipeline, ReferenceEncoder, pytest.fail)
    for fmt in (FP16(), Q8(), Q8("slice"), Q8("slice", 0), Planes(3)):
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


@sweep(
    ("fault", "report"),
    {"compile": (SYNTAX_ERROR, "nothing"), "tie": (WRONG_TIE_BREAK, r"buckets\[")},
    ["compile"],
)
def test_the_self_test_catches(plant, fault, report):
    plant(*fault)
    with pytest.raises(BackendError, match=report) as caught:
        guarded_encoder("fused", None, pytest.fail)
    assert "\n" not in str(caught.value)
    warnings = []
    assert guarded_encoder("fused", ReferenceEncoder, warnings.append).name == "reference"
    assert len(warnings) == 1 and "carrying on with the CPU" in warnings[0]


@sweep(
    ("fault", "fmt"),
    [
        *((LATE_BIT, fmt) for fmt in (FP16(), Q8(), Q8("slice"))),
        (LATE_FIELD, Planes()),
        (("findGains.metal", "max(gain, 1u)", "gain + (inputs == 96u ? 1u : 0u)"), Planes()),
        (LATE_ALARM, FP16()),
        (("getProbes.metal", "ushort(probe[0])", "ushort(count == 96u ? 0u : probe[0])"), FP16()),
        (("sliceRanges.metal", "ushort(p5)", "ushort(p1)"), Q8("slice")),
    ],
    [(LATE_FIELD, Planes())],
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


@pytest.mark.slow
def test_a_wrong_dense_tensor_is_caught(plant):
    plant("toHalf.metal", "ushort(loaded[k])", "ushort(count == 96u ? 0u : loaded[k])")
    with pytest.raises(BackendError, match="dense"):
        guarded_encoder("fused", None, pytest.fail).to_half(cases.weights("random", (96,)))


@sweep("fault", {"sound": None, "compile": SYNTAX_ERROR, "late": LATE_BIT}, ["compile"])
def test_convert_writes_the_right_files_or_none(
    on_a_mac, plant, checkpoint, tmp_path, capsys, fault
):
    def convert(backend):
        flags = "--fp16", "--q8", "--planes", "--backend", backend, "--out", tmp_path / backend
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


def test_a_sound_multiplier_passes_and_tests_each_format_once(monkeypatch):
    tested, check = [], selftest.check_kernels
    monkeypatch.setattr(selftest, "check_kernels", lambda fmt: (tested.append(fmt), check(fmt)))
    multiplier = guarded_multiplier(ReferenceMultiplier, pytest.fail, [Q8(), Q8("slice")])
    assert (multiplier.name, tested) == ("metal", [Q8()])
    for fmt in (Planes(2), Planes(), Fitted(), FP16()):
        Case(fmt, SMALL).run(multiplier, 0.3, routed=True)
    assert (multiplier.name, tested) == ("metal", [Q8(), Planes(), Fitted(), FP16()])


def test_bucket_mul_tests_itself_once(monkeypatch):
    tested = []
    monkeypatch.setattr(selftest, "check_kernels", tested.append)
    monkeypatch.setattr(matrices, "_multiplier", functools.cache(matrices._multiplier.__wrapped__))
    case = Case(Planes(), SMALL)
    for x in case.x:
        y = effort.bucket_mul(case.matrices[0], x, 0.5, backend="metal")
        np.testing.assert_allclose(y, reference.bucket_mul(case.matrices[0], x, 0.5), atol=1e-4)
    assert tested == [Planes()]


ORDERED_FAULTS = {
    "compile": ("sumParts.metal", "float sum = 0.0f;", "float sum = nothing;"),
    "rows": ("bucketMul.metal", ">= cutoff", "> cutoff"),
    "outliers": ("bucketMul.metal", "/ EF_TILE == tile", "/ EF_TILE == 0u"),
    "a later share": ("score.h", "share * EF_BINS + bin", "bin"),
    "a later turn": ("scoreRows.metal", "i += shares * EF_THREADS", "i += inputs"),
    "batch": ("batchMul.metal", "ushort(1u << r)", "ushort(1u)"),
    "prompt": ("decodeBuckets.metal", "t < ranks * pairs", "t < pairs"),
}
PLANES_FAULTS = {
    "compile": ("rotation.h", "low = 0.0f", "low = nothing"),
    "a later turn": ("choice.h", "first += EF_AT_ONCE * EF_THREADS", "first += stored"),
    "a later run": ("planesMul.metal", "first += simds * run", "first += stored"),
    "a later part": ("rotation.h", "part < parts; part", "part < 1u; part"),
    "the third matrix": ("planesMul.metal", "n0, n0 + n1);", "n0, n0);"),
    "one depth": ("planesMul.metal", "ef_add_columns<3u,", "ef_add_columns<9u - 8u,"),
    "half rows": ("packed.h", "bits << (word % 2u)", "bits << (1u - word % 2u)"),
    "a low cutoff": ("choice.h", "!enough && origin > 1u", "!enough && origin == 0u"),
    "a high cutoff": ("choice.h", "slot == EF_SLOTS - 1u", "slot == EF_SLOTS"),
    "eight vectors": ("columns.h", "fields >> share.skip", "fields"),
    "a long norm": ("input.h", "first += EF_AT_ONCE * EF_THREADS", "first += inputs"),
    "epsilon": ("input.h", "float(inputs), epsilon)", "float(inputs), 0.0f * epsilon)"),
    "one input for two experts": ("planesMul.metal", "1u) / fan * inputs", "1u) % fan * inputs"),
    "the second bias": ("inverseRotation.metal", "before + twin * outputs0 + at", "before + at"),
    "the residual": ("inverseRotation.metal", "residual[start + at]", "residual[at]"),
    "prompt": ("widenPlanes.metal", "- 128.0f", "- 127.0f"),
}


@sweep("fault", ORDERED_FAULTS, ["compile"])
def test_a_faulty_q8_product_gives_way_to_the_cpu(plant, fault):
    plant(*fault)
    warnings = []
    assert guarded_multiplier(ReferenceMultiplier, warnings.append, [Q8()]).name == "reference"
    assert len(warnings) == 1 and "carrying on with the CPU" in warnings[0]


@sweep("fault", PLANES_FAULTS, ["prompt"])
def test_a_faulty_fitted_product_gives_way_to_quantized_matmul(plant, fault):
    plant(*fault)
    warnings = []
    multiplier = guarded_multiplier(ReferenceMultiplier, warnings.append, [Fitted()])
    assert multiplier.name == StockMultiplier.name
    Case(Fitted(), SMALL).run(multiplier, 0.4, routed=True)
    assert len(warnings) == 1 and "carrying on with MLX's quantized_matmul" in warnings[0]


def test_the_last_resorts_of_planes(plant, monkeypatch):
    plant(*PLANES_FAULTS["compile"])
    with pytest.raises(BackendError, match=r"Metal back end failed.*use --backend cpu"):
        guarded_multiplier(None, pytest.fail).place(Case(Planes(), SMALL).matrices)
    monkeypatch.setattr(mx, "hadamard_transform", lambda x, scale: x)
    warnings = []
    assert guarded_multiplier(ReferenceMultiplier, warnings.append, [Planes()]).name == "reference"
    assert len(warnings) == 1


def test_the_self_test_survives_tf32(monkeypatch):
    def in_tf32(multiply):
        def cut(a):
            return (a.view(mx.uint32) >> 13 << 13).view(mx.float32) if a.dtype == mx.float32 else a

        return lambda a, b, *rest, **more: multiply(cut(a), cut(b), *rest, **more)

    for name in ("matmul", "gather_mm", "quantized_matmul", "gather_qmm"):
        monkeypatch.setattr(mx, name, in_tf32(getattr(mx, name)))
    with pytest.raises(BackendError, match="off by"):
        Case(Planes(), SMALL, selftest.PROMPT).run(MetalMultiplier(), 1.0, routed=False)
    selftest.check_kernels(Planes())
    selftest.check_stand_in(StockMultiplier(), Planes())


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


@pytest.mark.slow
def test_the_suite_passes_under_require_gpu_only_on_a_gpu(request):
    test = "tests/metal/test_stages.py::test_rounds_every_bf16_and_every_tie_between_halves"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", test]
    command += ["--confcutdir", "tests/metal"]
    env = os.environ | {"EFFORT_REQUIRE_GPU": "1"}
    done = subprocess.run(command, env=env, cwd=request.config.rootpath, capture_output=True)
    assert (b"1 passed" if mx.metal.is_available() else b"finds no Metal device") in done.stdout
