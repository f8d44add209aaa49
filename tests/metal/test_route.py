"""A loaded model on the Metal route, against mlx-lm's graph over the reference's products."""

from functools import cache

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import BatchKVCache
from mlx_lm.tuner.utils import linear_to_lora_layers

import effort
from effort import store
from effort.backends.metal import selftest
from effort.convert import convert
from effort.runtime import memory
from effort.runtime.engine import Engine, Settings
from effort.runtime.engine.events import Sampled
from effort.runtime.metal.route import MetalRoute
from effort.runtime.model import kvcache
from effort.runtime.model.graph_route import KVQuantization
from effort.runtime.model.meter import Meter
from effort.runtime.model.route import Feed
from tests import models
from tests.metal.sweeps import sweep

pytestmark = pytest.mark.metal

# With seed 0, one score lies within a rounding of its cutoff, and a row goes either way.
TOKENS = np.random.default_rng(1).integers(3, 320, 48).tolist()
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 8}
MODELS = {
    "mistral": ("mistral", {"head_dim": 32, "sliding_window": None}),
    "a window": ("mistral", {"sliding_window": 4}),
    "mixtral": ("mixtral", {}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"rope_parameters": YARN}),
    "ministral3": ("ministral3", {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}}),
}
FLAGS = {
    "planes": {"planes": True, "backend": "reference"},
    "q8": {"q8": True, "backend": "reference"},
    "fitted": {"bits": 4, "backend": "cpu", "calibration_tokens": 256},
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def folder(name, flag="planes"):
        family, changes = MODELS[name]
        source = models.save(tmp_path_factory.mktemp(family), family, **changes)
        convert(source, source, quiet=True, **FLAGS[flag])
        return source

    return folder


@pytest.fixture
def load(folder_of, monkeypatch):
    """With `narrow`, attention is in fp16, which moves a few rows across a cutoff."""
    monkeypatch.setattr(selftest, "check_kernels", lambda fmt: None)  # test_guard.py runs it
    to_fp16 = kvcache.narrow
    monkeypatch.setattr(kvcache, "narrow", lambda model: None)

    def loaded(name, backend="metal", narrow=False, flag="planes"):
        model, _ = effort.load(folder_of(name, flag), backend=backend)
        if narrow:
            to_fp16(model)
        return model

    return loaded


def in_steps(model, share, lengths=(40, 1, 1)):
    """The logits of a prompt and of tokens at an effort, the meter's sums and the cache's types."""
    layers, meter, logits, start = model.make_cache(), Meter(), [], 0
    for length in lengths:
        with model.dial.turned(1.0 if start == 0 else share, meter):
            logits.append(np.array(model(mx.array([TOKENS[start : start + length]]), layers)[0]))
        start += length
    types = {array.dtype for layer in layers for array in (layer.keys, layer.values)}
    return np.vstack(logits), [vars(meter.totals(head)) for head in (False, True)], types


@sweep("name", list(MODELS), ["mixtral", "biases"])
def test_logits_and_counts_are_the_graph_s(load, name):
    model = load(name)
    assert type(model.route) is MetalRoute
    logits, totals, _ = in_steps(model, 0.5)
    expected, expected_totals, _ = in_steps(load(name, "reference"), 0.5)
    np.testing.assert_allclose(logits, expected, atol=2e-4)
    assert totals == [pytest.approx(each) for each in expected_totals]


@sweep("name", list(MODELS), ["qwen3"])
def test_attention_in_fp16(load, name):
    logits, _, types = in_steps(load(name, narrow=True), 1.0, (40, 1))
    expected, _, _ = in_steps(load(name, "reference"), 1.0, (40, 1))
    assert types == {mx.float32 if name in ("qwen2", "biases") else mx.float16}
    np.testing.assert_allclose(logits, expected, atol=0.02)


@sweep(
    ("name", "share"),
    [("mistral", 1.0), ("mistral", 0.5), ("mixtral", 0.5), ("a window", 1.0)],
    [("mistral", 1.0)],
)
def test_a_sequence_s_result_does_not_depend_on_its_company(load, name, share):
    route = load(name).route

    def replies(*sequences):
        feeds = [
            Feed(mx.array([TOKENS[held : held + new]]), caches[held].copy(), Meter())
            for held, new in sequences
        ]
        logits = [np.array(each).tobytes() for each in route.decode(feeds, share)]
        return list(zip(logits, [feed.meter.totals() for feed in feeds], strict=True))

    caches = {0: route.new_cache(), 34: route.new_cache()}
    route.prefill(Feed(mx.array([TOKENS[:34]]), caches[34]), 1.0)
    sequences = (34, 1), (0, 3)
    assert replies((0, 5), *sequences)[1:] == [replies(each)[0] for each in sequences]


@pytest.mark.slow
def test_mlx_lm_s_padded_batch(load):
    def logits(model):
        layers = [BatchKVCache([0, 2]) for _ in model.layers]
        model(mx.array([TOKENS[:5], [0, 0, *TOKENS[5:8]]]), layers)
        return np.array(model(mx.array([[7], [9]]), layers))

    for name in ("mistral", "ministral3"):
        np.testing.assert_allclose(logits(load(name)), logits(load(name, "reference")), atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"draft_effort": 0.5}, {"kv": KVQuantization(8, 32, 0)}])
