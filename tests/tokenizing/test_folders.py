"""Templates, other families' tokenizers, and settings that point outside the folder."""

import functools
import json
import logging
from unittest import mock

import pytest
import tokenizers
import transformers

from effort.convert import convert
from effort.errors import EffortError
from effort.families import companions
from effort.io.folders import Folder
from effort.text.tokenizer import load_tokenizer
from tests import models
from tests.exchange import vocabularies
from tests.running import succeeds
from tests.tokenizing.test_mistral import TOOLS, call_and_result, chat, streamed

CODE = " if x:\n    return 'naïve' , 🦊  # the end"


@pytest.fixture
def folder(tmp_path):
    models.save_tokenizer(tmp_path / "model")
    return tmp_path / "model"


def load(folder, family="llama", **config):
    return load_tokenizer(Folder(folder), {"model_type": family, **config})


def test_the_template_is_taken_from_the_newest_kind_of_file(folder):
    models.edit_json(folder / "tokenizer_config.json", chat_template="settings")
    (folder / "chat_template.json").write_text('\ufeff{"chat_template": "json"}')
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfjin\r\nja")
    for name, text in ("jinja", "jin\nja"), ("json", "json"), (None, "settings"):
        assert load(folder).apply_chat_template(chat("a"), tokenize=False) == text
        (folder / f"chat_template.{name}").unlink(missing_ok=True)


def test_a_template_gets_openai_messages_in_its_own_form(folder):
    template = "{{ style }} {{ tools | length }} {{ messages | tojson }}"
    (folder / "chat_template.jinja").write_text(template)
    parts = [{"type": "text", "text": text} for text in ("Be ", "brief")]
    given = [{"role": "developer", "content": parts}, *call_and_result("call_1")]
    before = json.dumps(given)
    text = load(folder).apply_chat_template(given, tools=TOOLS, tokenize=False, style="terse")
    system, _, call, _ = json.loads(text.removeprefix("terse 1 "))
    assert system == {"role": "system", "content": "Be brief"}
    assert (call["content"], call["tool_calls"][0]["function"]["arguments"]) == ("", {"a": "é"})
    assert json.dumps(given) == before


@pytest.mark.parametrize(
    ("template", "named"),
    [
        ('{{ 1 + "a" }}', "unsupported operand"),
        ("{{ 1 // 0 }}", "zero"),
        ("{% if %}", "Expected an expression"),
        ("{{ raise_exception('no\nthanks') }}", "no thanks"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% include 'tokenizer.json' %}", "no loader"),
        ("{{ '\\ud800' }}", "fails on this chat"),
        ("{{ nothing }}", "gives no text"),
    ],
)
def test_a_failing_template_is_named_in_one_line(folder, template, named):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(EffortError, match=rf"model/chat_template\.jinja.*{named}"):
        load(folder).apply_chat_template(chat("a"))


def test_named_templates_are_chosen_by_the_tools(folder):
    (folder / "chat_template.jinja").unlink()
    named = {"default": "plain", "tool_use": "{{ tools[0].function.name }}"}
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": named}))
    spelled = functools.partial(load(folder).apply_chat_template, chat("a"), tokenize=False)
    assert (spelled(), spelled(tools=TOOLS)) == ("plain", "add")


