"""A folder's tokenizer, however it is laid out, as files that transformers reads rightly.

transformers sees only these copies, so a setting can neither run code nor name another file.
"""

import contextlib
import gc
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import processors

from effort.errors import EffortError
from effort.families import companions
from effort.families.companions import SETTINGS, read_json
from effort.families.config import LIMITS
from effort.io import files
from effort.io.folders import Folder
from effort.text import mistral_vocabulary, spiece
from effort.text.control import unmarked
from effort.text.mistral_vocabulary import Described

_ROLES = "special_tokens_map.json"
_AS_DESCRIBED = "PreTrainedTokenizerFast"  # the class that takes a `tokenizer.json` as it is
_GENERAL = ("PreTrainedTokenizer", "TokenizersBackend")
_USUAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_PATHS_AND_CODE = ("auto_map", "init_inputs", "vocab", "merges", "name_or_path")
# Given only a SentencePiece model, these classes rank its merges by id and not by score.
_PLAIN_SENTENCEPIECE = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer")


@dataclass
class TokenizerFiles:
    contents: dict[str, bytes]
    settings: dict[str, Any]  # for `tokenizer_config.json`, with the template if there is one
    template_name: str | None  # the file that the template came from
    described: Described = field(default_factory=dict)  # empty where transformers builds it
    is_mistrals: bool = False
    own_name: str | None = None  # the file that gives Mistral's own chat encoding

    @property
    def ids(self) -> Any:
        """By token, in a BPE model."""
        return self.described["model"]["vocab"] if self.described else None

    @property
    def is_rewritten(self) -> bool:
        return bool(self.described) and (self.is_mistrals or "tokenizer.json" not in self.contents)

    def written(self) -> dict[str, bytes]:
        found = self.contents | {SETTINGS: files.json_bytes(self.settings)}
        if self.is_rewritten:
            found["tokenizer.json"] = json.dumps(self.described, ensure_ascii=False).encode()
        return found

    @contextlib.contextmanager
    def for_mistral_common(self) -> Iterator[Path]:
        """It takes a SentencePiece model's version from the file's name."""
        assert self.own_name
        name = self.own_name
        if name == "tokenizer.model":
            name += f".{mistral_vocabulary.sentencepiece_version(self.ids)}"
        with scratch_folder({name: self.contents[self.own_name]}) as scratch:
            yield scratch / name

    def template(self) -> Any:
        """The folder's, else Mistral's own encoding as Jinja, for programs that need one."""
        if self.template_name or not self.own_name:
            return self.settings.get("chat_template")
        from mistral_common.integrations.chat_templates import chat_templates

        failure = f"mistral-common cannot write a chat template for {self.own_name}"
        with blaming(failure), self.for_mistral_common() as path:
            return chat_templates.convert_tokenizer_to_chat_template(path)

    def with_template(self) -> dict[str, bytes]:
        """The files for another runtime, which needs a template even for Mistral's own encoding."""
        template = self.template()
        settings = self.settings | {"chat_template": template} if template else self.settings
        return self.written() | {SETTINGS: files.json_bytes(settings)}


