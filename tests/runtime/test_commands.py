"""`generate` and `chat`."""

import io
import re

import pytest

from tests.running import refuses, run, succeeds


def test_generate_streams_text_and_reports(capsys, buckets):
    flags = (
        "generate",
        "--model",
        buckets,
        "--prompt",
        "The",
        "--max-tokens",
        "9",
        "--effort",
        "0.5",
    )
    result = run(capsys, *flags)
    assert result.out.strip() and "Q8 buckets from" in result.err
    assert re.search(r"9 tokens, [\d.]+ tokens/s; share read: 0\.5\d+; peak memory: \d", result.err)
    one, same, other = (succeeds(capsys, *flags, "--temp", "1", "--seed", s) for s in (1, 1, 2))
    assert one == same != other


@pytest.mark.parametrize(
    ("flag", "value"), [("--effort", "0"), ("--effort", "nan"), ("--ranks", "0"), ("--temp", "-1")]
)
def test_bad_flags(capsys, buckets, flag, value):
    assert flag in refuses(capsys, "generate", "--model", buckets, "--prompt", "x", flag, value)


def test_a_prompt_that_is_empty_or_not_text(capsys, buckets):
    flags = "generate", "--model", buckets, "--ignore-chat-template", "--prompt"
    assert "UTF-8" in refuses(capsys, *flags, "caf\udce9")
    assert "prompt is empty" in run(capsys, *flags, "").err


def test_chat_remembers_resets_and_turns_the_dial(capsys, buckets, monkeypatch):
    lines = ["fox", "dog", "/effort 7", "/reset", "fox", "/effort 0.3", "dog", "/quit", "unread"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    result = run(capsys, "chat", "--model", buckets, "--max-tokens", "6")
    replies = result.out.split(">> ")[1:]
    assert replies[0] == replies[4] and replies[5] == "effort 0.3\n"
    assert re.findall(r"share read: (\d\.\d)", result.err) == ["1.0", "1.0", "1.0", "0.3"]
    assert "at most 1, not 7" in result.err

    whole = f"user: fox\nassistant: {replies[0][:-1]}\nuser: dog\n"
    flags = "--prompt", whole, "--ignore-chat-template", "--max-tokens", "6"
    assert succeeds(capsys, "generate", "--model", buckets, *flags) == replies[1]
