"""What a model of Mistral-7B's width asks of the GPU, beside mlx-lm's. A trace runs nothing."""

import gc
import math
import weakref
from collections import Counter

import mlx.core as mx
import pytest

from benchmarks import metal_counts as counts
from benchmarks import metal_fit
from benchmarks.metal_trace import trace
from effort.backends.metal import kernel
from effort.families import layout
from effort.runtime import memory
from effort.runtime.engine.prompts import LONGEST_CHUNK
from tests.metal.sweeps import sweep

CONFIG = counts.mistral(num_hidden_layers=2, vocab_size=2048)


@pytest.fixture(scope="module")
def ours():
    return counts.Ours(CONFIG)


@pytest.mark.parametrize("effort", [1.0, 0.5])
def test_launches_a_token(ours, effort):
    traced, peer = (counts.operations(s) for s in (ours.step(effort), counts.Peer(CONFIG).step()))
    assert Counter(op.name for op in traced if op.name not in counts.VIEWS) == {
        "planesMul": 9, "inverseRotation": 9, "Negative": 4, "SliceUpdate": 4, "Gather": 1,
        "AsType": 1,
    }  # fmt: skip
    assert counts.launches(traced, counts.MATMULS) <= 1.2 * counts.launches(peer, counts.MATMULS)
    assert counts.launches(traced) < counts.launches(peer)


def test_a_later_token_replays_the_launches_of_the_first(monkeypatch):
    """Making a launch from its source is what takes the host's time."""
    made, load = [], kernel.load

    def counting(name):
        launch, sizes = load(name)
        return lambda **arguments: (made.append(name), launch(**arguments))[1], sizes

    monkeypatch.setattr(kernel, "load", counting)
    ours, token = counts.Ours(CONFIG), mx.array([[0]])

    def launches(step):
        with counts.as_on_metal():
            traced = trace(step, mx.array([[1]]))
        return [(op.name, op.arguments[2:9]) for op in traced if op.name in kernel.names()]

    # `mx.compile` stands aside for a trace's own input, and for no other.
    direct = launches(ours.step(0.5))
    launches(lambda _: ours.step(0.5)(token))
    made.clear()
    assert launches(lambda _: ours.step(0.5)(token)) == direct
    assert not made


def test_a_batch_shares_the_launches_and_unpacks_each_weight_once(ours):
    traced = counts.operations(ours.step(1.0, sequences=8))
    assert (counts.launches(traced, counts.MATMULS), counts.unpackings(traced)) == (18, 1)


def test_a_prompt_s_traffic_and_scratch(ours):
    traced = counts.operations(ours.prompt(), LONGEST_CHUNK)
    weights = sum(math.prod(slot.shape) for slot in layout.matrices(CONFIG)) + 2048 * 4096
    assert 2.5 * weights < counts.weight_traffic(traced) + ours.weight_bytes < 3 * weights
    assert 50e6 < counts.live_bytes(traced) < memory.gpu_scratch(CONFIG) - memory.QUEUED_BYTES


def test_compiled_graphs_do_not_keep_a_dropped_model_alive():
    ours, token = counts.Ours(CONFIG), mx.array([[0]])
    with counts.as_on_metal():
        trace(lambda traced: (ours.step(1.0)(token), traced)[1], mx.array([[1]]))
    held = weakref.ref(ours.model.layers[0].mlp.up_proj.projection.product.packed)
    ours = None
    gc.collect()
    assert held() is None


@sweep("name", list(metal_fit.CODEBOOKS), ["GGUF"])
def test_a_layers_fit_stays_on_the_gpu(name):
    config = counts.mistral(num_hidden_layers=1, vocab_size=64)
    first, layer = metal_fit.fit_of_a_layer(config, metal_fit.CODEBOOKS[name], metal_fit.TOKENS)
    assert first.on_cpu < 0.01 * first.on_gpu and layer.on_cpu < 0.01 * layer.on_gpu
    assert layer.copied.keys() == {metal_fit.STATISTICS, metal_fit.FINISHED}
    assert layer.largest_statistic == config["intermediate_size"]
    assert layer.launches < 16_000 and counts.live_bytes(layer.operations) < 2.2e9
