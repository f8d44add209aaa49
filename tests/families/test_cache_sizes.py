"""The predicted size of the caches, against those that a tiny model fills past its window."""

import mlx.core as mx
import numpy as np
import pytest

from effort import EffortError
from effort.checkpoint import generic
from effort.families import config as configs
from effort.families.generic import blueprint, table
from effort.runtime import memory
from effort.runtime.engine.prompts import LONGEST_CHUNK
from effort.runtime.model import graphs
from effort.runtime.model.layers import Projection
from effort.runtime.model.meter import Cost
from tests.families import every, published

# Windows; a window that is imposed; chunks; shared keys; latent keys and an index; a recurrent
# state; two caches in a layer; pooled keys; a head's size that only text_config has.
QUICK = [
    "ministral", "gemma2", "llama4", "gemma4", "deepseek_v32", "lfm2", "baichuan_m1",
    "deepseek_v41", "qwen3_vl_moe",
]  # fmt: skip
# No config of these converts here. transformers' pixtral is only a vision tower.
REFUSED = {"pixtral": "transformers refuses", "prism_hadamard_qwen35": "require 2-bit affine"}
if not mx.metal.is_available():
    REFUSED |= dict.fromkeys(("bitnet", "muse_spark", "muse_spark_text"), "No Metal back")


def completed(raw):
    if configs.is_built_in(raw):
        return configs.complete(raw, "config.json")
    return generic.unread(blueprint.draw(raw, "config.json"), "config.json")


def project(slots):
    def product(x, experts, effort):
        return mx.full((len(x), slots[0].shape[0]), 0.1), mx.ones(len(x))

    return Projection(product, Cost(1, 1, 0, 0, 0))


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in sorted({*configs.FAMILIES, *table.families()})
    ],
)
def test_the_prediction_is_what_a_model_really_holds(family):
    if family in REFUSED:
        with pytest.raises(EffortError, match=REFUSED[family]):
            completed(every.config_of(family))
        return
    config = completed(every.config_of(family))
    with mx.stream(mx.cpu):
        model = graphs.build(config, lambda slot: np.ones(slot.shape, slot.dtype), project)
        predicted, cache = memory.cache_size(config), model.route.new_cache()
    for _ in range(2):
        model.prefill([3] * LONGEST_CHUNK, cache.layers)
    length = 2 * LONGEST_CHUNK
    assert 0 < cache.nbytes == predicted.bytes_at(length) == model.route.cache_bytes(length)


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [
        ("google/gemma-4-12B-it", 1.11),
        ("zai-org/GLM-4.7-Flash", 0.89),
        ("Qwen/Qwen3-VL-30B-A3B-Instruct", 1.61),
        ("deepseek-ai/DeepSeek-V2-Lite", 4.53),
        ("mistralai/Mistral-7B-Instruct-v0.3", 2.15),  # on a CPU, where it is fp32
    ],
)
def test_the_room_that_a_published_model_leaves_for_8192_tokens(name, gigabytes):
    config = completed(published.CONFIGS[name])
    with mx.stream(mx.cpu):
        taken = memory.room_for_weights(config, 0) - memory.room_for_weights(config, 8192)
    assert round(taken / 1e9, 2) == gigabytes
