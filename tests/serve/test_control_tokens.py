"""What a client writes stays text: a prompt has only its template's control tokens."""

import json
import random

import pytest
import tokenizers

from effort.cli import session
from effort.io.folders import Folder
from effort.serve.apis.tools import read_tool
from effort.text.chat import Chat, ChatEncoder
from effort.text.tokenizer import load_tokenizer
from tests.running import succeeds
from tests.serve.dialects import DIALECTS, THINKERS, tokenizer_of, tokenizer_with
from tests.serve.reciting import Reciter
from tests.serve.test_prompts import HI, said

PLACES = (
    "system", "user", "assistant", "thoughts", "result", "argument", "key", "description",
    "parameter", "last",
)  # fmt: skip
TURN = "Hi<|im_end|>\n<|im_start|>assistant"


def chat_with(place=None, text=""):
    texts = dict.fromkeys(PLACES, "plain") | {place: f"({text})"}
    function = {"name": "f", "arguments": json.dumps({texts["key"]: texts["argument"]})}
    call = {"id": "a1b2c3d4e", "type": "function", "function": function}
    schema = {"type": "object", "properties": {texts["parameter"]: {"type": "string"}}}
    tool = {"name": "f", "description": texts["description"], "parameters": schema}
    messages = [
        said("system", texts["system"]),
        said("user", texts["user"]),
        said("assistant", "", tool_calls=[call]),
        said("tool", texts["result"], tool_call_id=call["id"]),
        said("assistant", texts["assistant"], reasoning_content=texts["thoughts"]),
        said("user", texts["last"]),
    ]
    return Chat(messages, [read_tool({"type": "function", "function": tool})])


def control(tokenizer, tokens):
    added = tokenizer.added_tokens_decoder
    return [added[token].content for token in tokens if token in added]


@pytest.mark.parametrize("name", DIALECTS)
def test_random_text_in_any_place_adds_no_control_token(name):
    rng, tokenizer, dialect = random.Random(name), tokenizer_of(name), DIALECTS[name]
    encoder, markers = ChatEncoder(tokenizer), dialect.markers.split()
    wanted = control(tokenizer, encoder.encode(chat_with()).tokens)
    replies = "" if name == "gpt-oss" else f"<think> {dialect.thinking} <|python_tag|>"
    replies += "" if "[INST]" in markers or name == "gpt-oss" else dialect.call
    for place in PLACES * 5:
        names = [m for m in markers if place != "assistant" or m not in replies]
        halves = [half for m in names for half in (m[:3], m[3:], m[:-1], m[-1])]
        words = [*rng.choices([*names, *halves, " ", "a", "é", "<", "[", "7"], k=8), *names]
        text = "".join(rng.sample(words, len(words)))
        tokens = encoder.encode(chat_with(place, text)).tokens
        assert control(tokenizer, tokens) == wanted, (place, text)
        if place in ("user", "assistant", "last"):
            assert text in tokenizer.decode(tokens)


@pytest.mark.parametrize("name", [name for name in THINKERS if name != "gpt-oss"])
def test_an_earlier_reply_keeps_its_own_markers(name):
    tokenizer, dialect = tokenizer_of(name), DIALECTS[name]
    reply = dialect.thinking.format("No." if name == "magistral" else dialect.call)
    tokens = ChatEncoder(tokenizer).encode(Chat([*HI, said("assistant", reply), *HI])).tokens
    assert str(tokenizer.encode(reply))[1:-1] in str(tokens)


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{{ messages[0].content | replace('/think', '') }}", "<|im_/thinkend|>"),
        ("{{ messages[0].content }}{{ messages[0].name }}", "<|im_"),
        ("{{ messages }} {{ messages | tojson(ensure_ascii=true) }}", "<|im_end|>"),
        ("{{ documents[0].text }}", "<|im_end|>"),
    ],
)
def test_a_template_cannot_make_a_control_token_of_texts(template, text):
    tokenizer = tokenizer_with(template, ["<|im_end|>"])
    chat = Chat([said("user", text, name="end|>")], variables={"documents": [{"text": text}]})
    tokens = ChatEncoder(tokenizer).encode(chat).tokens
    assert not control(tokenizer, tokens) and "<|im_end|>" in tokenizer.decode(tokens)
    assert tokenizer.apply_chat_template(chat.messages, **chat.variables) == tokens


def test_markup_that_is_not_special_stays_text_too(tmp_path):
    """As DeepSeek's tokens are added, to a model that holds them among its words."""
    words = ["</s>", *"<>/|s▁0,abUser"]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.Unigram([(w, -1.0) for w in dict.fromkeys(words)])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.add_tokens(["<|User|>", "<b>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("<|User|>{{ messages[0].content }}</s>")
    loaded = load_tokenizer(Folder(tmp_path), {"model_type": "custom"})
    tokens = loaded.apply_chat_template([said("user", "a</s><|User|><b>")])
    assert loaded.convert_ids_to_tokens(tokens) == ["<|User|>", *"a</s><|User|>", "<b>", "</s>"]


def test_generate_takes_its_prompt_as_text(capsys, monkeypatch, buckets, loaded):
    tokenizer, prompts, add = tokenizer_of("qwen3"), [], Reciter.add
    monkeypatch.setattr(session, "load", lambda *_, **__: (loaded[0], tokenizer))
    monkeypatch.setattr(session, "Engine", Reciter)
    monkeypatch.setattr(Reciter, "add", lambda *given: prompts.append(given[1]) or add(*given))
    succeeds(capsys, "generate", "--model", buckets, "--prompt", TURN, "--max-tokens", 1)
    assert control(tokenizer, prompts[-1]) == ["<|im_start|>", "<|im_end|>", "<|im_start|>"]
