"""A folder's tokenizer, wrapped as mlx-lm's generation wants it."""

import importlib
import itertools
import re
from functools import partial
from typing import Any

from mlx_lm import tokenizer_utils
from tokenizers import normalizers
from transformers import CONFIG_MAPPING

from effort.errors import EffortError
from effort.families.config import FAMILIES, Config
from effort.families.generic import classes
from effort.io import files
from effort.io.folders import Folder
from effort.io.terminal import warn
from effort.text import detokenizer, messages, tokenizer_files
from effort.text.mistral_chat import MistralChat
from effort.text.tokenizer_files import TokenizerFiles, blaming

# Inside a control token's name, this noncharacter makes it plain text. The normalizer drops it.
_BREAK = "\ufdd0"
# Tokens that a message can hold: SentencePiece matches references, and replies bring back thoughts.
_IN_TEXT = ("[REF", "[/REF]", "[THINK]", "[/THINK]")
_TOOL_CALLS = "[TOOL_CALLS]"
_CHANNEL_MARKERS = {"<|channel|>", "<|message|>"}


class Tokenizer(tokenizer_utils.TokenizerWrapper):
    """Public attributes live on transformers' tokenizer, unless the class defines them."""

    def __init__(self, loaded: Any, found: TokenizerFiles, folder: Folder) -> None:
        """`loaded` is mlx-lm's own wrapper, with what it inferred about tools and templates."""
        self._loaded, self._inner = loaded, loaded.encode.__self__
        ids = self._inner.get_vocab()
        self._count = max(ids.values()) + 1
        self._token_reader = detokenizer.for_tokenizer(self._inner, self._count)
        self._template_name = "the chat template"
        if found.template_name:
            self._template_name += f" in {folder.label}/{found.template_name}"
        self._own_chat: MistralChat | None = None
        if found.own_name and not found.template_name:
            self._own_chat = MistralChat(found, f"{folder.label}/{found.own_name}")
        self._control: re.Pattern[str] | None = None
        self._adds_space = self._warned = False
        if found.is_mistrals:
            self._follow_mistral_common()
        start, end, parser = loaded.tool_call_start, loaded.tool_call_end, loaded.tool_parser
        if _TOOL_CALLS in ids and (self._own_chat or start == _TOOL_CALLS):
            start, end, parser = _TOOL_CALLS, "", messages.parse_mistral_calls
        markup = {*ids.keys() & _CHANNEL_MARKERS, *_named_in(self._inner.chat_template)}
        self._has_channels = markup == _CHANNEL_MARKERS and not loaded.response_transitions
        ends = set(loaded.eos_token_ids)
        if self._has_channels:  # early copies of gpt-oss do not list them
            ends |= {ids[name] for name in ("<|call|>", "<|return|>") if name in ids}
        has_template = loaded.has_chat_template or self._own_chat is not None
        super().__init__(
            self._inner,
            lambda _: self._token_reader,
            ends,
            tool_call_start=start,
            tool_call_end=end,
            tool_parser=parser,
            response_format={
                "transitions": loaded.response_transitions,
                "initial_state": loaded.response_initial_state,
            },
        )
        self.has_chat_template = has_template

    def _follow_mistral_common(self) -> None:
        """There a control token's name in a message is only text."""
        backend = self._inner.backend_tokenizer
        added = backend.get_added_tokens_decoder().values()
        control = [t.content for t in added if t.special and not t.content.startswith(_IN_TEXT)]
        self._control = re.compile("|".join(map(re.escape, control)) or "(?!)")
        backend.normalizer = normalizers.Replace(_BREAK, "")
        self._adds_space = backend.pre_tokenizer.pre_tokenize_str("a")[0][0] == "▁a"

    @property
    def token_count(self) -> int:
        """A model's rows from this one on are padding."""
        return self._count

    @property
    def has_channels(self) -> bool:
        """Whether a reply is a run of messages with headers, as gpt-oss's is."""
        return self._has_channels

    @property
    def has_own_encoding(self) -> bool:
        """Whether mistral-common encodes a chat, in place of a template."""
        return self._own_chat is not None and not self.chat_template

    def continuing_detokenizer(self) -> Any:
        """As `detokenizer`, for tokens that continue a text: their leading space is kept."""
        fresh = self.detokenizer
        fresh.follow_text()
        return fresh

    def token_bytes(self, token: int) -> bytes:
        """What a token spells in the middle of a text."""
        return self._token_reader.spell(token)

    def new_tool_call_id(self) -> str:
        """Nine letters or digits, which every template takes."""
        return messages.new_call_id()

    def encode(self, text: Any, *args: Any, **options: Any) -> Any:
        # SentencePiece adds its space even before a space. The tokenizers library does not.
        if self._adds_space and isinstance(text, str) and text.startswith((" ", "▁")):
            text = " " + text
        options.setdefault("verbose", False)  # the model's config sets the limit on length
        return self._inner.encode(text, *args, **options)

    def apply_chat_template(
        self, conversation: Any, tools: Any = None, *, tokenize: bool = True, **settings: Any
    ) -> Any:
        """The ids of OpenAI-style messages. `settings` go to the template."""
        if not conversation:
            raise EffortError("a chat needs at least one message")
        if isinstance(conversation[0], list | tuple):
            return [
                self.apply_chat_template(one, tools, tokenize=tokenize, **settings)
                for one in conversation
            ]
        if not (self.has_chat_template or settings.get("chat_template")):
            raise EffortError("the model has no chat template")
        if self._own_chat and self.has_own_encoding and not settings.get("chat_template"):
            ids = self._own_chat.encode(self._plain(conversation), tools, settings)
            return ids if tokenize else self._spelled(ids)
        return self._templated(self._inert(conversation), tools, tokenize, settings)

    def render_chat(self, chat: list[messages.Message], tools: Any, settings: Any) -> str:
        """The template's text, for a caller that has seen to what the template leaves out."""
        if self.has_own_encoding:
            return self.apply_chat_template(chat, tools, tokenize=False, **settings)
        return self._rendered(self._inert(chat), tools, settings)

    def encode_rendered(self, text: str) -> list[int]:
        """A template spells its own first token, and any space."""
        return self._inner.encode(text, add_special_tokens=False, verbose=False)

    def _plain(self, conversation: Any) -> list[messages.Message]:
        chat = messages.plain(conversation)
        if self.tool_call_start == _TOOL_CALLS:
            messages.shorten_call_ids(chat)
        return chat

    def _inert(self, conversation: Any) -> list[messages.Message]:
        """With Mistral's control tokens, where a message names one, made plain text."""
        chat = self._plain(conversation)
        if self._control:
            for message in chat:
                message["content"] = self._control.sub(_broken, message["content"])
        return chat

    def _rendered(self, chat: list[messages.Message], tools: Any, settings: dict[str, Any]) -> str:
        with blaming(f"{self._template_name} fails on this chat"):
            render = self._loaded.apply_chat_template
            text = render(chat, tools=tools or None, tokenize=False, **settings)
        if not text:
            raise EffortError(f"{self._template_name} gives no text for this chat")
        return text

    def _templated(
        self, chat: list[messages.Message], tools: Any, tokenize: bool, settings: dict[str, Any]
    ) -> Any:
        render = partial(self._loaded.apply_chat_template, tools=tools or None, **settings)
        text = self._rendered(chat, tools, settings)
        with blaming(f"{self._template_name} fails on this chat"):
            unread = tools and "tools" not in str(settings.get("chat_template", self.chat_template))
            if unread and text == render(chat, tools=None, tokenize=False):
                raise EffortError(f"{self._template_name} has no place for tools")
            if not self._warned and chat[0]["role"] == "system" and chat[0]["content"] not in text:
                # No refusal, since some templates leave it out only while a tool is being called.
                other = [chat[0] | {"content": "Another prompt"}, *chat[1:]]
                if text == render(other, tokenize=False):
                    self._warned = True
                    warn(f"{self._template_name} leaves out the system prompt")
            if not tokenize:
                return text
            if settings.keys().isdisjoint({"return_tensors", "padding", "truncation"}):
                return self.encode_rendered(text)
            return render(chat)

    def _spelled(self, ids: list[int]) -> str:
        """A text that `encode` turns into these ids."""
        assert self._control
        added, text = self._inner.added_tokens_decoder, ""
        for is_added, run in itertools.groupby(ids, added.__contains__):
            part = b"".join(map(self.token_bytes, run)).decode()
            text += part if is_added else self._control.sub(_broken, part)
        return text


