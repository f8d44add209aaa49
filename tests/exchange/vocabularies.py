"""Small tokenizers of each kind that the supported models come with."""

import base64
import io
import json

import sentencepiece
import tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.models import TEXT

MIXED = (
    "The fox's 12345 dogs weren't LAZY:  naïve café, Привет мир, 你好世界, こんにちは, "
    "مرحبا, 한국어 🦊!\n\n\tdef f(x): return x**2  # 3.14\n the end"
)
# As the models' own files spell them.
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2 = LLAMA3.replace("{1,3}", "")
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN35 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT_4O = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def save_sentencepiece(path, **changes):
    """Trained as Llama's and Mistral's were."""
    settings = {
        "model_type": "bpe", "vocab_size": 316, "byte_fallback": True, "minloglevel": 2,
        "normalization_rule_name": "identity", "remove_extra_whitespaces": False,
        "hard_vocab_limit": False, "num_threads": 1,
    }  # fmt: skip
    model = io.BytesIO()
    lines = iter([*TEXT.split(". "), "café мир"])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, **settings | changes
    )
    path.write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def byte_level(pattern, ignore_merges=False):
    """Its merges cross every boundary, so that a wrong pre-tokenizer gives other tokens."""
    steps = tokenizers.pre_tokenizers
    to_bytes = steps.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = to_bytes
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300, initial_alphabet=steps.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(["12345", "x's", "LAZY:", "(x)", " the", "!\n\n", "мир"], trainer)
    split = steps.Split(tokenizers.Regex(pattern), "isolated")
    tokenizer.pre_tokenizer = steps.Sequence([split, to_bytes])
    return tokenizer


def save_tekken(path, listed=True):
    ids = byte_level(TEKKEN).get_vocab()
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    words = [bytes(map(byte_of.get, word)) for word in sorted(ids, key=ids.get)]
    vocab = [{"rank": n, "token_bytes": base64.b64encode(w).decode()} for n, w in enumerate(words)]
    size = len(words) + 24 - 2  # as in Mistral's files, the last entries are not in use
    raw = {
        "config": {"pattern": TEKKEN, "default_vocab_size": size, "default_num_special_tokens": 24},
        "vocab": vocab,
    }
    if listed:
        names = "<unk>", "<s>", "</s>", "[INST]"
        raw["special_tokens"] = [{"rank": n, "token_str": name} for n, name in enumerate(names)]
    path.write_text(json.dumps(raw))
