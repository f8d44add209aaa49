"""Lazy tensors give NumPy's values, and a row of a stack reads only its own tensor."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from effort.checkpoint import lazy
from effort.io import tensorfile

RNG = np.random.default_rng(0)
ARRAYS = {name: RNG.normal(size=(4, 6)).astype(np.float32) for name in "abc"}
CHANGES = {
    "stack": lambda xp, *x: xp.stack(x),
    "stack inside": lambda xp, *x: xp.stack(x, axis=1),
    "join": lambda xp, *x: xp.concatenate(x),
    "join sideways": lambda xp, *x: xp.concatenate(x, axis=-1),
    "interleaved": lambda xp, *x: xp.stack(x)[..., 1::2, :],
    "half, turned": lambda xp, *x: xp.stack(x)[..., :3].swapaxes(-2, -1),
    "turned": lambda xp, a, *_: a.T,
    "reshaped": lambda xp, *x: xp.stack(x).reshape(6, 2, -1)[:, 1],
    "backwards": lambda xp, *x: xp.stack(x)[::-1],
    "one": lambda xp, *x: xp.stack(x)[-1, 1:],
    "scaled": lambda xp, a, b, c: (xp.stack([a, b]) + 1.0) * c / ARRAYS["b"][0],
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    save_file(ARRAYS, path := tmp_path_factory.mktemp("lazy") / "x.safetensors")
    tensors = tensorfile.read_header(path).tensors
    return [lazy.LazyTensor.of(tensors[name], name) for name in ARRAYS]


@pytest.mark.parametrize("change", CHANGES)
def test_whole_and_by_rows(stored, change):
    got, want = CHANGES[change](lazy, *stored), CHANGES[change](np, *ARRAYS.values())
    assert np.array_equal(got.read(), want)
    for start in range(len(want)):
        assert np.array_equal(got.rows(start, start + 2).read(), want[start : start + 2])


def test_an_expert_reads_only_itself(stored):
    _, up = (lazy.stack(stored) * 2.0).split(2, axis=-1)
    assert up.swapaxes(1, 2)[1].origins() == ["b"]
