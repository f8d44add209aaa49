"""MLX's and GGUF's codebooks: the kernel beside its reference, and packing by their runtimes."""

from functools import partial
from types import SimpleNamespace

import gguf
import mlx.core as mx
import numpy as np
import pytest

from effort.quantize.arithmetic import CpuArithmetic, PlainArithmetic
from effort.quantize.codebooks.affine import Affine
from effort.quantize.codebooks.k_quants import KQuants
from effort.quantize.hessian import Hessians
from effort.quantize.ldlq import ldlq, nested_order
from tests.fitting.test_arithmetic import correlated

CPU, PLAIN = CpuArithmetic(), PlainArithmetic()
GGUF = [(KQuants(), name, width) for width in (512, 288) for name in KQuants().types(width)]
MLX = [(Affine(bf16=n % 2 == 0), name, 384) for n, name in enumerate(Affine(True).types(384))]
each_type = pytest.mark.parametrize(
    ("codebook", "name", "width"), GGUF + MLX, ids=[name for _, name, _ in GGUF + MLX]
)


def fitted(codebook, name, weights, x, arithmetic=CPU, feedback=True, factored_by=None):
    """The weights as the format's own runtime decodes them, and the loss that the coder claims."""
    hessians = Hessians(factored_by or arithmetic, 1, x.shape[1], 0)
    hessians.add(x, np.zeros(len(x), int))
    factor = hessians.factor(0, nested_order(hessians.squares(0)))
    matrix = SimpleNamespace(slot=SimpleNamespace(shape=weights.shape), arithmetic=arithmetic)
    choice, rows = np.array([list(codebook.types(x.shape[1])).index(name)]), slice(0, len(weights))
    used = factor if feedback else factor._replace(feedback=None)
    code = partial(codebook.code, matrix, choice)
    fields, claimed = ldlq(arithmetic.transposed(weights), rows, used, codebook.block, code)
    packed = {}
    codebook.join(matrix, packed, codebook.pack(matrix, choice, rows, fields, factor.order), rows)
    assert sum(part.nbytes for part in packed.values()) == codebook.prices(matrix.slot)[name]
    decoded = decode(codebook, name, packed)
    missed = np.triu(np.array(factor.feedback)) @ (weights - decoded).T[factor.order]
    return decoded, float(claimed), factor.costs @ np.square(missed).sum(axis=1)


def decode(codebook, name, packed):
    if isinstance(codebook, KQuants):
        return gguf.dequantize(packed["blocks"], gguf.GGMLQuantizationType[name])
    kind = mx.bfloat16 if codebook.bf16 else mx.float16
    floats = (mx.array(packed[part].view("u2")).view(kind) for part in ("scales", "biases"))
    given = mx.array(packed["weight"].view("u4")), *(each.astype(mx.float32) for each in floats)
    return np.array(mx.dequantize(*given, group_size=int(name[3:]), bits=int(name[1])))


def random_weights(width, outputs=70):
    weights = np.random.default_rng(1).standard_t(8, (outputs, width)).astype("f4") * 0.02
    weights[3], weights[4], weights[5, :32] = 0, np.abs(weights[4]) + 0.01, 0.03
    return weights


@each_type
def test_a_runtime_decodes_what_was_coded_and_feedback_helps(codebook, name, width):
    weights, x = random_weights(width), correlated(2048, width)
    decoded, claimed, loss = fitted(codebook, name, weights, x)
    assert loss == pytest.approx(claimed, rel=1e-3) and not decoded[3].any()
    assert loss < 0.7 * fitted(codebook, name, weights, x, feedback=False)[2]


@pytest.mark.parametrize(("codebook", "name", "width"), [*GGUF[:5], *GGUF[7:10], *MLX[7:9]])
def test_the_kernel_is_its_reference(codebook, name, width):
    """A rounding error may settle a near tie between trials the other way, and so change a row."""
    weights, x = random_weights(width, 64), correlated(512, width)
    # One factor for both: without VNNI the CPU's Hessian has fewer bits.
    ours, _, loss = fitted(codebook, name, weights, x, CPU, factored_by=PLAIN)
    twin, _, its = fitted(codebook, name, weights, x, PLAIN)
    assert (ours == twin).all(axis=1).mean() > 0.6 and loss == pytest.approx(its, rel=0.01)


@each_type
def test_a_loud_inputs_large_weight_is_not_clipped(codebook, name, width):
    weights, x = random_weights(width), np.random.default_rng(0).normal(size=(2048, width))
    x[:, 100] *= 1000
    weights[:, 100] = np.where(np.arange(70) % 2, 0.5, -0.5) * np.linspace(1, 2, 70)
    decoded, *_ = fitted(codebook, name, weights, x.astype("f4"))
    most = 0.03 if name == "Q2_K" else 0.01  # whose minimum has only 4 bits
    assert np.abs(decoded[:, 100] / weights[:, 100] - 1).max() < most


def test_no_run_of_inputs_is_split_and_the_loudest_comes_last():
    squares = np.random.default_rng(0).random(384)
    squares[200] = 100
    order = nested_order(squares)
    assert order[-1] == 200 and sorted(order) == list(range(384))
    for size in (128, 64, 32, 16):
        assert not np.ptp(order.reshape(-1, size) // size, axis=1).any()
