"""`generate`, `chat` and `serve` with Mistral's real tokenizers, in Mistral's own layout."""

import io
import itertools

import pytest

from effort.convert import convert
from effort.runtime.engine import Engine
from tests import mistral_tokenizers as real
from tests import models
from tests.running import succeeds
from tests.serve.servers import serving
from tests.tokenizing.test_mistral import chat

CODE = "def f():\n    return 1"


def reciting(folder, kind):
    """A model that answers with CODE, though it likes its 64 padding rows better."""
    count, plain = real.KINDS[kind][2], real.reference(kind).instruct_tokenizer.tokenizer
    tokens = [real.chat_ids(kind, chat("a"))[-1], *plain.encode(CODE, bos=False, eos=True)]

    def script(tensors):
        for name, tensor in tensors.items():
            tensor.fill_(name == "model.norm.weight")
        for place, (token, then) in enumerate(itertools.pairwise(tokens)):
            tensors["model.embed_tokens.weight"][token, place] = 1
            tensors["lm_head.weight"][then, place] = 4
        tensors["lm_head.weight"][count:] = 8

    models.edit_tensors(real.save_model(folder, kind, vocab_size=count + 64), script)
    convert(folder, folder / "out", fp16=True, quiet=True)
    return folder / "out"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: reciting(tmp_path_factory.mktemp(kind), kind) for kind in ("v1", "v3", "tekken")}


@pytest.fixture
def prompts(monkeypatch):
    seen, add = [], Engine.add

    def watched(self, prompt, *rest):
        seen.append(list(prompt))
        return add(self, prompt, *rest)

    monkeypatch.setattr(Engine, "add", watched)
    return seen


def test_generate(folders, prompts, capsys):
    flags = "--prompt", "Привет", "--system-prompt", "Be brief"
    assert succeeds(capsys, "generate", "--model", folders["tekken"], *flags) == CODE + "\n"
    assert prompts[-1] == real.chat_ids("tekken", chat("Привет", system="Be brief"))


def test_chat(folders, prompts, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hello there\nWhy?\n")))
    said = succeeds(capsys, "chat", "--model", folders["v3"], "--system-prompt", "Be brief")
    assert said.count(CODE) == 2
    assert prompts[-1] == real.chat_ids("v3", chat("Hello there", CODE, "Why?", system="Be brief"))


def test_serve(folders, tmp_path):
    messages = chat("Hello there", "Hi you", "Why?", system="Be brief")
    with serving(folders["v1"], tmp_path / "log") as served:
        *chunks, last = served.client.chat.completions.create(
            model="any", messages=messages, stream=True, stream_options={"include_usage": True}
        )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == CODE
    assert last.usage.prompt_tokens == len(real.chat_ids("v1", messages))
