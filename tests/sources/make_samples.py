"""Writes `samples/`: tiny random models through llama.cpp's converter, and what llama.cpp predicts.

python -m tests.sources.make_samples PATH_TO_LLAMA_CPP_SOURCE [NAME ...]

llama.cpp's programs must be on PATH.
"""

import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

SAMPLES = Path(__file__).with_name("samples")
TEXT = "The quick brown fox jumps over the lazy dog, and then 12345 foxes rest by the café's river."
PROMPTS = [TEXT[:length] for length in (25, 43, 67, len(TEXT))]
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"

_TRAINED = {"original_max_position_embeddings": 64}
_YARN = {"rope_type": "yarn", "rope_theta": 700.0, "factor": 4.0, **_TRAINED}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 700.0, "low_freq_factor": 1.0, "factor": 8.0}
_EXPERTS = {"moe_intermediate_size": 32}
_GEMMA4 = {
    "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 32, "final_logit_softcapping": 30.0,
}  # fmt: skip
_SHARING = {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_GEMMA4_EXPERTS = _EXPERTS | {
    "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "attention_k_eq_v": True,
    "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0,
}  # fmt: skip
_HYBRID = {
    "num_hidden_layers": 4, "head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 700.0, "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2], "mrope_interleaved": True,
    },
}  # fmt: skip
_GRANITE = {
    "num_attention_heads": 2, "num_key_value_heads": 1, "attention_multiplier": 0.2,
    "embedding_multiplier": 2.0, "residual_multiplier": 0.5, "logits_scaling": 2.0,
}  # fmt: skip
_PHI3 = {
    "num_attention_heads": 2, "original_max_position_embeddings": 8,
    "rope_parameters": {
        "rope_type": "longrope", "rope_theta": 700.0, "partial_rotary_factor": 0.5,
        "short_factor": [1.0] * 4, "long_factor": [2.0, 3.0, 4.0, 5.0],
    },
}  # fmt: skip
# By name: the family, the pre-tokenizer or None for SentencePiece, and changes to the config.
MODELS = {
    "llama": ("llama", None, {"attention_bias": True, "tie_word_embeddings": True}),
    "llama3": (
        "llama",
        "llama-bpe",
        {"rope_parameters": _LLAMA3 | _TRAINED | {"high_freq_factor": 4.0}},
    ),
    "mistral": ("mistral", None, {"sliding_window": None}),
    "ministral3": (
        "ministral3",
        "tekken",
        {"rope_parameters": _YARN | {"mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 2}},
    ),
    "mixtral": ("mixtral", None, {}),
    "qwen2": ("qwen2", "qwen2", {"num_attention_heads": 2, "rope_parameters": _YARN}),
    "qwen2_moe": (
        "qwen2_moe",
        "qwen2",
        _EXPERTS | {"num_attention_heads": 2, "shared_expert_intermediate_size": 64},
    ),
    "qwen3": ("qwen3", "qwen2", {}),
    "qwen3_moe": ("qwen3_moe", "qwen2", _EXPERTS | {"norm_topk_prob": True}),
    "gemma": ("gemma", None, {"rope_parameters": None}),
    "gemma2": ("gemma2", None, {"rope_parameters": None, "query_pre_attn_scalar": 16}),
    "gemma3": ("gemma3_text", None, {"num_hidden_layers": 6, "query_pre_attn_scalar": 16}),
    "gemma4": ("gemma4_text", "gemma4", _GEMMA4 | _SHARING),
    "gemma4_moe": ("gemma4_text", "gemma4", _GEMMA4 | _GEMMA4_EXPERTS),
    "qwen3_5": ("qwen3_5_text", "qwen35", _HYBRID),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        "qwen35",
        _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 32},
    ),
    "smollm3": ("smollm3", "smaug-bpe", {"num_hidden_layers": 4, "num_attention_heads": 2}),
    "granite": ("granite", "smaug-bpe", _GRANITE),
    "granitemoe": ("granitemoe", "smaug-bpe", _GRANITE | {"tie_word_embeddings": True}),
    "phi3": ("phi3", None, _PHI3),
    "gpt_oss": ("gpt_oss", "gpt-4o", {"rope_parameters": _YARN | {"truncate": True}}),
}