@contextlib.contextmanager
def scratch_folder(contents: dict[str, bytes]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        for name, data in contents.items():
            Path(scratch, name).write_bytes(data)
        yield Path(scratch)


@contextlib.contextmanager
def blaming(message: str) -> Iterator[None]:
    """transformers, tokenizers, Jinja and mistral-common share no error type."""
    try:
        yield
    except EffortError:
        raise
    except Exception as error:
        reason = " ".join(unmarked(str(error)).split()) or type(error).__name__
        raise EffortError(f"{message}: {reason:.300}") from error


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """A large vocabulary is a million small objects, each of which the collector would revisit."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@without_collecting()
def read(folder: Folder) -> TokenizerFiles:
    if not companions.has_tokenizer(folder):
        raise EffortError(
            f"{folder.label} has no tokenizer: copy the model's tokenizer.json, "
            "tokenizer.model or tekken.json into it"
        )
    found = TokenizerFiles(companions.read(folder), *_settings(folder))
    named = _harmless(read_json(folder, _ROLES))  # transformers takes its keys as settings too
    if _ROLES in folder.names:
        found.contents[_ROLES] = files.json_bytes(named)
    with blaming(f"{folder.label}/tokenizer.json is damaged"):
        if "tokenizer.json" in folder.names:
            found.described = json.loads(found.contents["tokenizer.json"])
        if "tekken.json" in folder.names:
            _take_tekken(found, folder.fetch("tekken.json"))
        elif mistral_vocabulary.is_tekken(found.ids):
            mistral_vocabulary.mend_tekken(found.described, mistral_vocabulary.TEKKEN_PATTERN)
            found.is_mistrals = True
        else:
            _take_sentencepiece(found, folder)
    if found.is_mistrals:
        usual = {role: text for role, text in _USUAL_TOKENS.items() if role not in named}
        found.settings = usual | found.settings | {"tokenizer_class": _AS_DESCRIBED}
        for token in found.settings.get("added_tokens_decoder", {}).values():
            token["normalized"] = False
    return found


def _harmless(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in settings.items()
        if not key.endswith(("_file", "_files", "_path")) and key not in _PATHS_AND_CODE
    }


def _settings(folder: Folder) -> tuple[dict[str, Any], str | None]:
    settings = _harmless(read_json(folder, SETTINGS))
    added = settings.get("added_tokens_decoder", {})
    if not (isinstance(added, dict) and all(isinstance(token, dict) for token in added.values())):
        raise EffortError(f"{folder.label} has damaged added tokens in {SETTINGS}")
    settings.pop("chat_template", None)
    template, name = companions.chat_template(folder)
    return (settings | {"chat_template": template}, name) if template else (settings, None)


def _take_tekken(found: TokenizerFiles, path: Path) -> None:
    """A `tokenizer.json` of the same vocabulary stays, for the tokens that a fine-tune added."""
    if mistral_vocabulary.is_tekken(found.ids):
        mistral_vocabulary.mend_tekken(found.described, mistral_vocabulary.tekken_pattern(path))
    else:
        from transformers.integrations.mistral.tokenizer import MistralConverter

        clean = scratch_folder({path.name: found.contents[path.name]})
        with blaming(f"{path} is not a tekken tokenizer"), clean as scratch:
            reserved = files.read_json(path)["config"]["default_num_special_tokens"]
            if reserved > LIMITS["vocab_size"]:
                raise ValueError(f"it has {reserved} special tokens")
            converted = MistralConverter(str(scratch / path.name)).converted()
            found.described = json.loads(converted.to_str())
    with blaming(f"{path} has no start token"):
        start = ("<s>", found.ids["<s>"])
    adding = processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", [start])
    found.described["post_processor"] = json.loads(adding.__getstate__())
    found.is_mistrals, found.own_name = True, path.name


def _take_sentencepiece(found: TokenizerFiles, folder: Folder) -> None:
    name = companions.sentencepiece_name(folder)
    if name and not found.described:
        _convert_sentencepiece(found, folder.fetch(name))
    known = mistral_vocabulary.sentencepiece_version(found.ids)
    versioned = name in companions.VERSIONED
    if known or (versioned and found.is_rewritten and isinstance(found.ids, dict)):
        mistral_vocabulary.mend_sentencepiece(found.described)
        found.is_mistrals = True
        # Beside Hugging Face's files, a plain `tokenizer.model` and no template is a base model.
        if versioned or folder.names.isdisjoint({SETTINGS, "tokenizer.json"}):
            found.own_name = name


def _convert_sentencepiece(found: TokenizerFiles, path: Path) -> None:
    from transformers import TokenizersBackend

    kind = str(found.settings.get("tokenizer_class") or "LlamaTokenizer").removesuffix("Fast")
    if tokenizer_class(kind) and kind not in (*_PLAIN_SENTENCEPIECE, *_GENERAL):
        found.contents.setdefault("tokenizer.model", found.contents[path.name])
        return
    proto = spiece.read_proto(path)
    if found.settings.get("add_prefix_space") is False:
        proto.normalizer_spec.add_dummy_prefix = False
    found.settings.setdefault("add_bos_token", True)
    given = found.written() | {"tokenizer.model": proto.SerializeToString()}
    given = {name: data for name, data in given.items() if name not in companions.VERSIONED}
    with blaming(f"cannot load {path}"), scratch_folder(given) as scratch:
        converted = TokenizersBackend.from_pretrained(scratch, fix_mistral_regex=False)
    found.described = json.loads(converted.backend_tokenizer.to_str())
    found.settings |= converted.special_tokens_map | {"tokenizer_class": _AS_DESCRIBED}


def tokenizer_class(name: Any) -> type | None:
    """transformers' own tokenizer of that name. It would call any of its classes that is named."""
    from transformers import PreTrainedTokenizerBase
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    if not isinstance(name, str) or "Tokenizer" not in name:
        return None
    kind = tokenizer_class_from_name(name)
    return kind if isinstance(kind, type) and issubclass(kind, PreTrainedTokenizerBase) else None
