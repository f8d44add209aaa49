"""llama.cpp cuts a text into the same tokens as the tokenizer's own library."""

import json

import gguf
import pytest
import tokenizers
import transformers
from transformers.integrations.mistral.tokenizer import MistralConverter
from transformers.utils.chat_template_utils import render_jinja_template

from effort.checkpoint import open_checkpoint
from effort.io import sources
from tests import mistral_tokenizers as real
from tests import models
from tests.exchange import llama_cpp, vocabularies
from tests.exchange.test_gguf import export
from tests.exchange.vocabularies import MIXED
from tests.running import refuses, run, succeeds
from tests.sources.make_samples import with_byte_fallback
from tests.tokenizing.test_mistral import chat


@pytest.fixture
def bare(source):
    """A checkpoint with no tokenizer."""
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (source / name).unlink()
    return source


def keys(path):
    fields = gguf.GGUFReader(path).fields
    return {
        name.rpartition(".")[2]: field.contents()
        for name, field in fields.items()
        if name.startswith("tokenizer.")
    }


@pytest.mark.parametrize(
    ("pattern", "ignore_merges", "pre"),
    [
        (vocabularies.LLAMA3, True, "llama-bpe"),
        (vocabularies.LLAMA3, False, "smaug-bpe"),
        (vocabularies.QWEN2, False, "qwen2"),
        (vocabularies.TEKKEN, True, "tekken"),
        (vocabularies.QWEN35, False, "qwen35"),
        (vocabularies.GPT_4O, True, "gpt-4o"),
    ],
    ids=["llama-bpe", "smaug-bpe", "qwen2", "tekken", "qwen35", "gpt-4o"],
)
def test_byte_level_bpe(pattern, ignore_merges, pre, bare, capsys):
    tokenizer = vocabularies.byte_level(pattern, ignore_merges)
    tokenizer.add_special_tokens(["<|start|>"])
    tokenizer.add_tokens(["<think>"])
    start = tokenizer.token_to_id("<|start|>")
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|start|> $A", special_tokens=[("<|start|>", start)]
    )
    tokenizer.save(str(bare / "tokenizer.json"))
    (bare / "tokenizer_config.json").write_text('{"bos_token": {"content": "<|start|>"}}')
    path, text = export(capsys, bare), f"{MIXED}<think> a<|start|>"
    found = keys(path)
    assert found["pre"] == pre
    assert found["token_type"][start : start + 3] == [3, 4, 5]  # control, user-defined, unused
    assert llama_cpp.tokenize(path, text) == tokenizer.encode(text).ids


def test_a_split_that_removes_what_does_not_match(bare, capsys):
    """As Phi-4's and Granite 4's do."""
    tokenizer, steps = vocabularies.byte_level(vocabularies.LLAMA3), tokenizers.pre_tokenizers
    split = steps.Split(tokenizers.Regex(vocabularies.LLAMA3), "removed", invert=True)
    tokenizer.pre_tokenizer = steps.Sequence([split, tokenizer.pre_tokenizer[1]])
    tokenizer.save(str(bare / "tokenizer.json"))
    assert llama_cpp.tokenize(export(capsys, bare), MIXED) == tokenizer.encode(MIXED).ids


def test_gemmas_tokenizer_json_alone(bare, capsys):
    tokenizer, text = with_byte_fallback(), "the fox  met a café\nthe end"
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.save(str(bare / "tokenizer.json"))
    assert llama_cpp.tokenize(export(capsys, bare), text)[1:] == tokenizer.encode(text).ids


@pytest.mark.parametrize(("name", "strips"), [("tuned", True), ("phi3-distilled", False)])
def test_spaces_after_phi_3s_tokens_go_whatever_the_models_name(name, strips, bare, capsys):
    tokenizer, text = vocabularies.byte_level(vocabularies.QWEN2), "x<|end|>\n y<s> z"
    tokenizer.add_special_tokens(["<unk>", "<s>", "<|endoftext|>"])
    tokenizer.add_special_tokens(
        [tokenizers.AddedToken(t, rstrip=strips) for t in ("</s>", "<|end|>")]
    )
    tokenizer.save(str(bare / "tokenizer.json"))
    path = export(capsys, bare.rename(bare.with_name(name)))
    read_back = open_checkpoint(sources.locate(path)).folder
    again = tokenizers.Tokenizer.from_file(str(read_back.fetch("tokenizer.json")))
    assert llama_cpp.tokenize(path, text) == tokenizer.encode(text).ids == again.encode(text).ids
    stops = json.loads(read_back.fetch("generation_config.json").read_text())["eos_token_id"]
    assert tokenizer.token_to_id("<|end|>") in stops


def test_chat_template_and_stop_tokens(source, capsys):
    models.edit_json(source / "generation_config.json", eos_token_id=[2, 0])
    found = keys(export(capsys, source))
    assert found["chat_template"] == (source / "chat_template.jinja").read_text()
    assert [found[f"{role}_token_id"] for role in ("bos", "eos", "eot")] == [1, 2, 0]
    assert (found["pre"], found["add_bos_token"]) == ("gpt-2", False)


