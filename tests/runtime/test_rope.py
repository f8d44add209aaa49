"""Every rope setting that transformers takes is honoured, or refused by its name."""

import copy
import json

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx_lm.models.cache import trim_prompt_cache
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import effort
from effort import EffortError
from effort.checkpoint import open_checkpoint
from effort.convert import convert
from effort.families import rope
from effort.io.folders import Folder
from effort.quality.evaluation import log_probabilities
from effort.runtime.engine import Engine, Sampled, Settings
from effort.runtime.engine.prompts import PromptCache
from effort.runtime.model import dense
from tests import models
from tests.families import defaults, verdicts

TOKENS = np.random.default_rng(0).integers(3, 320, (1, 40))
FACTOR = st.sampled_from([0.5, 1, 2.0, 16.0])
LENGTH = st.sampled_from([8, 32, 64])
LIST = st.lists(st.sampled_from([1, 1.5, 4.0, 20.0]), min_size=8, max_size=8)
EXTRA = st.sampled_from([None, 0, 0.6, 1.7])
SHARE = {"partial_rotary_factor": st.sampled_from([1.0, 1.0, 0.5])}
# For each type, the settings that it needs and those that it may have.
OPTIONS = {
    "default": ({}, {"factor": FACTOR}),
    "linear": ({"factor": FACTOR}, {}),
    "dynamic": ({"factor": FACTOR}, {rope.TRAINED: LENGTH}),
    "proportional": ({}, {"factor": FACTOR}),
    "llama3": (
        {"factor": FACTOR, "low_freq_factor": st.sampled_from([0.5, 1.0])}
        | {"high_freq_factor": st.sampled_from([0.7, 4.0])},
        {rope.TRAINED: LENGTH},
    ),
    "longrope": (
        {"short_factor": LIST, "long_factor": LIST},
        {"factor": FACTOR, "attention_factor": EXTRA, rope.TRAINED: LENGTH},
    ),
    "yarn": (
        {"factor": FACTOR | st.none()},
        dict.fromkeys(["attention_factor", "mscale", "mscale_all_dim", "beta_slow"], EXTRA)
        | {"beta_fast": st.sampled_from([None, 2, 32.0]), "truncate": st.booleans()}
        | {rope.TRAINED: LENGTH},
    ),
}
AT_THE_TOP = st.fixed_dictionaries(
    {"max_position_embeddings": st.sampled_from([24, 256])}, optional={rope.TRAINED: LENGTH} | SHARE
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rope")
    models.save(folder, "llama", tokenizer=False, num_hidden_layers=1, initializer_range=0.2)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    return folder, config


def test_every_type_is_drawn():
    assert {"default", *ROPE_INIT_FUNCTIONS} == set(OPTIONS) == set(rope.KINDS)


@pytest.mark.parametrize("kind", OPTIONS)
@settings(max_examples=8)
@given(data=st.data(), top=AT_THE_TOP, old_spelling=st.booleans())
def test_drawn_settings_match_transformers(saved, kind, data, top, old_spelling):
    (folder, config), (needed, optional) = saved, OPTIONS[kind]
    drawn = data.draw(st.fixed_dictionaries(needed, optional=optional | SHARE))
    if old_spelling:
        spelled = {"rope_theta": 300.0, "rope_scaling": drawn | {"type": kind}}
    else:
        spelled = {"rope_parameters": drawn | {"rope_type": kind, "rope_theta": 300.0}}
    (folder / "config.json").write_text(json.dumps(config | top | spelled))
    try:
        model = dense.unchanged(open_checkpoint(Folder(folder)))
    except EffortError as error:
        assert "partial_rotary_factor" in str(error)
        with pytest.raises(RuntimeError):  # transformers cannot run these either
            models.logits_of(folder, TOKENS)
    else:
        assert models.kl(models.logits_of(folder, TOKENS), np.array(model(mx.array(TOKENS)))) < 1e-5


def with_longrope(folder, family):
    """A checkpoint whose switch is at 16 tokens. Returns the index of its Planes."""
    long = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
    changes = {"rope_parameters": long | {"rope_theta": 300.0}, rope.TRAINED: 16, "pad_token_id": 0}
    return convert(models.save(folder, family, **changes), folder / "out", planes=True, quiet=True)[
        0
    ]


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_a_cache_follows_longrope_past_its_switch_and_back(tmp_path, family):
    model, _ = effort.load(with_longrope(tmp_path, family))
    cache = model.make_cache()

    def strays(position):
        want = models.logits_of(tmp_path, TOKENS[:, : position + 1])[:, -1:]
        return models.kl(want, np.array(model(mx.array(TOKENS[:, position, None]), cache=cache)))

    for start in range(0, 30, 10):
        model.prefill(TOKENS[0, start : start + 10].tolist(), cache)
    assert strays(30) < 0.002
    trim_prompt_cache(cache, 16)
    assert strays(15) < 0.002 and strays(16) < 0.002
    for length in (16, 30):  # a window that `evaluate` scores has the rope of its whole length
        scored = log_probabilities(model, TOKENS[0, : length + 1])[None]
        assert models.kl(models.logits_of(tmp_path, TOKENS[:, :length]), scored) < 0.002
    pair = model.make_cache()
    model(mx.zeros((2, 16), mx.int32), cache=pair)
    with pytest.raises(EffortError, match="longrope changes past 16 tokens"):
        model(mx.zeros((2, 1), mx.int32), cache=pair)


def test_a_reply_that_passes_longropes_switch_is_the_same_from_the_prompt_cache(tmp_path):
    """Past the switch the prompt is read again, and then at the reply's effort."""
    model, _ = effort.load(with_longrope(tmp_path, "llama"))
    engine = Engine(model, prompt_cache=PromptCache(1 << 30, 4))
    request = Settings(effort=0.5, max_tokens=10, top_logprobs=1)

    def reply():
        events = list(engine.run(TOKENS[0, :12].tolist(), request))
        return [each.logprobs for each in events if isinstance(each, Sampled)], events[-1].outcome

    (first, _), (second, outcome) = reply(), reply()
    assert len(first) == 10 and second == first
    assert outcome.cached_tokens == 11


def test_phimoe_past_its_switch_matches_or_is_refused(tmp_path):
    want = defaults.save(tmp_path, "phimoe", verdicts.TOKENS)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["rope_parameters"][rope.TRAINED] < want.shape[1]
    assert verdicts.judge(tmp_path, want, planes=False).word == verdicts.MATCHES
    two_magnitudes = config["rope_parameters"] | {"long_mscale": 2.0}
    models.edit_json(tmp_path / "config.json", rope_parameters=two_magnitudes)
    assert "short_mscale" in verdicts.judge(tmp_path, want, planes=False).detail


@pytest.mark.parametrize("value", ["2", [2], {}, True, -1, float("nan"), 10**400])
def test_a_value_of_the_wrong_kind_is_refused_by_name(value):
    good = {"rope_theta": 1e4, "factor": 2, rope.TRAINED: 8, "max_position_embeddings": 16}
    for kind, more in {
        "yarn": dict.fromkeys(["attention_factor", "mscale", "beta_fast", "beta_slow"], 1),
        "llama3": {"low_freq_factor": 1, "high_freq_factor": 4},
        "longrope": {"short_factor": [1] * 8, "long_factor": [2] * 8},
    }.items():
        for key in (good | more).keys() - {"max_position_embeddings"}:
            bad = [copy.copy(value)] if key.endswith(("short_factor", "long_factor")) else value
            with pytest.raises(EffortError, match=key):
                rope.Rotation(good | more | {"rope_type": kind, key: bad}, 16, "config")
