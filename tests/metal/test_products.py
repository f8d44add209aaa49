"""Products on Metal, beyond the conformance suite: shared launches, prompts and MLX's own."""

import mlx.core as mx
import numpy as np
import pytest

from effort import reference
from effort.backends.metal import products, rotated
from effort.backends.metal.compare import expect_close
from effort.backends.metal.encoder import MetalEncoder
from effort.backends.metal.multiplier import MetalMultiplier
from effort.backends.metal.selftest import SMALL, Case
from effort.backends.metal.shared import Shared
from effort.backends.metal.stock import StockMultiplier
from effort.formats import FP16, Q8, Fitted, Matrix, Planes
from tests import cases
from tests.metal.sweeps import sweep

pytestmark = pytest.mark.metal


@sweep("ranks", [1, 2, 3, 4], [1, 4])
def test_our_kernels_agree_with_mlx_s_quantized_matmul(ranks):
    """From the weights to the product, neither side uses the reference."""
    weights = cases.weights("heavy-tailed", (200, 96), "bf16")
    matrix = Matrix.whole(MetalEncoder().encode(weights, Planes(ranks)))
    ours, stock = (each.place([matrix]) for each in (MetalMultiplier(), StockMultiplier()))
    x = mx.array(np.random.default_rng(0).standard_t(3, (2, 96)).astype(np.float32))
    for effort in (0.2, 0.6, 1.0):
        (y, rows_read), (expected, rows) = ours(x, None, effort), stock(x, None, effort)
        assert rows_read.tolist() == rows.tolist()
        expect_close(y, np.array(expected), 1e-4)
    expect_close(expected, np.array(x) @ weights.astype(np.float32).T, 4.0 ** (1 - ranks))


@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize("fmt", [Planes(), Fitted()], ids=lambda fmt: fmt.name)
def test_the_stock_product_is_the_reference_s(fmt, routed):
    case = Case(fmt, (200, 75), vectors=4)
    case.x[1], case.x[2, 5:] = 0, 0
    for effort in (1e-6, 0.5, 1.0):
        case.run(StockMultiplier(), effort, routed, 2e-5)


@pytest.mark.parametrize("fmt", [Planes(), Fitted()], ids=lambda fmt: fmt.name)
def test_the_cutoff_is_exact_wherever_it_falls(fmt):
    """The kernel counts a window of bins at a time, so this sweeps it over their edges."""
    rng, matrix = np.random.default_rng(0), Case(fmt, (64, 300), vectors=1).matrices[0]
    spreads = np.repeat([0, 0.3, 3, 40], 12)[:, None]
    middles = np.tile([-90, -82, -78, -74, -20, -19, -18, 0, 4, 5, 50, 60], 4)[:, None]
    x = np.exp2((middles + spreads * rng.standard_normal((48, 300))).clip(-140, 100))
    x = x.astype(np.float32)
    for ranks, effort in ((4, 0.002), (4, 0.3), (4, 0.55), (4, 0.99), (2, 0.4)):
        first = matrix.first_ranks(ranks)
        _, rows_read = MetalMultiplier().place([first])(mx.array(x), None, effort)
        assert rows_read.tolist() == [reference.rows_read(first, v, effort) for v in x]


@pytest.mark.parametrize(("effort", "routed"), [(1.0, False), (0.5, False), (1.0, True)])
def test_a_vector_s_result_does_not_depend_on_its_company(effort, routed):
    case = Case(Fitted(), (1072, 300), vectors=11)
    product = MetalMultiplier().place(case.matrices)

    def results(count):
        experts = mx.array(case.experts[-count:]) if routed else None
        return np.array(product(mx.array(case.x[-count:]), experts, effort)[0])

    everyone = results(11)
    for count in (1, 2, 4, 5):
        np.testing.assert_array_equal(results(count), everyone[-count:])


def test_rows_that_are_not_chosen_take_no_part():
    case = Case(Planes(), vectors=1)
    matrix = case.matrices[0]
    expected = reference.bucket_mul(matrix, case.x[0], 0.5)
    skipped = np.ones(len(matrix.tensors["planes"]), bool)
    skipped[reference.select_rows(matrix, case.x[0], 0.5)] = False
    matrix.tensors["planes"][skipped] ^= 0xFF
    expect_close(MetalMultiplier().place([matrix])(mx.array(case.x), None, 0.5)[0], expected[None])


@pytest.mark.parametrize("fmt", [FP16(), Q8(), Planes(), Fitted()], ids=lambda fmt: fmt.name)
@sweep(
    ("vectors", "effort", "routed"),
    [(3, 0.5, True), (5, 1.0, True), (40, 1.0, True), (30, 0.6, False)],
    [(3, 0.5, True)],
)
def test_shared_launches_in_chunks(monkeypatch, fmt, vectors, effort, routed):
    monkeypatch.setattr(products, "MAX_RESULTS", (vectors - 1) * (16 + 144))
    siblings, metal = [Case(fmt, (n, 21), vectors) for n in (16, 144)], MetalMultiplier()
    together = metal.together([metal.place(case.matrices) for case in siblings])
    assert isinstance(together, Shared)
    experts = mx.array(siblings[0].experts) if routed else None
    for case, result in zip(
        siblings, together(mx.array(siblings[0].x), experts, effort), strict=True
    ):
        case.check(result, effort, routed)


@pytest.mark.parametrize(("other", "inputs"), [(Q8(), 21), (Planes(), 3)], ids=str)
def test_products_that_cannot_share_run_one_by_one(other, inputs):
    siblings = [Case(Planes(), (200, inputs), 1), Case(other, (16, inputs), 1)]
    metal = MetalMultiplier()
    together = metal.together([metal.place(case.matrices) for case in siblings])
    assert not isinstance(together, Shared)
    for case, result in zip(siblings, together(mx.array(siblings[0].x), None, 0.4), strict=True):
        case.check(result, 0.4, routed=False)


@pytest.mark.parametrize("fmt", [FP16(), Q8(), Planes(), Fitted()], ids=lambda fmt: fmt.name)
def test_a_prompt_over_several_bands_of_the_first_ranks(monkeypatch, fmt):
    monkeypatch.setattr(products, "DECODED_BYTES", 1)
    monkeypatch.setattr(rotated, "WIDENED_BYTES", 1)
    case = Case(fmt, SMALL, 33)
    case.matrices = [matrix.first_ranks(2) for matrix in case.matrices]
    for routed in (False, True):
        case.run(MetalMultiplier(), 1.0, routed, 2e-5)
