"""A folder's tokenizer, wrapped as mlx-lm's generation wants it."""

import importlib
import itertools
from functools import cached_property
from typing import Any

from mlx_lm import tokenizer_utils
from transformers import CONFIG_MAPPING

from effort.errors import EffortError
from effort.families.config import FAMILIES, Config
from effort.families.generic import classes, table
from effort.io import files
from effort.io.folders import Folder
from effort.io.terminal import warn
from effort.text import detokenizer, messages, tokenizer_files
from effort.text.control import BREAK, ControlTokens
from effort.text.mistral_chat import MistralChat
from effort.text.tokenizer_files import TokenizerFiles, blaming

_TOOL_CALLS = "[TOOL_CALLS]"
_CHANNEL_MARKERS = {"<|channel|>", "<|message|>"}
_FOR_TENSORS = ("return_tensors", "padding", "truncation", "max_length")


class Tokenizer(tokenizer_utils.TokenizerWrapper):
    """Public attributes live on transformers' tokenizer, unless the class defines them."""

    def __init__(self, loaded: Any, found: TokenizerFiles, folder: Folder) -> None:
        """`loaded` is mlx-lm's own wrapper, with what it inferred about tools and templates."""
        self._loaded, self._inner = loaded, loaded.encode.__self__
        ids = self._inner.get_vocab()
        count = max(ids.values()) + 1
        self._token_reader = detokenizer.for_tokenizer(self._inner, count)
        self._template_name = "the chat template"
        if found.template_name:
            self._template_name += f" in {folder.label}/{found.template_name}"
        self._own_chat: MistralChat | None = None
        if found.own_name and not found.template_name:
            self._own_chat = MistralChat(found, f"{folder.label}/{found.own_name}")
        self._warned = False
        self._adds_space = found.is_mistrals and (
            self._inner.backend_tokenizer.pre_tokenizer.pre_tokenize_str("a")[0][0] == "▁a"
        )
        start, end, parser = loaded.tool_call_start, loaded.tool_call_end, loaded.tool_parser
        if _TOOL_CALLS in ids and (self._own_chat or start == _TOOL_CALLS):
            start, end, parser = _TOOL_CALLS, "", messages.parse_mistral_calls
        markup = {m for m in _CHANNEL_MARKERS if m in ids or m in str(self._inner.chat_template)}
        channels = markup == _CHANNEL_MARKERS and not loaded.response_transitions
        ends = set(loaded.eos_token_ids)
        if channels:  # early copies of gpt-oss do not list them
            ends |= {ids[name] for name in ("<|call|>", "<|return|>") if name in ids}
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
        self.has_chat_template = loaded.has_chat_template or self._own_chat is not None
        self.token_count: int = count  # a model's rows from this one on are padding
        self.has_channels: bool = channels  # a reply is messages with headers, as gpt-oss's is

    @cached_property
    def control(self) -> ControlTokens:
        return ControlTokens(self)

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

    def encode(self, text: Any, *args: Any, **options: Any) -> Any:
        # SentencePiece adds its space even before a space. The tokenizers library does not.
        if self._adds_space and isinstance(text, str) and text.startswith((" ", "▁")):
            text = " " + text
        return self._encode(text, *args, **options)

    def encode_rendered(self, text: str) -> list[int]:
        """Encode a template's output, which spells its own first token and any space."""
        return self._encode(text, add_special_tokens=False)

    def _encode(self, text: Any, *args: Any, **options: Any) -> Any:
        first, *rest = text.split(BREAK) if isinstance(text, str) else [text]
        # Not verbose: the model's config sets the limit on length.
        ids = self._inner.encode(first, *args, **{"verbose": False} | options)
        for part in filter(None, rest):
            # After a digit, which is then cut off, SentencePiece adds no space.
            lead, led = map(self.encode_rendered, ("0", "0" + part))
            ids += led[len(lead) :] if led[: len(lead)] == lead else self.encode_rendered(part)
        return ids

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
        chat = messages.plain(conversation)
        if self._own_chat and self.has_own_encoding and not settings.get("chat_template"):
            ids = self._own_chat.encode(messages.with_short_ids(chat), tools, settings)
            return ids if tokenize else self._spelled(ids)
        options = {key: settings.pop(key) for key in _FOR_TENSORS if key in settings}
        if "documents" in settings:
            settings["documents"] = self.control.escape(settings["documents"])
        chat, tools = self.control.escape_chat(chat), self.control.escape(tools)
        text = self.render_chat(chat, tools, settings)
        self._check_omissions(text, chat, tools, settings)
        text = self.control.resolve(text)
        if not tokenize:
            return text
        with blaming(f"{self._template_name} fails on this chat"):
            if options:
                return self._inner(text, add_special_tokens=False, **options)["input_ids"]
            return self.encode_rendered(text)

    def render_chat(self, chat: list[messages.Message], tools: Any, settings: Any) -> str:
        """Run the template. The caller escapes the chat, and resolves the text."""
        if self.has_own_encoding and not settings.get("chat_template"):
            return self.apply_chat_template(chat, tools, tokenize=False, **settings)
        if self.tool_call_start == _TOOL_CALLS:
            chat = messages.with_short_ids(messages.plain(chat))
        with blaming(f"{self._template_name} fails on this chat"):
            render = self._loaded.apply_chat_template
            text = render(chat, tools=tools or None, tokenize=False, **settings)
        if not text:
            raise EffortError(f"{self._template_name} gives no text for this chat")
        return text

    def _check_omissions(
        self, text: str, chat: list[messages.Message], tools: Any, settings: dict[str, Any]
    ) -> None:
        unread = tools and "tools" not in str(settings.get("chat_template", self.chat_template))
        if unread and text == self.render_chat(chat, None, settings):
            raise EffortError(f"{self._template_name} has no place for tools")
        if not self._warned and chat[0]["role"] == "system" and chat[0]["content"] not in text:
            # No refusal, since some templates leave it out only while a tool is being called.
            other = [chat[0] | {"content": "Another prompt"}, *chat[1:]]
            if text == self.render_chat(other, tools, settings):
                self._warned = True
                warn(f"{self._template_name} leaves out the system prompt")

    def _spelled(self, ids: list[int]) -> str:
        """A text that `encode` turns into these ids."""
        added, text = self._inner.added_tokens_decoder, ""
        for is_added, run in itertools.groupby(ids, added.__contains__):
            part = b"".join(map(self.token_bytes, run)).decode()
            text += part if is_added else self.control.escape(part)
        return self.control.resolve(text)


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
    family = table.find(config["model_type"], config.get("architectures"))
    if config["model_type"] in FAMILIES or family is None:
        return None
    module = importlib.import_module(f"{classes.PACKAGE}.{family.module}")
    return getattr(module, "TOKENIZER_DEFAULTS", None)