def with_byte_fallback():
    """As Gemma's: merges of letters, with a mark for a space and bytes for the rest."""
    import tokenizers

    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("o", "x"), ("f", "ox"), ("▁", "fox")]
    pieces = ["<pad>", "</s>", "<s>", "<unk>", "<|im_end|>", *(f"<0x{n:02X}>" for n in range(256))]
    pieces += [*"▁abcdefghijklmnopqrstuvwxyz", *map("".join, merges)]
    ids = {piece: number for number, piece in enumerate(pieces)}
    ids |= {f"<unused{number}>": number for number in range(len(ids), 320)}
    model = tokenizers.models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    tokenizer.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback()])
    return tokenizer


def save_checkpoint(folder, name):
    import transformers

    from tests import tiny
    from tests.exchange import vocabularies

    family, pre, changes = MODELS[name]
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
    model = tiny.build(tiny.config_of(family, 2, **sizes | changes))
    for part, parameter in model.named_parameters():  # sharp attention, so that a wrong rope shows
        if parameter.ndim > 1 and ("self_attn" in part or "embed" in part or "lm_head" in part):
            parameter.data *= 3
        # Gemma 4 does not scale its scores down, and llama.cpp's own rounding would then decide.
        if family == "gemma4_text" and "q_norm" in part:
            parameter.data *= 0.35
    model.save_pretrained(folder)
    if pre is None:
        vocabularies.save_sentencepiece(folder / "tokenizer.model")
        settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
        settings["tokenizer_class"] = "LlamaTokenizer"
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return
    patterns = dict.fromkeys(("llama-bpe", "smaug-bpe"), vocabularies.LLAMA3)
    patterns |= dict.fromkeys(("qwen2", "qwen35"), vocabularies.QWEN2)
    splitting = vocabularies.byte_level(patterns.get(pre, vocabularies.TEKKEN))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=with_byte_fallback() if pre == "gemma4" else splitting,
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=["<|im_end|>"],
        chat_template=TEMPLATE,
    ).save_pretrained(folder)


def main(llama_cpp_source, *names):
    sys.path[:0] = [llama_cpp_source, f"{llama_cpp_source}/gguf-py"]
    from conversion.base import TextModel
    from conversion.qwen import Qwen3_5TextModel

    from tests.exchange import llama_cpp

    converter = f"{llama_cpp_source}/convert_hf_to_gguf.py"
    SAMPLES.mkdir(exist_ok=True)
    for name in names or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            folder, file = Path(scratch, name), Path(scratch, f"{name}.gguf")
            save_checkpoint(folder, name)
            # The converter knows a pre-tokenizer by a hash of its real vocabulary's output.
            TextModel.get_vocab_base_pre = lambda *_, name=name: MODELS[name][1]
            sys.argv = ["convert", str(folder), "--outtype", "q8_0", "--outfile", str(file)]
            sys.argv += ["--model-name", "tiny"] * (name == "phi3")  # whose tokens it lacks
            sys.argv += ["--no-mtp"] * name.startswith("qwen3_5")
            runpy.run_path(converter, run_name="__main__")
            shutil.copy(file, SAMPLES)
            if name == "qwen3_5":  # earlier programs read only the same matrices kept apart
                Qwen3_5TextModel._SHARED_INPUT_MERGES = ()
                runpy.run_path(converter, run_name="__main__")
            tokens, logits = zip(*(llama_cpp.last_logits(file, p) for p in PROMPTS), strict=True)
            numbered = {f"tokens{n}": np.array(each, np.int16) for n, each in enumerate(tokens)}
            np.savez(SAMPLES / f"{name}.npz", logits=np.array(logits, np.float16), **numbered)


if __name__ == "__main__":
    main(*sys.argv[1:])
