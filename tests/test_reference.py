"""The reference against the format's own words, worked in plain Python."""

import hashlib
from fractions import Fraction

import numpy as np
import pytest

from effort import EffortError, reference
from effort.formats import FP16, Q8, Matrix, Planes
from tests import cases


def exact(bits):
    return Fraction(float(np.uint16(bits).view(np.float16)))


def test_fp16_matches_the_original_engine():
    tensors = reference.encode(cases.golden_weights(), FP16())
    sums = {name: hashlib.sha256(t.tobytes()).hexdigest() for name, t in tensors.items()}
    assert sums == cases.GOLDEN_SHA256


@pytest.mark.parametrize("kind", ["tied", "negative-zero", "random"])
def test_ranks_fall_by_magnitude_then_rise_by_position(kind):
    w = cases.weights(kind, (32, 3))
    stored = reference.encode(w, FP16())["buckets"].view(np.uint16)
    for i, b in np.ndindex(3, 2):
        bucket = w.view(np.uint16)[16 * b : 16 * b + 16, i].tolist()
        order = sorted((-(bits & 0x7FFF), p) for p, bits in enumerate(bucket))
        assert stored[i::3, b].tolist() == [bucket[p] & ~15 | p for _, p in order]


@pytest.mark.parametrize("kind", cases.KINDS)
def test_q8_codes_are_the_nearest_levels_and_outliers_the_largest(kind):
    w = cases.weights(kind, (80, 2))
    tensors = reference.encode(w, Q8())
    stats = tensors["bucket.stats"].view(np.uint16)
    for row, stored in enumerate(tensors["buckets"].tolist()):
        low, step = exact(stats[row, 0]), exact(stats[row, 1])
        outputs = [8 * b + byte % 8 for b, byte in enumerate(stored)]
        sizes = [exact(w.view(np.uint16)[o, row % 2] & 0x7FF8) for o in outputs]
        for byte, size in zip(stored, sizes, strict=True):
            misses = [abs(low + step * code - size) for code in range(16)]
            assert misses[byte >> 3 & 15] == min(misses)
        largest = sorted(zip((-size for size in sizes), outputs, strict=True))
        assert tensors["outliers"][row, 1::2].tolist() == [o for _, o in largest[:2]]
        assert tensors["bucket.stats"][row, 2] == np.float16(float(sum(sizes) / 10))


def test_slice_ranges_follow_the_percentiles():
    w = cases.weights("random", (800, 4), "bf16")
    tensors = reference.encode(w, Q8("slice"))
    sizes = (reference.to_half(w).view(np.uint16) & 0x7FF8).view(np.float16).astype(float)
    first_slice = sizes.reshape(100, 8, 4).max(axis=1)
    p1, p5, p95, p98 = (np.sort(first_slice, None)[p * 399 // 100] for p in (1, 5, 95, 98))
    assert tensors["sliceStats"][0].tolist() == [p5, np.float16((p95 - p5) / 16)]
    row = first_slice[:, 0]
    codes = ((row - p5) // tensors["sliceStats"][0, 1]).clip(0, 15)
    assert (tensors["buckets"][0] >> 3 & 15).tolist() == codes.tolist()
    columns = [*np.flatnonzero(row > p98), *np.flatnonzero(row < p1), *[0] * 8][:8]
    assert (tensors["outliers"][0, 1::2] // 8).tolist() == columns


def test_an_outlier_is_restored():
    w = cases.weights("random", (512, 8), "bf16")
    w[77, 3] = -40
    assert reference.decode(reference.encode(w, Q8()))[77, 3] == pytest.approx(-40, abs=0.02)


@pytest.mark.parametrize(
    ("shape", "probe", "at"),
    [((4112, 4096), 4095, (4095, 4095)), ((16, 4096), 258, (1, 3)), ((48, 100), 50, (2, 50))],
)
def test_probes(shape, probe, at):
    w = np.zeros(shape, np.float16)
    w[at] = 1
    assert np.flatnonzero(reference.ordered.get_probes(w)).tolist() == [probe]


@pytest.mark.parametrize("shape", [(24, 4), (0, 4), (16, 0), (65552, 1)])
def test_shapes_that_the_format_cannot_hold(shape):
    with pytest.raises(EffortError, match=f"{shape[0]} x {shape[1]}"):
        reference.encode(np.zeros(shape, np.float16), FP16())


@pytest.mark.parametrize("fmt", [FP16(), Q8()])
def test_effort_sets_the_share_of_rows_and_takes_the_best(fmt):
    matrix = Matrix.whole(reference.encode(cases.weights("random", (128, 300)), fmt))
    x = np.random.default_rng(1).normal(size=300).astype(np.float32)
    full = reference.bucket_mul(matrix, x, 1)
    np.testing.assert_allclose(full, reference.decode(matrix) @ x, atol=1e-5)
    scores = matrix.tensors["bucket.stats"][:, 3] * np.tile(abs(x), fmt.size)
    for effort in (0.1, 0.5, 0.9):
        rows = reference.select_rows(matrix, x, effort)
        assert effort <= len(rows) / len(scores) < effort + 0.015
        assert scores[rows].min() > np.delete(scores, rows).max()


def relative_error(weights, fmt):
    exact = weights.astype(np.float64)
    lost = reference.decode(reference.encode(weights, fmt)) - exact
    return np.linalg.norm(lost, axis=1) / np.linalg.norm(exact, axis=1)


@pytest.mark.parametrize(("ranks", "error"), [(1, 0.40), (2, 0.10), (3, 0.025), (4, 0.0062)])
def test_each_rank_of_planes_leaves_a_quarter_of_the_error(ranks, error):
    errors = relative_error(cases.weights("random", (256, 300)), Planes(ranks))
    assert errors.mean() == pytest.approx(error, rel=0.03)


def test_a_small_output_beside_large_ones_is_as_exact_as_they_are():
    sizes = np.geomspace(1e-2, 1e5, 64)[:, None]
    weights = (cases.weights("random", (64, 300)) * sizes).astype(np.float16)
    assert relative_error(weights, Planes()).max() < 0.008


def test_fewer_ranks_of_planes_are_the_first_rows_of_all():
    weights = cases.weights("heavy-tailed", (200, 30))
    first = Matrix.whole(reference.encode(weights, Planes())).first_ranks(2)
    cases.assert_same_bytes(reference.encode(weights, Planes(2)), first.tensors)


def test_planes_reads_the_share_asked_for_and_each_columns_ranks_in_order():
    matrix = Matrix.whole(reference.encode(cases.weights("random", (128, 900)), Planes()))
    x = np.random.default_rng(1).standard_t(4, 900).astype(np.float32)
    for effort in (0.1, 0.5, 0.9):
        read = np.zeros((4, 900), bool)
        read.ravel()[reference.select_rows(matrix, x, effort)] = True
        assert effort <= read.mean() < effort + 0.01
        depths = read.sum(axis=0)
        assert (read == (np.arange(4)[:, None] < depths)).all()
        assert (np.diff(depths[np.argsort(abs(x) * matrix.tensors["norms"])]) >= 0).all()