def test_vocab_json_and_merges(bare, capsys):
    tokenizer = vocabularies.byte_level(vocabularies.QWEN2)
    tokenizer.model.save(str(bare))
    (bare / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    assert llama_cpp.tokenize(export(capsys, bare), MIXED) == tokenizer.encode(MIXED).ids


def test_sentencepiece_keeps_scores_types_and_added_tokens(bare, capsys):
    tokenizer = vocabularies.save_sentencepiece(
        bare / "tokenizer.model.v3", control_symbols=["[INST]"], user_defined_symbols=["[REF]"]
    )
    count = len(tokenizer)
    (bare / "added_tokens.json").write_text(json.dumps({"<tool>": count, "<late>": 400}))
    added = {count + 1: {"content": "<|im_end|>", "special": True}}
    settings = {"added_tokens_decoder": added, "eos_token": "<|im_end|>", "chat_template": "{{x}}"}
    (bare / "tokenizer_config.json").write_text(json.dumps(settings))
    path = bare.with_suffix(".gguf")
    result = run(capsys, "export", "--model", bare, "--format", "gguf", "--out", path)
    assert "left out 1 added tokens that have no embedding, such as <late>" in result.err
    found = keys(path)
    assert found["scores"][:count] == [tokenizer.get_score(n) for n in range(count)]
    assert found["token_type"][:6] == [2, 3, 3, 3, 4, 6]
    assert found["token_type"][count:] == [4, 3] + [5] * (318 - count)
    assert (found["eos_token_id"], found["chat_template"]) == (count + 1, "{{x}}")
    assert llama_cpp.tokenize(path, MIXED + "<tool>") == [1, *tokenizer.encode(MIXED), count]


def test_sentencepiece_saved_by_transformers_without_its_model(bare, tmp_path, capsys):
    tokenizer = vocabularies.save_sentencepiece(bare / "tokenizer.model")
    succeeds(capsys, "export", "--model", bare, "--format", "hf", "--out", tmp_path / "hf")
    loaded = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    expected = [1, *tokenizer.encode(MIXED)]
    assert loaded.encode(MIXED) == expected
    loaded.save_pretrained(bare)
    vocabularies.save_sentencepiece(bare / "tokenizer.model", vocab_size=300)  # left from before
    assert llama_cpp.tokenize(export(capsys, bare), MIXED) == expected
    (bare / "tokenizer.model").unlink()
    assert llama_cpp.tokenize(export(capsys, bare, "--force"), MIXED) == expected


CHAT = chat("Hello there", "def f():\n    return 1", MIXED, system="Be brief")
MISTRAL_V02 = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %} [INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}\n"
)


def chat_ids(path, messages):
    """llama.cpp adds the start token itself, and takes it off the template's text."""
    # GGUFReader takes seconds over a real vocabulary. A key is followed by a type and a length.
    rest = path.read_bytes().partition(b"tokenizer.chat_template")[2]
    template = rest[12:][: int.from_bytes(rest[4:12], "little")].decode()
    (text,), _ = render_jinja_template(
        [messages], chat_template=template, bos_token="<s>", eos_token="</s>"
    )
    return llama_cpp.tokenize(path, text.removeprefix("<s>"))


@pytest.mark.parametrize("kind", ["v1", "v3", "tekken"])
def test_mistrals_own_layout_gives_mistrals_ids(kind, tmp_path, capsys):
    path = export(capsys, real.save_model(tmp_path / "source", kind))
    assert chat_ids(path, CHAT) == real.chat_ids(kind, CHAT)
    opening = CHAT[:2]
    assert llama_cpp.chat_tokens(path, *(m["content"] for m in opening)) == real.chat_ids(
        kind, opening
    )


def test_a_space_that_the_template_spells_is_not_doubled(tmp_path, capsys):
    source, path = real.save_model(tmp_path / "source", "v1"), tmp_path / "m.gguf"
    (source / "tokenizer_config.json").write_text(json.dumps({"chat_template": MISTRAL_V02}))
    result = run(capsys, "export", "--model", source, "--format", "gguf", "--out", path)
    assert "leaves out its own" in result.err
    assert chat_ids(path, CHAT[1:]) == real.chat_ids("v1", CHAT[1:])


def test_a_space_that_cannot_be_avoided_is_named(bare, capsys):
    vocabularies.save_sentencepiece(bare / "tokenizer.model")
    settings = {"legacy": False, "chat_template": "{{ bos_token }}{{ messages[0].content }}"}
    (bare / "tokenizer_config.json").write_text(json.dumps(settings))
    result = run(capsys, "export", "--model", bare, "--format", "gguf", "--out", bare / "m.gguf")
    assert "an extra space after <s>" in result.err


def test_tekken_wins_over_another_split_pattern(bare, capsys):
    vocabularies.save_tekken(bare / "tekken.json")
    vocabularies.byte_level(vocabularies.LLAMA3, True).save(str(bare / "tokenizer.json"))
    path, text = export(capsys, bare), f"[INST]{MIXED}</s>"
    expected = MistralConverter(str(bare / "tekken.json")).converted().encode(text).ids
    assert keys(path)["pre"] == "tekken"
    assert llama_cpp.tokenize(path, text) == [1, *expected]


def _sentencepiece(**changes):
    return lambda folder: vocabularies.save_sentencepiece(folder / "tokenizer.model", **changes)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda folder: None, "has no tokenizer"),
        (_sentencepiece(model_type="unigram"), "unigram"),
        (_sentencepiece(byte_fallback=False), "byte_fallback"),
        (lambda f: vocabularies.byte_level(r"\w+").save(str(f / "tokenizer.json")), r"\w+"),
        (lambda folder: (folder / "tokenizer.json").write_text("{}"), "tokenizer.json is damaged"),
        (lambda folder: (folder / "tokenizer.model").write_text("no"), "not a SentencePiece"),
        (lambda folder: (folder / "tokenizer.model").write_text(""), "not a SentencePiece"),
        (lambda folder: (folder / "tekken.json").write_text("{}"), "not a tekken"),
    ],
)
def test_refusals(make, named, bare, capsys):
    make(bare)
    out = bare.with_suffix(".gguf")
    assert named in refuses(capsys, "export", "--model", bare, "--format", "gguf", "--out", out)
