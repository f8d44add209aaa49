"""However Mistral's tokenizers lie in a folder, they give what mistral-common gives."""

import functools
import json
import logging
from unittest import mock

import pytest
import tokenizers
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers.integrations.mistral.tokenizer import MistralConverter

from effort.errors import EffortError
from effort.io.folders import Folder
from effort.text.messages import new_call_id
from effort.text.tokenizer import load_tokenizer
from tests import mistral_tokenizers as real
from tests.exchange.vocabularies import LLAMA3, MIXED

WORDS = [
    "Hello", "there", " ", "  ", " " * 19, "\n", "\n\n", "\t", "def f():\n    return 1", "x's",
    "12345", "Привет, мир", "नमस्ते दुनिया", "你好", "مرحبا", "🦊", "naïve", "[INST]", "</s>",
    "<s>", "[TOOL_CALLS]", "a/b//", "HTTPServer", "====", "\r\n", "{{ x }}", "\0", "▁",
]  # fmt: skip
TEXTS = st.lists(
    st.sampled_from(WORDS) | st.text(st.characters(categories="LMNPZ"), min_size=1, max_size=4),
    min_size=1,
    max_size=6,
).map("".join)
TOOLS = [{
    "type": "function",
    "function": {"name": "add", "description": "Sum", "parameters": {"type": "object"}},
}]  # fmt: skip


def chat(*turns, system=None):
    roles = ("user", "assistant")
    messages = [{"role": roles[n % 2], "content": text} for n, text in enumerate(turns)]
    return [{"role": "system", "content": system}, *messages] if system else messages


@st.composite
def chats(draw):
    replies = TEXTS.filter(lambda text: text.strip(" "))
    turns = [draw(replies if n % 2 else TEXTS) for n in range(draw(st.sampled_from([1, 3, 5])))]
    return chat(*turns, system=draw(st.none() | TEXTS))


def load(folder):
    return load_tokenizer(Folder(folder), {"model_type": "mistral"})


def own(folder, kind):
    real.put(folder, kind)


def renamed(folder, kind):
    (real.put(folder, kind) / real.KINDS[kind][0]).rename(folder / "tokenizer.model")


def templated(folder, kind):
    (real.put(folder, kind) / "chat_template.jinja").write_text(real.template(kind))


def resaved(folder, kind):
    """LlamaTokenizer ranks the merges of spaces wrongly."""
    renamed(folder, kind)
    loaded = transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    loaded.chat_template = real.template(kind)
    loaded.save_pretrained(folder)
    (folder / "tokenizer.model").unlink()


def legacy(folder, kind):
    """As transformers 4 saved it: a space goes before every run of text."""
    resaved(folder, kind)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    steps = tokenizers.normalizers
    tokenizer.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    tokenizer.pre_tokenizer = None
    tokenizer.save(str(folder / "tokenizer.json"))


@functools.cache
def _with_llamas_pattern():
    converted = MistralConverter(real.path("tekken")).converted()
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(LLAMA3), "isolated")
    converted.pre_tokenizer[0] = split
    converted.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    return converted.to_str()


def wrong_pattern(folder, kind):
    templated(folder, kind)
    (folder / "tokenizer.json").write_text(_with_llamas_pattern())


def only_wrong_pattern(folder, kind):
    wrong_pattern(folder, kind)
    (folder / "tekken.json").unlink()


SLOW = pytest.mark.slow  # the whole of tekken takes seconds to load
LAYOUTS = [
    ("v1", own), ("v3", own), ("tekken", own), ("v7", renamed), ("v3", templated),
    ("v3", resaved), ("v1", legacy), ("tekken", wrong_pattern), ("tekken", only_wrong_pattern),
    pytest.param("whole tekken", own, marks=SLOW),
]  # fmt: skip


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    made = {}

    def get(kind, layout=own):
        if (kind, layout) not in made:
            folder = tmp_path_factory.mktemp("tokenizer")
            layout(folder, kind)
            with mock.patch.object(logging.Logger, "warning") as warning:
                made[kind, layout] = load(folder)
            assert not warning.called  # such as transformers' about an incorrect regex
        return made[kind, layout]

    return get


@pytest.mark.parametrize(("kind", "layout"), LAYOUTS)
@settings(max_examples=10)
@given(messages=chats())
@example(messages=chat(MIXED, "def f():\n    return 1  ", " नमस्ते </s> ", system="Be brief "))
def test_chats_and_texts_have_mistral_commons_ids(loaded, kind, layout, messages):
    tokenizer = loaded(kind, layout)
    if tokenizer.chat_template:  # which keeps the spaces that end a reply, and wins
        for reply in messages[-2::-2]:
            reply["content"] = reply["content"].rstrip(" ")
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert ids == real.chat_ids(kind, messages)
    spelled = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert tokenizer.encode(spelled, add_special_tokens=False) == ids
    text = messages[-1]["content"].replace("[", "(").replace("<", "(")
    plain = real.reference(kind).instruct_tokenizer.tokenizer
    assert tokenizer.encode(text) == plain.encode(text, bos=True, eos=False)


def streamed(detokenizer, tokens):
    text = ""
    for token in tokens:
        detokenizer.add_token(token)
        text += detokenizer.last_segment
    detokenizer.finalize()
    return text + detokenizer.last_segment


