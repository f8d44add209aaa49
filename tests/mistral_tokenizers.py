"""Mistral's real tokenizers, which the wheel of mistral-common carries, in tiny models."""

import functools
import json
import tempfile
from pathlib import Path

import mistral_common
from mistral_common.integrations.chat_templates import chat_templates
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from tests import models

_SCRATCH = tempfile.TemporaryDirectory()
DATA = Path(mistral_common.__file__).parent / "data"
# Its name in a folder, the wheel's file, and its count of tokens. The whole of tekken takes seconds
# to load, so "tekken" is its first 32,768 tokens, which are a tokenizer too.
KINDS = {
    "v1": ("tokenizer.model", "tokenizer.model.v1", 32000),
    "v3": ("tokenizer.model.v3", "mistral_instruct_tokenizer_240323.model.v3", 32768),
    "v7": ("tokenizer.model.v7", "mistral_instruct_tokenizer_241114.model.v7", 32768),
    "tekken": ("tekken.json", "tekken_240718.json", 32768),
    "whole tekken": ("tekken.json", "tekken_240718.json", 131072),
}


@functools.cache
def contents(kind):
    _, source, count = KINDS[kind]
    data = (DATA / source).read_bytes()
    if kind != "tekken":
        return data
    raw = json.loads(data)
    raw["config"]["default_vocab_size"] = count
    return json.dumps(raw | {"vocab": raw["vocab"][:count]}).encode()


def put(folder, kind):
    """Make it the folder's only tokenizer file, as in Mistral's own layout."""
    folder.mkdir(parents=True, exist_ok=True)
    for pattern in ("tokenizer*", "tekken.json", "chat_template.*"):
        for path in folder.glob(pattern):
            path.unlink()
    (folder / KINDS[kind][0]).write_bytes(contents(kind))
    return folder


def save_model(folder, kind, **changes):
    """A one-layer checkpoint with that tokenizer. A larger `vocab_size` gives padding rows."""
    changes = {"vocab_size": KINDS[kind][2], "num_hidden_layers": 1} | changes
    return put(models.save(folder, tokenizer=False, **changes), kind)


@functools.cache
def path(kind):
    """A file under the name that it has in a folder."""
    return str(put(Path(_SCRATCH.name, kind), kind) / KINDS[kind][0])


@functools.cache
def reference(kind):
    """mistral-common's own tokenizer."""
    return MistralTokenizer.from_file(path(kind))


@functools.cache
def template(kind):
    """The Jinja template that mistral-common writes for it."""
    return chat_templates.convert_tokenizer_to_chat_template(path(kind))


def chat_ids(kind, messages, tools=None):
    request = ChatCompletionRequest.from_openai(messages, tools)
    return reference(kind).encode_chat_completion(request).tokens