def _named_in(template: Any) -> list[str]:
    return [marker for marker in _CHANNEL_MARKERS if marker in str(template)]


def _broken(match: re.Match[str]) -> str:
    return match[0][0] + _BREAK + match[0][1:]


@tokenizer_files.without_collecting()
def load_tokenizer(folder: Folder, config: Config) -> Tokenizer:
    found = tokenizer_files.read(folder)
    # Given an older version, transformers warns of a split pattern that it has not looked at.
    hints: dict[str, Any] = {"transformers_version": "5.0.0"}
    if not found.is_rewritten and config["model_type"] in CONFIG_MAPPING:
        hints |= {"model_type": config["model_type"], "bos_token_id": 0, "eos_token_id": 0}
    kind = found.settings.pop("tokenizer_class", None) or config.get("tokenizer_class")
    if kind:
        known = tokenizer_files.tokenizer_class(kind)
        found.settings["tokenizer_class"] = kind if known else "TokenizersBackend"
    named = found.settings.get("chat_template")
    named = {each["name"]: each["template"] for each in named} if isinstance(named, list) else {}
    if "tool_use" in named:  # mlx-lm infers the syntax of calls only from a lone template
        found.settings["chat_template"] = named["tool_use"]
    given = found.written() | {"config.json": files.json_bytes(hints)}
    options = {"trust_remote_code": False, "mistral_format": False, "local_files_only": True}
    with blaming(f"cannot load the tokenizer in {folder.label}"):
        with tokenizer_files.scratch_folder(given) as scratch:
            loaded = tokenizer_utils.load(scratch, options, defaults=_defaults(config))
        loaded.chat_template = named or loaded.chat_template
        tokenizer = Tokenizer(loaded, found, folder)
    tokenizer.name_or_path = folder.label
    for source in (config, tokenizer_files.read_json(folder, "generation_config.json")):
        stop = source.get("eos_token_id")
        ids = stop if isinstance(stop, list) else [stop]
        tokenizer.eos_token_ids.update(i for i in ids if isinstance(i, int))
    return tokenizer


def _defaults(config: Config) -> dict[str, Any] | None:
    """A few of mlx-lm's families bring their own chat template and stop tokens."""
    name = classes.module_name(config["model_type"], config.get("architectures"))
    if config["model_type"] in FAMILIES or name is None:
        return None
    return getattr(importlib.import_module(f"{classes.PACKAGE}.{name}"), "TOKENIZER_DEFAULTS", None)
