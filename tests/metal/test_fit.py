"""A fit on the Metal route: its steps beside NumPy's, and its result beside the CPU's."""

import mlx.core as mx
import numpy as np
import pytest

from effort.backends.metal import selftest
from effort.backends.metal.checks import fitting as checks
from effort.backends.metal.guard import GuardedEncoder
from effort.backends.plain import ReferenceEncoder
from effort.convert import convert
from effort.errors import BackendError, NonFiniteError
from effort.quantize import divergence, fisher, ldlq
from effort.quantize.arithmetic import PlainArithmetic, arithmetic_for
from effort.quantize.codebooks.buckets import Buckets
from effort.quantize.hessian import Hessians
from effort.quantize.layers import Stages
from effort.quantize.metal import MetalArithmetic
from effort.quantize.weights import SourceMatrices
from tests import cases, models, tiny
from tests.families.defaults import SETTINGS
from tests.fitting.conftest import stopped_at
from tests.fitting.test_arithmetic import correlated
from tests.fitting.test_families import OTHERS, QUICK
from tests.fitting.test_groups import GGUF, MLX
from tests.metal.sweeps import sweep

pytestmark = pytest.mark.metal
PLAIN = PlainArithmetic()
FORMATS = ["buckets", "mlx", "gguf"]


@pytest.fixture
def untested(monkeypatch):
    """Other tests run the self-tests."""
    monkeypatch.setattr(selftest, "check_encoder", lambda *_: None)
    monkeypatch.setattr(checks, "CHECKS", {})


@pytest.mark.slow
@pytest.mark.parametrize(("codebook", "name", "width"), GGUF + MLX)
def test_the_coder_is_its_reference_in_every_grid(codebook, name, width):
    checks.check_groups(codebook.types(width)[name].grid)


@pytest.mark.parametrize(("experts", "width"), [(1, ldlq.RUN_COLUMNS + 70), (3, 24)])
def test_a_factor_and_its_feedback_are_numpys(experts, width):
    """With a token to cap, a silent input, sinks, and an expert that no token reaches."""
    x, order = correlated(2100, width), np.random.default_rng(0).permutation(width)
    x[:, 3], x[7] = 0, x[7] * 100
    found = []
    for arithmetic in (MetalArithmetic(), PLAIN):
        hessians = Hessians(arithmetic, experts, width, hidden_size=width)
        hessians.add(arithmetic.array(mx.array(x)), np.arange(len(x)) % min(experts, 2))
        found.append([hessians.factor(n, order, x[:2] / 4, 0.1) for n in range(experts)])
    for ours, twin in zip(*found, strict=True):
        np.testing.assert_allclose(ours.costs, twin.costs, rtol=1e-3)
        for start, end in ldlq.runs(width):
            at = slice(start, end), slice(start, width)
            got, want = np.asarray(ours.feedback[at]), np.triu(twin.feedback[at])
            assert np.linalg.norm(got - want) < 1e-3 * np.linalg.norm(want)

    def code(block):
        return ldlq.Coded(block.weights + block.carried / 2, None, (block.carried**2).sum())

    weights, rows = correlated(width, 64), slice(0, 64)
    lost = ldlq.ldlq(mx.array(weights), rows, ours, 16, code)[1]
    assert lost == pytest.approx(ldlq.ldlq(weights, rows, twin, 16, code)[1], rel=1e-3)


@pytest.mark.parametrize("dtype", cases.DTYPES)
def test_steps_on_weights_are_numpys(dtype):
    band, levels = cases.weights("random", (70, 50), dtype), np.linspace(1, 2, 70, dtype="f4")

    def steps(a):
        x, gradient = (a.array(mx.array(correlated(9, width))) for width in (50, 70))
        exact = *a.row_sizes(band), a.column_energies(band, levels), a.rotated(band, levels)
        return [*exact, a.transposed(band), a.hold(band)(x), a.hold_transposed(band)(gradient)]

    for n, (got, want) in enumerate(zip(steps(MetalArithmetic()), steps(PLAIN), strict=True)):
        tolerance = 2.0**-8 if n > 4 and band.itemsize == 4 else 1e-5  # fp32 is held as bf16
        assert np.linalg.norm(np.asarray(got) - want) < tolerance * np.linalg.norm(want)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_weights_that_are_not_finite_are_found(bad):
    band = np.ones((3, 9), np.float16)
    band[1, 4] = bad
    assert not MetalArithmetic().row_sizes(band)[1] < 65520
    with pytest.raises(NonFiniteError):
        MetalArithmetic().hold(band)