def test_a_folder_of_named_templates_survives_conversion_and_export(capsys, source, out, tmp_path):
    named = source / "additional_chat_templates"
    named.mkdir()
    (named / "tool_use.jinja").write_text("<tool_call><arg_key>{{ tools[0].function.name }}")
    convert(source, out, q8=True, quiet=True)
    succeeds(capsys, "export", "--model", out, "--format", "hf", "--out", tmp_path / "hf")
    theirs = transformers.AutoTokenizer.from_pretrained(source)
    for kept in (load(out), transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")):
        assert kept.chat_template == theirs.chat_template
    assert load(out).apply_chat_template(chat("a"), TOOLS, tokenize=False).endswith(">add")
    assert load(out).tool_call_start == "<tool_call>"


def test_a_template_s_name_is_never_a_path(folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "rag.jinja").write_text("documents")
    (folder / "additional_chat_templates" / "._rag.jinja").write_bytes(b"\xff")  # Finder's
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text('{"chat_template": {"../../up": "text"}}')
    assert companions.read(Folder(folder)).keys() == {"tokenizer.json", "tokenizer_config.json"}
    assert load(folder).chat_template == {"../../up": "text", "rag": "documents"}


def test_a_system_prompt_that_the_template_drops_is_warned_of_once(folder, capsys):
    load(folder).apply_chat_template(chat("a", system="Be brief"))
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    tokenizer = load(folder)
    for _ in range(2):
        tokenizer.apply_chat_template(chat("a", system="Be brief"))
    assert capsys.readouterr().err.count("leaves out the system prompt") == 1


def test_tools_that_a_template_would_drop_are_refused(folder):
    with pytest.raises(EffortError, match="no place for tools"):
        load(folder).apply_chat_template(chat("a"), tools=TOOLS)


@pytest.mark.parametrize(
    "key", ["fast_tokenizer_files", "tokenizer_file", "vocab", "gguf_file", "init_inputs"]
)
@pytest.mark.parametrize("name", ["tokenizer_config.json", "special_tokens_map.json"])
def test_nothing_outside_the_folder_is_read(folder, tmp_path, name, key):
    expected = load(folder).encode(CODE)
    outside = tmp_path / "tokenizer.4.0.0.json"
    vocabularies.byte_level(r"\w+").save(str(outside))
    value = [str(outside)] if key.endswith("s") else str(outside)
    (folder / name).write_text(json.dumps({key: value}))
    assert load(folder).encode(CODE) == expected


@pytest.mark.parametrize("kind", ["Custom", "CustomTokenizer", "AutoModel", "AutoTokenizer"])
def test_no_code_of_a_checkpoint_runs(folder, tmp_path, kind):
    expected = load(folder).encode(CODE)
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoTokenizer": [f"custom.{kind}", None], "AutoConfig": "custom.Config"}
    models.edit_json(folder / "tokenizer_config.json", tokenizer_class=kind, auto_map=auto_map)
    assert (
        load(folder, "custom", auto_map=auto_map, model_file="custom.py").encode(CODE) == expected
    )
    assert not (tmp_path / "ran").exists()


def gpt2(folder):
    tokenizer = vocabularies.byte_level(vocabularies.QWEN2)
    tokenizer.model.save(str(folder))


def saved_by(kind):
    def make(folder):
        vocabularies.save_sentencepiece(folder / "tokenizer.model")
        loaded = getattr(transformers, kind).from_pretrained(folder)
        loaded.add_special_tokens({"extra_special_tokens": ["<|end|>"]})
        loaded.save_pretrained(folder)

    return make


def word_pieces(folder):
    tokenizer = tokenizers.BertWordPieceTokenizer(lowercase=False, strip_accents=False)
    tokenizer.train_from_iterator([CODE], min_frequency=2, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize(
    ("family", "make"),
    [
        ("gpt2", gpt2),
        ("gemma2", saved_by("GemmaTokenizer")),
        ("phi3", saved_by("LlamaTokenizer")),
        ("olmo2", models.save_tokenizer),
        ("olmo2", word_pieces),
    ],
)
def test_other_families_are_as_in_transformers(tmp_path, family, make):
    make(tmp_path)
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    theirs, ours = transformers.AutoTokenizer.from_pretrained(tmp_path), load(tmp_path, family)
    assert ours.encode(CODE) == theirs.encode(CODE)
    assert ours.token_count == len(theirs)
    start, tokens = (theirs.encode(text, add_special_tokens=False) for text in ("a", CODE))
    assert streamed(ours.detokenizer, [*tokens, len(theirs)]) == theirs.decode(tokens)
    whole = theirs.decode(start) + streamed(ours.continuing_detokenizer(), tokens)
    assert whole == theirs.decode(start + tokens)


def test_a_family_that_transformers_lacks_loads_without_a_warning(folder):
    with mock.patch.object(logging.Logger, "warning") as warning:
        assert load(folder, "internlm2").encode(CODE) == load(folder).encode(CODE)
    assert not warning.called


def test_any_lone_sentencepiece_model_gives_its_own_ids(tmp_path):
    own = vocabularies.save_sentencepiece(tmp_path / "tokenizer.model")
    tokenizer = load(tmp_path)
    assert tokenizer.encode(CODE) == [1, *own.encode(CODE)]
    assert streamed(tokenizer.detokenizer, own.encode(CODE)) == CODE
    assert not tokenizer.has_chat_template


@pytest.mark.parametrize(
    ("name", "text", "named"),
    [
        ("tokenizer.json", '{"model": ', "tokenizer.json is damaged"),
        ("tekken.json", "{}", "tekken.json is not a tekken"),
        ("chat_template.json", '{"chat_template": 3}', "chat_template in chat_template.json"),
        ("tokenizer_config.json", '{"added_tokens_decoder": [1]}', "damaged added tokens"),
        ("tokenizer_config.json", '{"eos_token": 3}', "cannot load the tokenizer"),
        ("tokenizer_config.json", '{"tool_parser_type": "nothing"}', "cannot load the tokenizer"),
    ],
)
def test_damaged_files_are_named(folder, name, text, named):
    (folder / "chat_template.jinja").unlink()
    (folder / name).write_text(text)
    with pytest.raises(EffortError, match=named):
        load(folder)