def test_the_engine_writes_the_graph_s_reply(load, options):
    def reply(model):
        model.route.lazy = True  # as on a GPU
        engine = Engine(model, **options)
        engine.warm_up(print)
        events = engine.run(TOKENS[:36], Settings(1.0, 5, draft_tokens=2))
        return [event.token for event in events if isinstance(event, Sampled)]

    assert reply(load("mistral")) == reply(load("mistral", "reference"))


@pytest.mark.slow
def test_a_fitted_model_s_embeddings_stay_on_the_disk(load, folder_of):
    model = load("mistral", flag="fitted")
    assert type(model.route) is MetalRoute
    assert isinstance(model.model.embed_tokens.weight, np.memmap)
    expected = in_steps(load("mistral", "reference", flag="fitted"), 0.5)
    np.testing.assert_allclose(in_steps(model, 0.5)[0], expected[0], atol=2e-4)
    opened = store.open_store(folder_of("mistral", "fitted"))
    stored = sum(tensor.spec.nbytes for tensor in opened.tensors.values())
    assert memory.needed(opened, None) == stored - model.model.embed_tokens.weight.nbytes


def test_embeddings_on_the_disk_are_read_after_the_graph_is_built(load, monkeypatch):
    """The rig runs each launch at once, so one of MLX's own operations stands in for them."""
    route, table = load("mistral").route, np.arange(320 * 64, dtype=np.float32).reshape(320, 64)
    route._embeds_late, route._embed.weight, route._costs = True, table, []
    monkeypatch.setattr(route, "_graph", lambda segments, rows, h: (h * 2, []))
    feeds = [Feed(mx.array([tokens]) + 1, route.new_cache()) for tokens in ([4, 8], [6])]
    first, second = route.decode(feeds, 1.0)
    np.testing.assert_array_equal(np.vstack([first, second]), 2 * table[[5, 9, 7]])


def test_a_model_that_cannot_be_fused_says_why(load):
    assert "Planes and Fitted" in load("mistral", flag="q8").route.describe()
    model = load("mistral")
    assert model.route.describe().startswith("Metal's")
    linear_to_lora_layers(model, 1, {"rank": 2, "scale": 1.0, "dropout": 0.0})
    assert model.route.describe().startswith("mlx-lm's graph")
    assert "adapter" in model.route.describe()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mistral", "mixtral"])
def test_q8_takes_mlx_lm_s_graph(load, name):
    logits, expected = (in_steps(load(name, b, flag="q8"), 0.5)[0] for b in ("metal", "reference"))
    np.testing.assert_allclose(logits, expected, atol=0.01)
