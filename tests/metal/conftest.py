"""Tests marked `metal` use the GPU where there is one, and the rig elsewhere."""

import os
import shutil
import sys

import mlx.core as mx
import pytest

from effort.backends.metal import kernel
from tests.metal.rig import Rig
from tests.metal.rig.native import Runner

# The tests hold MLX's matmul to fp32, which a recent GPU would trade for speed.
os.environ.setdefault("MLX_ENABLE_TF32", "0")


@pytest.fixture(scope="session")
def runner(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the rig needs Linux and g++")
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "metal-rig"
    folder.mkdir(exist_ok=True)
    return Runner(folder)


@pytest.fixture
def rig(runner, monkeypatch):
    stand_in = Rig(runner)
    monkeypatch.setattr(mx.fast, "metal_kernel", stand_in.metal_kernel)
    monkeypatch.setattr(kernel, "has_device", lambda: True)
    monkeypatch.setattr(mx, "stream", lambda _, stream=mx.stream: stream(mx.cpu))
    kernel.load.cache_clear()
    mx.disable_compile()  # the rig runs each launch at once, so it needs the inputs' values
    yield stand_in
    mx.enable_compile()
    kernel.load.cache_clear()


@pytest.fixture(autouse=True)
def metal_device(request):
    if request.node.get_closest_marker("metal") and not mx.metal.is_available():
        if os.environ.get("EFFORT_REQUIRE_GPU") == "1":
            pytest.fail("EFFORT_REQUIRE_GPU=1, and MLX finds no Metal device")
        request.getfixturevalue("rig")


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """`plant(file, old, new)` edits a copy of the kernels, which the back end then reads."""
    folder = shutil.copytree(kernel.FOLDER, tmp_path / "kernels")
    monkeypatch.setattr(kernel, "FOLDER", folder)

    def edit(file, old, new):
        text = (folder / file).read_text("utf-8")
        assert old in text, f"{file} no longer holds {old!r}"
        (folder / file).write_text(text.replace(old, new, 1), "utf-8")
        kernel.load.cache_clear()

    yield edit
    kernel.load.cache_clear()
