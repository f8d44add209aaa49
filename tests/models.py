"""Tiny random checkpoints, saved by transformers itself so that the names are real."""

import json

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

TINY = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TEXT = "The quick brown fox jumps over the lazy dog, and then the fox rests by the river. " * 40


def build(family="mistral", seed=0, **changes):
    """A bf16 model whose norms and biases are random too, with a rope theta of 50000."""
    settings = TINY | {"rope_parameters": {"rope_type": "default", "rope_theta": 50000.0}}
    if family == "mixtral":
        settings["num_local_experts"] = 4
    config = transformers.AutoConfig.for_model(family, **settings | changes)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.data.normal_(0 if name.endswith("bias") else 1, 0.2)
    return model.to(torch.bfloat16).eval()


def save_tokenizer(folder):
    """A byte-level BPE tokenizer with a chat template."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=TINY["vocab_size"],
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT, "Sphinx of black quartz, judge my vow"], trainer)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        chat_template="{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
    ).save_pretrained(folder)


def save(folder, family="mistral", seed=0, tokenizer=True, saving=None, **changes):
    """Write a checkpoint; `saving` holds arguments for `save_pretrained`."""
    transformers.logging.disable_progress_bar()
    build(family, seed, **changes).save_pretrained(folder, **saving or {})
    if tokenizer:
        save_tokenizer(folder)
    return folder


def logits_of(folder, tokens):
    """What transformers makes of a saved checkpoint, in fp32."""
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    with torch.no_grad():
        return model(torch.as_tensor(tokens), use_cache=False).logits.numpy()


def kl(want, got):
    p, q = (torch.as_tensor(a).log_softmax(-1) for a in (want, got))
    return (p.exp() * (p - q)).sum(-1).mean().item()


def edit_json(path, drop=(), **changes):
    value = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value[key] for key in value if key not in drop}))


def edit_tensors(folder, change):
    """Rewrite `model.safetensors` after `change` has altered its dict of tensors."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file({name: t.contiguous() for name, t in tensors.items()}, path, {"format": "pt"})


def snapshot(folder):
    """Every file's bytes, hidden ones too."""
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
