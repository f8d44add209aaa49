"""The container that a fit fills: llama.cpp runs it, and it reads back as what was put in."""

import json

import gguf
import mlx.core as mx
import numpy as np
import pytest
import transformers

import effort
from effort.checkpoint import Checkpoint, open_checkpoint
from effort.checkpoint.generic import unread
from effort.checkpoint.gguf.architectures import WRITTEN
from effort.convert import convert
from effort.errors import EffortError
from effort.families import layout
from effort.families.config import FAMILIES, complete
from effort.families.generic import blueprint
from effort.io.arrays import to_float32
from effort.io.folders import Folder
from effort.writers.gguf import GgufFile, tokenizer
from tests import models, tiny
from tests.exchange import llama_cpp
from tests.families.published import CONFIGS

PROMPT = models.TEXT[:120]  # several times the tiny models' sliding window
TIED = {"tie_word_embeddings": True}
EXPERTS = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 32}
GRANITE = {
    "attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
}  # fmt: skip
HYBRID = {"layers": 4, "head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
LONGROPE = {
    "rope_type": "longrope", "rope_theta": 700.0, "partial_rotary_factor": 0.75,
    "short_factor": [1.0] * 6, "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
}  # fmt: skip
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 7000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 700.0},
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
CASES = {
    "llama": TIED,
    "mixtral": {},
    "smollm3": TIED | {"layers": 4},
    "granite": GRANITE,
    "granitemoe": GRANITE | TIED,
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16},
    "qwen2_moe": EXPERTS,
    "qwen3_moe": {"moe_intermediate_size": 64, "norm_topk_prob": True},
    "qwen3_5": HYBRID | TIED,
    "qwen3_5_moe_text": HYBRID | EXPERTS,
    "gemma": {},
    "gemma2": {"query_pre_attn_scalar": 16, "attn_logit_softcapping": 2.0},
    "gemma3": {"layers": 6, "query_pre_attn_scalar": 16, "rope_parameters": GEMMA3_ROPE},
    "gpt_oss": {"rope_parameters": YARN | {"rope_theta": 700.0, "truncate": True}},
}


def save(folder, family, layers=2, **changes):
    model = tiny.build(tiny.config_of(family, layers, **changes))
    for name, parameter in model.named_parameters():  # sharp attention, so that a wrong rope shows
        if parameter.ndim > 1 and "self_attn" in name:
            parameter.data *= 2
    model.save_pretrained(folder)
    models.save_tokenizer(folder)
    return open_checkpoint(Folder(folder))


def weights_of(checkpoint, slot):
    if slot.name == layout.HEAD_MATRIX:
        slot = layout.head_source(layout.slots(checkpoint.config))
    return to_float32(checkpoint.weights[slot.name].read())


def fill(checkpoint, folder, kind):
    """The file, and by slot what its blocks decode to."""
    file, decoded, number = GgufFile(checkpoint), {}, gguf.GGMLQuantizationType[kind]
    path = file.create(folder, {unit.name: kind for unit in file.units})
    size = 0
    for unit in file.units:
        for slot in unit.slots:
            columns = np.arange(slot.shape[1]) if unit.columns is None else unit.columns
            blocks = gguf.quantize(weights_of(checkpoint, slot).take(columns, 1), number)
            file.put(slot, {"blocks": blocks.view(np.uint8)})
            decoded[slot] = gguf.dequantize(blocks, number)[:, np.argsort(columns)]
            size += blocks.nbytes
    assert 0 <= file.fixed_bytes + size - path.stat().st_size < 32 * len(file.units)
    return path, decoded


def keys_of(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}


def test_every_architecture_that_is_written_has_a_case():
    assert {WRITTEN[family] for family in (*CASES, *FAMILIES)} == set(WRITTEN.values())


