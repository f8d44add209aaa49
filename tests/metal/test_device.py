"""What a run on a GPU needs around the kernels. MLX's CPU device stands in where there is none."""

import gc
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

import effort
from effort import store
from effort.convert import convert
from effort.errors import EffortError
from effort.runtime import device, memory
from effort.runtime.model import kvcache, layers
from effort.runtime.model.embeddings import Head
from effort.runtime.model.meter import Cost, Meter
from tests import models

TOKENS = [[5, 9, 2, 7, 1, 3]]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folders = {}

    def folder(family):
        if family not in folders:
            folders[family] = models.save(tmp_path_factory.mktemp(family), family)
            convert(folders[family], folders[family], planes=True, backend="reference", quiet=True)
        return folders[family]

    return folder


def run(model):
    """The logits of a prompt and one more token, and each layer's types in the cache."""
    cache = model.make_cache()
    logits = [model(mx.array(TOKENS), cache), model(mx.array([[4]]), cache)]
    types = [{layer.keys.dtype, layer.values.dtype} for layer in cache]
    return np.array(mx.concatenate(logits, axis=1)), types


@pytest.mark.parametrize(
    ("family", "dtype"), [("mistral", mx.float16), ("qwen3", mx.float16), ("qwen2", mx.float32)]
)
def test_the_cache_has_16_bits_where_the_model_allows_it(converted, family, dtype):
    model, _ = effort.load(converted(family), backend="reference")
    wide, _ = run(model)
    kvcache.narrow(model)
    narrow, types = run(model)
    assert types == [{dtype}] * len(model.layers)
    np.testing.assert_allclose(narrow, wide, atol=0.02)
    cache = model.make_cache()
    model.prefill(TOKENS[0], cache)
    per_token = sum(layer.nbytes // layer.keys.shape[2] for layer in cache)
    assert per_token * kvcache.STEP == model.route.cache_bytes(kvcache.STEP)


def test_a_layer_that_could_overflow_keeps_32_bits(converted):
    model, _ = effort.load(converted("mistral"), backend="reference")
    model.layers[1].input_layernorm.weight *= 1e6
    wide, _ = run(model)
    kvcache.narrow(model)
    narrow, types = run(model)
    assert types == [{mx.float16}, {mx.float32}]
    np.testing.assert_allclose(narrow, wide, atol=0.02)
    assert not kvcache.may_narrow({"model_type": "gemma3_text"})


def test_the_dense_head_takes_activations_past_fp16(monkeypatch):
    monkeypatch.setattr(layers, "on_gpu", lambda: True)
    rng = np.random.default_rng(0)
    weights = rng.normal(0, 0.5, (50, 64)).astype(np.float16)
    x = (rng.standard_normal((3, 64)) * [[0], [1], [1e6]]).astype(np.float32)
    logits, expected = Head(weights)(mx.array(x)), x @ weights.T.astype(np.float32)
    assert logits.dtype == mx.float32
    errors = np.linalg.norm(np.array(logits) - expected, axis=1)
    assert (errors <= 3e-3 * np.linalg.norm(expected, axis=1)).all()


@pytest.mark.parametrize(("vectors", "products"), [(256, 60), (1, 3 * Meter.BATCH)])
def test_the_meter_lets_go_of_graphs_that_nothing_else_computes(vectors, products):
    meter, cost = Meter(), Cost(100, 10, 8, 0, 80)
    gc.collect()
    before, activations = mx.get_active_memory(), np.ones((vectors, 1024), np.float32)
    for _ in range(products):
        meter.add(mx.array(activations).max(axis=1).astype(mx.int32) * 3, cost)
    mx.synchronize()
    assert mx.get_active_memory() - before < 1.5 * Meter.BATCH * activations[0].nbytes
    meter.add(np.full(vectors, 3), cost)
    assert meter.share == pytest.approx(0.3)
    assert meter.totals().weights == 100 * vectors * (products + 1)


@pytest.fixture
def wired(monkeypatch):
    """The limits that are set on a device with a working set of 1 GB."""
    limits = [7]
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 10**9})
    monkeypatch.setattr(mx, "set_wired_limit", lambda size: (limits[-1], limits.append(size))[0])
    return limits


def test_generating_wires_memory_and_takes_the_model_s_device(wired):
    with device.generating(SimpleNamespace(device=mx.cpu)):
        assert (wired, mx.default_device()) == ([7, 10**9], mx.cpu)
    assert wired == [7, 10**9, 7]


@pytest.mark.parametrize(
    "report",
    [
        "[metal::malloc] Resource limit (499000) exceeded.",
        "[METAL] Command buffer execution failed: Insufficient Memory "
        "(00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)",
    ],
)
def test_running_out_of_memory_gets_one_line(wired, report):
    model = SimpleNamespace(device=mx.cpu)
    with pytest.raises(EffortError, match=r"out of memory.*--ranks"), device.generating(model):
        raise RuntimeError(report)
    with pytest.raises(RuntimeError, match="another fault"), device.generating(model):
        raise RuntimeError("another fault")
    assert wired[-1] == 7


@pytest.fixture
def working_set(monkeypatch):
    """`working_set(size)` stands in for a GPU with one of that size."""

    def of_size(size):
        monkeypatch.setattr(memory, "on_gpu", lambda: True)
        monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": size})

    return of_size


def test_a_model_must_fit_the_working_set_with_its_cache(converted, working_set):
    opened = store.open_store(converted("mistral"))
    tokens = min(opened.config["max_position_embeddings"], memory.CACHED_TOKENS)
    working_set(0)
    beside = memory.cache_size(opened.config).bytes_at(tokens) + memory.gpu_scratch(opened.config)

    def shortage(room, ranks=None):
        working_set(room)
        return memory.shortage(opened, ranks)

    assert shortage(memory.needed(opened, None) + beside) is None
    assert "--ranks 3 fits; three ranks" in shortage(memory.needed(opened, None) + beside - 1)
    assert "--ranks 2 fits; two ranks" in shortage(memory.needed(opened, 2) + beside)
    assert shortage(memory.needed(opened, 2) + beside, ranks=2) is None
    assert "not even --ranks 1 fits" in shortage(beside)


def test_a_server_s_caches_get_only_what_the_model_leaves(converted, working_set, monkeypatch):
    model, _ = effort.load(converted("mistral"), backend="reference")
    reply, held = model.route.cache_bytes(model.context), 10**9
    monkeypatch.setattr(mx, "get_active_memory", lambda: held - memory.gpu_scratch(model.config))
    working_set(8 * held)
    assert memory.share_out(model, None, None) == (held, 6 * held)
    assert memory.share_out(model, 5, 7) == (5, 7)
    working_set(held + reply + 1000)
    assert memory.share_out(model, None, None) == (1000, reply)
    assert memory.share_out(model, None, reply + 400) == (600, reply + 400)
    for asked in ((1001, None), (None, reply + 1001), (600, reply + 401)):
        with pytest.raises(EffortError, match="lower --prompt-cache-bytes"):
            memory.share_out(model, *asked)


def test_a_prompt_is_read_within_the_working_set(working_set):
    before = mx.get_memory_limit()
    working_set(12345)
    with device.within_working_set(SimpleNamespace(device=mx.gpu)):
        assert mx.get_memory_limit() == 12345
    assert mx.get_memory_limit() == before
