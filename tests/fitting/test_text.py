"""Calibration files as people save them."""

import json
import re
import string
from collections import Counter

import numpy as np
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
        json.dumps({"prompt": CHAT[:1], "completion": CHAT[1:]}),
        json.dumps({"prompt": CHAT[:1], "chosen": CHAT[1:], "rejected": SHARED[1:]}),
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
    ],
    ids=range(6),
)
def test_a_file_that_cannot_serve_is_refused_with_the_cause(tmp_path, tokenizer, content, cause):
    with pytest.raises(EffortError, match=cause):
        text.windows(saved(tmp_path, content), tokenizer, 16384, 256, print)


def varied(mark, size, seed=0):
    """Random words, with `mark` among them."""
    letters = np.random.default_rng(seed).choice([*string.ascii_letters, *"   .,", mark], size)
    return "".join(letters)


def test_a_long_text_is_sampled_from_all_over(tmp_path, tokenizer):
    path = saved(tmp_path, "".join(varied(str(n), 8000, n) for n in range(10)), "book.txt")
    windows = text.windows(path, tokenizer, 16384, 256, pytest.fail)
    assert windows.shape == (64, 256)
    assert set(tokenizer.decode(windows.ravel().tolist())) & set("56789")


def test_a_long_chat_is_sampled_from_all_over(tmp_path, tokenizer):
    chat = [m | {"content": varied(str(n), 2000, n) + "\ud83d"} for n in range(10) for m in CHAT]
    windows = text.windows(saved(tmp_path, json.dumps(chat)), tokenizer, 8192, 256, pytest.fail)
    assert set(tokenizer.decode(windows.ravel().tolist())) & set("3456789")


@pytest.mark.parametrize(
    ("texts", "why"),
    [
        (["All work and no play makes Jack a dull boy.\n" * 2000], "little variety"),
        ([[m | {"content": ""} for m in CHAT]] * 600, "little variety"),
        (["".join(np.random.default_rng(0).choice(list("01"), 20_000))], "little variety"),
        (["hello"], "is short"),
    ],
    ids=["one line", "empty chats", "two tokens", "short"],
)
def test_a_poor_text_is_made_up_with_the_built_in_one(tokenizer, texts, why):
    usual, warnings = text.windows(None, tokenizer, 16384, 256, pytest.fail).ravel(), []
    ours = text.windows(texts, tokenizer, 16384, 256, warnings.append).ravel()
    (warning,) = warnings
    kept = int(re.search(r"gives (\d+) tokens", warning)[1])
    assert why in warning and 0 < kept < len(usual) / 8
    assert len(ours) == len(usual) and (Counter(ours) - Counter(usual)).total() <= kept


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


CALL = {"type": "tool_use", "id": "1", "name": "NEEDLE", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "1"}


@pytest.mark.parametrize(
    "record",
    [
        {"system": "NEEDLE", "messages": CHAT},
        {"system": [{"type": "text", "text": "NEEDLE"}], "prompt": "a", "completion": "b"},
        {"systemInstruction": {"parts": [{"text": "NEEDLE"}]}, "contents": GEMINI},
        {"tools": [{"type": "function", "function": {"name": "NEEDLE"}}], "messages": CHAT},
        [CHAT[0], said("assistant", "b", reasoning_content="NEEDLE")],
        [CHAT[0], said("assistant", [{"type": "thinking", "thinking": "NEEDLE"}])],
        [CHAT[0], said("assistant", [CALL])],
        [*CHAT, said("user", [RESULT | {"content": "NEEDLE"}])],
        [*CHAT, said("user", [RESULT | {"content": [{"type": "text", "text": "NEEDLE"}]}])],
        [*GEMINI, {"role": "user", "parts": [{"functionResponse": {"response": {"a": "NEEDLE"}}}]}],
        {"instruction": "a", "context": "NEEDLE", "response": "b"},
        {"instruction": "a", "output": "b", "history": [["c", "NEEDLE"]]},
        {"prompt": "a", "completion": "b", "reasoning": "NEEDLE"},
        {"context": "NEEDLE", "text": "a"},
    ],
    ids=range(14),
)
def test_no_part_of_a_record_is_dropped(tokenizer, record):
    window = text.windows([record], tokenizer, 256, 256, print)[0]
    assert tokenizer.decode(window.tolist()).count("NEEDLE") == 1


@pytest.mark.parametrize("calibration", [5, b"bytes", [object()], [{"messages": 1}], []])
def test_a_python_value_that_holds_no_text_is_refused(tokenizer, calibration):
    with pytest.raises(EffortError, match="calibration"):
        text.windows(calibration, tokenizer, 256, 256, print)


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
    assert "plain text" in warnings[-1] and "alternate" in warnings[-1]


def test_a_window_begins_at_a_chat_if_the_model_has_no_opening_token(source):
    marked = with_template(source, "{{ '@' + messages[0].content + messages[1].content }}")
    marked._tokenizer.bos_token = None
    chats = [[m | {"content": varied(" ", 20, n)} for m in CHAT] for n in range(90)]
    windows = text.windows(chats, marked, 2048, 101, pytest.fail)
    assert all(marked.decode(window.tolist()).startswith("@") for window in windows)


@pytest.mark.parametrize("once", [True, False])
def test_a_window_begins_with_bos_if_only_the_template_adds_it(source, once):
    """A token that starts every turn is no BOS, whatever the tokenizer calls it."""
    turns = "{% for m in messages %}BETWEEN{{ m.role }}: {{ m.content }}{% endfor %}"
    bos = "{{ bos_token }}"
    template = bos + turns.replace("BETWEEN", "") if once else turns.replace("BETWEEN", bos)
    marked = with_template(source, template)
    for windows in (text.windows(None, marked, 4096, 64, print), text.held_out(marked, 768, 64)):
        is_bos = windows == marked.bos_token_id
        assert is_bos[:, 0].all() == once and not is_bos[:, :2].all(axis=1).any()


def test_the_shipped_text_has_chats_that_go_through_the_template(tokenizer):
    windows = text.windows(None, tokenizer, 8192, None, print)
    assert windows.shape == (16, 512)
    assert "\nassistant: " in tokenizer.decode(windows.ravel().tolist())