@pytest.mark.parametrize("family", CASES)
def test_llama_cpp_runs_the_file_and_it_reads_back(family, tmp_path):
    source = save(tmp_path / "source", family, **CASES[family])
    path, _ = fill(source, tmp_path / "exact", "F32")
    tokens, logits = llama_cpp.last_logits(path, PROMPT)
    assert tokens == transformers.TokenizersBackend.from_pretrained(source.folder.path).encode(
        PROMPT
    )
    want = tiny.logits_of(source.folder.path, [tokens])[0, -1]
    assert len(tokens) > 24 and np.linalg.norm(logits - want) < 0.005 * np.linalg.norm(want)

    path, decoded = fill(source, tmp_path / "rounded", "Q8_0")
    again = open_checkpoint(Folder(path.parent))
    slots = (layout.with_head_matrix(layout.slots(each.config)) for each in (source, again))
    for slot, same in zip(*slots, strict=True):
        if slot.name != layout.EMBEDDINGS or slot in decoded:
            put = decoded.get(slot, weights_of(source, slot))
            got = weights_of(again, same)  # blocks are read as fp16
            np.testing.assert_allclose(got, put, rtol=2**-11, atol=1e-6, err_msg=slot.name)


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name == "qwen3_5" else pytest.mark.slow) for name in CASES],
)
def test_llama_cpp_runs_a_fit_as_effort_decodes_it(family, tmp_path):
    """Qwen3.5's file has the most of its rows, and some columns, in another order."""
    # llama.cpp rounds a quantized matmul's inputs, which could change the choice of experts.
    all_experts = {"num_experts_per_tok": 4} if "moe" in family else {}
    changes = CASES[family] | all_experts | {"intermediate_size": 256}  # a K-quant's block
    source = save(tmp_path / "source", family, **changes).folder.path
    options = {"bits": 8, "calibration_tokens": 1024, "quiet": True}
    (path,) = convert(source, tmp_path / "fit.gguf", format="gguf", **options)
    tokens, logits = llama_cpp.last_logits(path, PROMPT)
    convert(path, tmp_path / "decoded", planes=True, quiet=True)
    decoded = np.array(effort.load(tmp_path / "decoded")[0](mx.array([tokens])))[0, -1]
    assert models.kl(decoded, logits) < 0.004
    want = tiny.logits_of(source, [tokens])[0, -1]
    assert models.kl(want, logits) < models.kl(want, logits[::-1].copy()) / 10


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("olmo2", {}, "model type olmo2"),
        ("gemma2", {"query_pre_attn_scalar": 64}, "query_pre_attn_scalar 64"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob False"),
        ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layers"),
        ("gpt_oss", TIED, "tie_word_embeddings True"),
    ],
)
def test_what_llama_cpp_would_run_otherwise_is_refused(family, changes, named, tmp_path):
    with pytest.raises(EffortError, match=f"{named}.*--format mlx"):
        GgufFile(save(tmp_path, family, **changes))


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n, raw in CONFIGS.items() if raw["model_type"] in WRITTEN])
def test_a_published_config_is_taken(name, source, monkeypatch):
    monkeypatch.setattr(tokenizer, "add_to", lambda *_: None)
    raw = CONFIGS[name]
    built_in = raw["model_type"] in FAMILIES
    config = complete(raw, name) if built_in else unread(blueprint.draw(raw, name), name)
    file = GgufFile(Checkpoint(Folder(source), [], config, {}, []))
    slots = {slot for unit in file.units for slot in unit.slots}
    assert slots > set(layout.matrices(config))


def test_creating_again_keeps_what_was_put(source, tmp_path):
    checkpoint = open_checkpoint(Folder(source))
    path, _ = fill(checkpoint, tmp_path / "out", "Q8_0")
    before, file = path.read_bytes(), GgufFile(checkpoint, path.name)
    assert file.create(path.parent, {unit.name: "Q8_0" for unit in file.units}) == path
    with pytest.raises(EffortError, match="begun with other settings"):
        file.create(path.parent, {unit.name: "Q4_0" for unit in file.units})
    assert path.read_bytes() == before


def test_the_file_is_complete(source, tmp_path, capsys):
    snapshot = tmp_path / "models--maker--Tiny-1B" / "snapshots" / ("0" * 40)
    snapshot.parent.mkdir(parents=True)
    source.rename(snapshot)
    (snapshot / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    (snapshot / "additional_chat_templates").mkdir()
    (snapshot / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools }}")
    sampling = {"temperature": 0.5, "top_k": 20, "top_p": 0.75, "typical_p": 0.9}
    stops = {"eos_token_id": [2, 0, 1, 300]}
    (snapshot / "generation_config.json").write_text(json.dumps(sampling | stops))
    file = GgufFile(open_checkpoint(Folder(snapshot)))
    types = {unit.name: "Q5_0" if "down" in unit.name else "Q4_0" for unit in file.units}
    path = file.create(tmp_path, types | {"output.weight": "Q5_1"})
    assert path.name == "Tiny-1B-Q4_K_M.gguf"
    want = {
        "general.file_type": gguf.LlamaFileType.MOSTLY_Q4_K_M,
        "general.name": "Tiny-1B",
        "general.license": "apache-2.0",
        "general.base_model.0.repo_url": "https://huggingface.co/maker/Tiny-1B",
        "general.sampling.temp": 0.5,
        "general.sampling.top_k": 20,
        "general.sampling.top_p": 0.75,
        "tokenizer.chat_template.tool_use": "{{ tools }}",
        "tokenizer.ggml.eot_token_id": 0,
        "tokenizer.ggml.eom_token_id": 1,
    }
    keys = keys_of(path)
    assert {key: keys[key] for key in want} == want and "m.role" in keys["tokenizer.chat_template"]
    warnings = capsys.readouterr().err
    assert (
        "typical_p" in warnings
        and f"stop tokens {keys['tokenizer.ggml.tokens'][300:301]}" in warnings
    )