@pytest.mark.parametrize("kind", ["v1", "v3", "tekken", pytest.param("whole tekken", marks=SLOW)])
@settings(max_examples=40)
@given(text=TEXTS, noise=st.lists(st.integers(771, 1300) | st.integers(1000, 31999), max_size=8))
@example(text="def f():\n    return 1", noise=[])
def test_a_streamed_reply_spells_its_tokens(loaded, kind, text, noise):
    tokenizer, plain = loaded(kind), real.reference(kind).instruct_tokenizer.tokenizer
    tokens = plain.encode(text, bos=False, eos=False)
    assert streamed(tokenizer.detokenizer, tokens) == text
    tokens += [token for token in noise if not plain.is_special(token)]
    assert streamed(tokenizer.detokenizer, tokens) == plain.decode(tokens)
    start = plain.encode("a", bos=False, eos=False)
    assert "a" + streamed(tokenizer.continuing_detokenizer(), tokens) == plain.decode(
        start + tokens
    )


def test_padding_spells_nothing(loaded):
    tokenizer = loaded("v1")
    assert tokenizer.token_count == 32000
    assert [tokenizer.token_bytes(n) for n in (2, 258, 733, 32000)] == [
        b"</s>",
        b"\xff",
        b" [",
        b"",
    ]
    assert streamed(tokenizer.detokenizer, [32063, *tokenizer.encode("a b")[1:], 32000]) == "a b"


@pytest.mark.parametrize("layout", [own, templated])
def test_no_space_follows_a_control_token(loaded, layout):
    tokenizer, messages = loaded("v3", layout), chat("Hello there", "Hi you", "Why?")
    expected = [1, 3, 23325, 1504, 4, 16127, 1136, 2, 3, 5083, 29572, 4]
    assert tokenizer.apply_chat_template(messages) == expected
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    assert tokenizer.encode(text, add_special_tokens=False) == expected


def test_a_checkpoints_own_template_wins(loaded):
    """mistral-common drops the spaces that end a reply, and this template keeps them."""
    ids = loaded("v3", templated).apply_chat_template(chat("a", "b ", "c"))
    assert ids == [1, 3, 1032, 4, 1055, 29473, 2, 3, 1045, 4]


def test_a_fine_tune_keeps_its_added_tokens_and_gets_no_chat_of_mistrals(tmp_path):
    names = ["<|im_end|>", "<|im_start|>"]
    added = {32000 + n: {"content": name, "special": True} for n, name in enumerate(names)}
    given = {"added_tokens_decoder": added, "eos_token": names[0], "legacy": False}
    given |= {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": True}
    (real.put(tmp_path, "v1") / "tokenizer_config.json").write_text(json.dumps(given))
    tokenizer, text = load(tmp_path), "Hi<|im_start|>user\nHi<|im_end|>"
    assert tokenizer.encode(text) == [1, 15359, 32001, 1838, 13, 23809, 32000]
    assert (tokenizer.eos_token_ids, tokenizer.token_count) == ({32000}, 32002)
    assert not tokenizer.has_chat_template


def call_and_result(call_id, content=None):
    function = {"name": "add", "arguments": '{"a": "é"}'}
    calls = [{"id": call_id, "type": "function", "function": function}]
    return [
        *chat("Add"),
        {"role": "assistant", "content": content, "tool_calls": calls},
        {"role": "tool", "tool_call_id": call_id, "content": "3"},
    ]


@pytest.mark.parametrize(
    ("kind", "layout"),
    [("v3", own), ("v7", renamed), ("tekken", own), ("tekken", wrong_pattern)],
)
def test_tools_go_in_and_calls_come_out(loaded, kind, layout):
    tokenizer = loaded(kind, layout)
    messages = call_and_result(new_call_id())
    ids = tokenizer.apply_chat_template(messages, tools=TOOLS)
    assert ids == real.chat_ids(kind, messages, TOOLS)
    (start,) = tokenizer.tool_call_start_tokens
    reply = streamed(tokenizer.detokenizer, ids[ids.index(start) : ids.index(2)])
    call = tokenizer.tool_parser(reply.removeprefix(tokenizer.tool_call_start), TOOLS)
    assert (call["name"], call["arguments"]) == ("add", {"a": "é"})


def test_chats_that_mistral_common_alone_would_refuse(loaded):
    tokenizer = loaded("v3")
    text = tokenizer.apply_chat_template(call_and_result("call_01-long", "On it"), tokenize=False)
    (call,) = json.loads(text.partition("[TOOL_CALLS]")[2].partition("</s>")[0])
    assert len(call["id"]) == 9 and text.count(call["id"]) == 2
    assert tokenizer.apply_chat_template(chat("a", "", "b")) == real.chat_ids("v3", chat("a\n\nb"))
    assert tokenizer.tool_parser("add[CALL_ID]a1b2c3d4e[ARGS]{}")["name"] == "add"


@pytest.mark.parametrize(
    ("kind", "messages", "options", "named"),
    [
        ("v1", chat("a"), {"tools": TOOLS}, "no place for tools"),
        ("v3", chat("a"), {"style": "terse"}, "no setting 'style'"),
        ("v3", chat("a"), {"reasoning_effort": "high"}, "reasoning_effort"),
        ("v3", chat("a", "b"), {"add_generation_prompt": True}, "message last"),
        ("v3", [{"role": "judge", "content": "a"}], {}, "judge"),
        ("v3", chat([{"type": "image_url", "image_url": {"url": "x"}}]), {}, "not 'image_url'"),
    ],
)
def test_refusals(loaded, kind, messages, options, named):
    with pytest.raises(EffortError, match=named) as refusal:
        loaded(kind).apply_chat_template(messages, **options)
    assert "\n" not in str(refusal.value)
