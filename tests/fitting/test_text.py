"""Calibration files as people save them."""

import json

import pytest

from effort import EffortError
from effort.io.folders import Folder
from effort.quantize import text
from effort.text.tokenizer import load_tokenizer

CHAT = [{"role": "user", "content": "Où?"}, {"role": "assistant", "content": "Here."}]
SHARED = [{"from": "human", "value": "Où?"}, {"from": "gpt", "value": "Here."}]
IN_PARTS = [{"role": "User", "content": [{"type": "text", "text": "Où?"}, {"type": "image"}]}]
GEMINI = [{"role": "user", "parts": [{"text": "Où?"}]}, {"role": "model", "parts": ["Here."]}]


def node(parent, role, words):
    return {"parent": parent, "message": {"author": {"role": role}, "content": {"parts": [words]}}}


TREE = {
    "root": {"parent": None, "message": None},
    "hidden": node("root", "system", ""),
    "question": node("hidden", "user", "Où?"),
    "kept": node("question", "assistant", "Here."),
    "left": node("question", "assistant", "There."),
}


@pytest.fixture(scope="module")
def tokenizer(saved_mistral):
    config = json.loads((saved_mistral / "config.json").read_text())
    return load_tokenizer(Folder(saved_mistral), config)


def saved(tmp_path, content, name="chats.jsonl"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


@pytest.mark.parametrize(
    "content",
    [
        json.dumps({"id": 1, "messages": CHAT}) + "\n",
        "\ufeff\r\n" + json.dumps({"messages": CHAT}, ensure_ascii=False) + "\r\n\r\n",
        json.dumps([{"messages": CHAT}], indent=2),
        json.dumps(CHAT),
        "\n".join(map(json.dumps, CHAT)),
        json.dumps({"conversations": SHARED}),
        json.dumps({"messages": IN_PARTS + CHAT[1:]}),
        json.dumps({"contents": GEMINI}),
        json.dumps([{"title": "From ChatGPT", "mapping": TREE, "current_node": "kept"}]),
        json.dumps({"prompt": "Où?", "completion": "Here."}),
        json.dumps({"instruction": "Où?", "input": "", "output": "Here."}),
    ],
)
def test_every_way_to_save_a_chat_reads_alike(tmp_path, content):
    assert text.read(saved(tmp_path, content)) == [CHAT]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"text": "a"}\n{"text": "b', "line 2"),
        ('{"text": "a"}\n\n{"body": "b"}', "line 3: a record needs"),
        ('{"role": "user", "body": "a"}', 'line 1: a message needs "content"'),
        ("[" * 100_000, "not JSON"),
        ('{"text": "a"}'.encode("utf-16"), "UTF-8"),
        ("", "has 0 tokens"),
        ('{"text": "Too short"}', "a fit needs 2048"),
    ],
    ids=range(7),
)
def test_a_file_that_cannot_serve_is_refused_with_the_cause(tmp_path, tokenizer, content, cause):
    with pytest.raises(EffortError, match=cause):
        text.windows(saved(tmp_path, content), tokenizer, 16384, 256, print)


def test_a_long_text_is_sampled_from_all_over_and_a_short_one_warns(tmp_path, tokenizer):
    path, warnings = saved(tmp_path, "".join(c * 8000 for c in "0123456789"), "book.txt"), []
    windows = text.windows(path, tokenizer, 16384, 256, warnings.append)
    assert windows.shape == (64, 256) and not warnings
    assert set(tokenizer.decode(windows.ravel().tolist())) & set("56789")
    text.windows(path, tokenizer, 1 << 18, 256, warnings.append)
    assert "has only 80" in warnings[0]


def test_a_long_chat_is_sampled_from_all_over(tmp_path, tokenizer):
    chat = [m | {"content": c * 2000 + "\ud83d"} for c in "0123456789" for m in CHAT]
    windows = text.windows(saved(tmp_path, json.dumps(chat)), tokenizer, 8192, 256, pytest.fail)
    assert set(tokenizer.decode(windows.ravel().tolist())) & set("3456789")


def with_template(source, template):
    (source / "chat_template.jinja").write_text(template)
    return load_tokenizer(Folder(source), json.loads((source / "config.json").read_text()))


def test_a_template_that_prints_the_date_always_gets_the_same(source):
    dated = with_template(source, "{{ 'On ' + strftime_now('%B %d, %Y') + messages[1].content }}")
    assert dated.decode(text.encode(CHAT, dated)) == "On January 01, 2025Here."


def test_a_chat_that_the_template_refuses_is_read_as_text(tmp_path, source):
    strict = with_template(source, "{{ raise_exception('roles must alternate') }}")
    path, warnings = saved(tmp_path, json.dumps([CHAT] * 400)), []
    assert "Here." in strict.decode(
        text.windows(path, strict, 2048, 256, warnings.append)[0].tolist()
    )
    assert len(warnings) == 1 and "plain text" in warnings[0] and "alternate" in warnings[0]


def test_a_window_begins_at_a_chat_if_the_model_has_no_opening_token(tmp_path, source):
    marked = with_template(source, "{{ '@' + messages[0].content + messages[1].content }}")
    marked._tokenizer.bos_token = None
    windows = text.windows(saved(tmp_path, json.dumps([CHAT] * 900)), marked, 2048, 101, print)
    assert all(marked.decode(window.tolist()).startswith("@") for window in windows)


def test_the_shipped_text_has_chats_that_go_through_the_template(tokenizer):
    windows = text.windows(None, tokenizer, 8192, None, print)
    assert windows.shape == (16, 512)
    assert "\nassistant: " in tokenizer.decode(windows.ravel().tolist())