@sweep("family", QUICK + OTHERS, ["mixtral"])
def test_fisher_information_and_predictions_are_numpys(family, tmp_path):
    tiny.build(tiny.config_of(family, **SETTINGS.get(family, {}))).save_pretrained(tmp_path)
    source = divergence.open_model(tmp_path)
    windows, found = np.random.default_rng(0).integers(3, 320, (2, 40)), []
    for arithmetic in (MetalArithmetic(), PLAIN):
        stages, matrices = Stages(source, arithmetic.device), SourceMatrices(source, arithmetic)
        found.append(fisher.measure(stages, matrices, windows, stages.stacks, tmp_path, lambda: 0))
    assert found[0].keys() == found[1].keys()
    for stack, ours in found[0].items():
        twin = found[1][stack]
        # Experts get a token twice, and then rounding picks one of `estimated_costs`' directions.
        pairs = (ours.outputs, twin.outputs), (ours.inputs, twin.inputs)
        for got, want in pairs[: 1 if len(stack) > 1 else 2]:
            assert np.linalg.norm(got - want) < 1e-2 * np.linalg.norm(want)

    divergence.Judge(source, windows, tmp_path)  # its predictions are cached there
    assert divergence.Judge(source, windows, tmp_path, device=mx.gpu).verdict(source).kl < 1e-6


# K-quants need widths that 256 divides, and 640 is more than one run of columns.
WIDE = {"hidden_size": 256, "intermediate_size": 640, "head_dim": 64, "initializer_range": 0.04}
# A token whose route changes has a large KL, so a mixture's mean needs many more windows.
MODELS = {
    "dense": ("mistral", {"num_hidden_layers": 1, "intermediate_size": 320}, 4.5, 64),
    "deeper": ("llama", {"tie_word_embeddings": True}, 3.3, 64),
    "experts": ("mixtral", {"num_hidden_layers": 1, "intermediate_size": 256}, 5.5, 512),
}


@sweep(("family", "changes", "bits", "judged"), MODELS, ["dense"])
def test_a_fit_has_the_cpus_kl(untested, tmp_path, family, changes, bits, judged):
    source = models.save(tmp_path / "source", family, **WIDE | changes)
    options = {"format": FORMATS, "bits": bits, "calibration_tokens": 2048, "quiet": True}
    made = [convert(source, tmp_path / b, backend=b, **options) for b in ("metal", "cpu")]
    windows = np.random.default_rng(0).integers(3, 320, (judged, 64))
    opened = [divergence.open_model(path) for path in (source, *made[0], *made[1])]
    kls = np.reshape([v.kl for v in divergence.judge(opened[0], opened[1:], windows)], (2, -1))
    np.testing.assert_allclose(kls[0], kls[1], rtol=0.03)


def test_a_codebook_that_knows_only_numpy_is_fitted_on_the_cpu(rig, source, out, monkeypatch):
    monkeypatch.setattr(Buckets, "takes_mlx", False)
    assert convert(source, out, bits=4, calibration_tokens=256, backend="metal", quiet=True)
    assert not {"codeBuckets", "factorRows"} & {launch.name for launch in rig.launches}


@pytest.mark.slow
def test_a_stopped_fit_resumes_to_the_same_bytes(untested, tmp_path):
    source = models.save(tmp_path / "source", "mixtral", num_hidden_layers=3)
    options = {"format": ["buckets", "mlx"], "bits": 6, "calibration_tokens": 256, "quiet": True}
    with stopped_at(2):
        convert(source, tmp_path / "stopped", backend="metal", **options)
    made = [convert(source, tmp_path / n, backend="metal", **options) for n in ("stopped", "whole")]
    for one, other in zip(*made, strict=True):
        one, other = (path if path.is_dir() else path.parent for path in (one, other))
        assert models.snapshot(one) == models.snapshot(other)


FAULTS = {
    "bucket feedback": ("codeBuckets.metal", "fma(share, passed[i][1]", "fma(share, passed[i][0]"),
    "feedback across": ("codeBuckets.metal", "(left + lane) % 2u; m", "lane % 2u; m"),
    "subnormal scales": ("grid.h", "size < EF_SMALLEST_NORMAL ? subnormal", "size < 1024u ? 0.0f"),
    "the worst trial": ("coding.h", "simd_min(bits)", "simd_max(bits)"),
    "no damping": ("factorRows.metal", "? added[row] :", "? 0.0f :"),
    "no inverting": ("gatherBits.metal", "at % words] ^ flip", "at % words]"),
}


@sweep("fault", FAULTS, ["bucket feedback"])
def test_a_faulty_kernel_stops_a_fit_or_moves_it_to_the_cpu(plant, fault):
    plant(*fault)
    warnings = []
    encoder = GuardedEncoder("fused", ReferenceEncoder, warnings.append)
    assert arithmetic_for(encoder.name, encoder).name == "cpu"
    assert len(warnings) == 1 and "carrying on with the CPU" in warnings[0]
    with pytest.raises(BackendError, match="use --backend cpu"):
        arithmetic_for("metal (fused)")
