"""`generate` and `chat`."""

import io
import re

import pytest

from effort.convert import convert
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
    ("flag", "value"),
    [
        *(("--effort", "0"), ("--effort", "nan"), ("--ranks", "0"), ("--temp", "-1")),
        *(("--prompt-effort", "2"), ("--draft-effort", "1"), ("--threads", "0")),
        *(("--chat-template-config", "[1]"), ("--kv-bits", "7"), ("--min-p", "2")),
    ],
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
    assert succeeds(capsys, "generate", "--model", buckets, *flags).lstrip() == replies[1].lstrip()


def generate(capsys, folder, *flags, prompt="The quick fox"):
    return run(
        capsys, "generate", "--model", folder, "--prompt", prompt, "--max-tokens", 12, *flags
    )


def chat(capsys, monkeypatch, folder, lines, *flags):
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    result = run(capsys, "chat", "--model", folder, "--max-tokens", 6, *flags)
    return result._replace(out=result.out.split(">> ")[1:])


def test_each_flag_reaches_the_reply(capsys, buckets):
    def text(*flags):
        return generate(capsys, buckets, *flags).out

    greedy, hot = text(), ("--temp", 3, "--seed", 1)
    assert greedy == text(*hot, "--top-k", 1) == text(*hot, "--min-p", 1) != text(*hot)
    assert greedy != text("--prompt-effort", 0.1)
    assert greedy != text("--repetition-penalty", 0.01)
    drafted = generate(capsys, buckets, "--draft-effort", 0.5)
    assert drafted.out == greedy and re.search(r"; drafts accepted: \d+ of \d+\n", drafted.err)
    quantized = generate(capsys, buckets, "--kv-bits", 8, "--quantized-kv-start", 0)
    assert "cannot take --kv-bits 8" in quantized.err


def test_stdin_with_a_bom_and_crlf(capsys, buckets, monkeypatch):
    clean = generate(capsys, buckets, prompt="café\nfox\n")
    saved = io.BytesIO("café\r\nfox\r\n".encode("utf-8-sig"))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(saved, "latin-1", newline="\n"))
    piped = generate(capsys, buckets, prompt="-")
    counts = [re.search(r"prompt: \d+", result.err)[0] for result in (clean, piped)]
    assert piped.out == clean.out and counts[0] == counts[1]


def test_the_context_is_a_limit(capsys, buckets):
    flags = "generate", "--model", buckets, "--ignore-chat-template", "--prompt", "Z" * 300
    assert "has 300 tokens and the context holds 256" in refuses(capsys, *flags)
    result = run(capsys, *flags, "--max-context", 302)
    assert "made for a context of 256" in result.err and "reply: 2 tokens" in result.err
    assert "the reply stopped where the context ends" in result.err


def test_templates_and_their_absence(capsys, source, tmp_path):
    template = source / "chat_template.jinja"
    template.write_text("{{ opening }}{{ messages[-1].content }}")
    convert(source, tmp_path / "with", q8=True, quiet=True)
    variables = "--chat-template-config", '{"opening": "ZZZZ"}'
    assert "prompt: 5 tokens" in generate(capsys, tmp_path / "with", *variables, prompt="Z").err
    replacing = "--chat-template-config", '{"chat_template": "x"}'
    assert "chat_template cannot be set" in generate(capsys, tmp_path / "with", *replacing).err

    template.unlink()
    convert(source, bare := tmp_path / "with\x1b[2Jout", q8=True, quiet=True)
    result = generate(capsys, bare, "--system-prompt", "Be brief")
    assert result.code == 0 and "--system-prompt is left out: it needs a chat" in result.err
    assert "with\\x1b[2Jout" in result.err and "\x1b" not in result.err


def test_retry_replaces_the_last_reply_and_leaves_the_dial(capsys, buckets, monkeypatch):
    lines = ["/retry", "fox", "/retry 9", "/retry 1", "dog"]
    retried = chat(capsys, monkeypatch, buckets, lines, "--effort", 0.1)
    direct = chat(capsys, monkeypatch, buckets, ["fox", "/effort 0.1", "dog"])
    assert retried.out[1] != retried.out[3] == direct.out[0] and retried.out[4] == direct.out[2]
    assert "no message to answer again" in retried.err and "not 9" in retried.err


def test_a_conversation_that_outgrows_the_context_drops_its_oldest_turns(
    capsys, buckets, monkeypatch
):
    first, second, third = "Z" * 120, "Y" * 30, "X" * 40
    long = chat(capsys, monkeypatch, buckets, [first, second, third])
    assert long.err.count("its oldest turn is dropped") == 1
    kept = f"user: {second}\nassistant: {long.out[1][:-1]}\nuser: {third}\n"
    alone = generate(capsys, buckets, "--ignore-chat-template", "--max-tokens", 6, prompt=kept)
    assert long.out[2].lstrip() == alone.out.lstrip()
    too_long = chat(capsys, monkeypatch, buckets, ["fox", "Z" * 300])
    assert too_long.code == 1 and "holds 256" in too_long.err and "dropped" not in too_long.err


def test_no_verify_skips_the_checksums(capsys, source, out):
    convert(source, out, q8=True, quiet=True)
    shard = next(out.glob("buckets-*.safetensors"))
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)
    refused = generate(capsys, out)
    assert refused.code == 1 and shard.name in refused.err
    assert generate(capsys, out, "--no-verify").code == 0


def test_the_adapter_and_the_threads_reach_the_loader(capsys, buckets, tmp_path):
    flags = "generate", "--model", buckets, "--prompt", "x"
    assert str(tmp_path / "lora") in refuses(capsys, *flags, "--adapter-path", tmp_path / "lora")
    assert "threads" in refuses(capsys, *flags, "--threads", 10**6)
