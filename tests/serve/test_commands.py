"""`chat` and `generate`, which read replies and hold them to a schema as the server does."""

import io
import json

import jsonschema
import pytest

from effort.cli import session
from tests.running import refuses, run, succeeds
from tests.serve.dialects import DIALECTS, THINKERS, tokenizer_of
from tests.serve.reciting import Reciter
from tests.serve.test_constraints import CITY


@pytest.mark.parametrize("name", THINKERS)
def test_chat_shows_thoughts_apart_and_keeps_only_the_answer(
    capsys, monkeypatch, buckets, loaded, name
):
    engines, dialect = [], DIALECTS[name]

    def engine(*arguments, **options):
        engines.append(Reciter(*arguments, **options))
        engines[0].script = dialect.thinking.format(dialect.answer.format("Noon."))
        return engines[0]

    monkeypatch.setattr(session, "load", lambda *_, **__: (loaded[0], tokenizer_of(name)))
    monkeypatch.setattr(session, "Engine", engine)
    monkeypatch.setattr("sys.stdin", io.StringIO("Time?\nAgain?\n"))
    code, out, err = run(capsys, "chat", "--model", buckets, "--max-context", 1000)
    assert (code, out.replace(">> ", ""), err.count("Easy.")) == (0, "Noon.\nNoon.\n", 2)
    assert "Noon." in engines[0].prompt and "Easy." not in engines[0].prompt


def test_generate_holds_a_reply_to_a_schema(capsys, buckets, tmp_path):
    flags = "generate", "--model", buckets, "--prompt", "Where?", "--json-schema"
    reply = succeeds(capsys, *flags, json.dumps(CITY))
    jsonschema.validate(json.loads(reply), CITY)
    (saved := tmp_path / "schema.json").write_text(json.dumps(CITY) + "\r\n", "utf-8-sig")
    assert succeeds(capsys, *flags, saved) == reply
    assert "uniqueItems" in refuses(capsys, *flags, '{"type": "array", "uniqueItems": true}')
    assert "none.json" in refuses(capsys, *flags, tmp_path / "none.json")


def test_kv_bits_says_when_it_acts(capsys, buckets):
    flags = "--model", buckets, "--prompt", "Hi", "--max-tokens", 1, "--kv-bits", 8
    assert "once a text has 5000 tokens" in run(capsys, "generate", *flags).err
