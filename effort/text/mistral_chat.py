"""Chats for Mistral's own tokenizer files, which come with no template."""

import json
from functools import cached_property
from typing import Any

from effort.errors import EffortError
from effort.text.messages import Message
from effort.text.tokenizer_files import TokenizerFiles, blaming

# mlx-lm passes these to every tokenizer. Mistral's encoding has nothing for them to change.
_WITHOUT_EFFECT = ("add_generation_prompt", "enable_thinking", "return_dict", "thinking")
_SETTINGS = ("continue_final_message", "reasoning_effort")


class MistralChat:
    def __init__(self, found: TokenizerFiles, path: str) -> None:
        self._found, self._path = found, path

    @cached_property
    def _encoder(self) -> Any:
        from mistral_common.protocol.instruct.validator import ValidationMode
        from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

        failure = f"mistral-common cannot load {self._path}"
        with blaming(failure), self._found.for_mistral_common() as path:
            # This mode also takes a chat that ends with a reply, as scoring needs.
            return MistralTokenizer.from_file(path, ValidationMode.agnostic)

    def encode(self, messages: list[Message], tools: Any, settings: dict[str, Any]) -> list[int]:
        from mistral_common.protocol.instruct.request import ChatCompletionRequest

        name = f"Mistral's chat template for {self._path}"
        if unknown := sorted(settings.keys() - {*_WITHOUT_EFFECT, *_SETTINGS}):
            raise EffortError(f"{name} has no setting {unknown[0]!r:.60}")
        version = self._encoder.version.value
        if tools and version == "v1":
            raise EffortError(f"{name} has no place for tools")
        if settings.get("add_generation_prompt") and messages[-1]["role"] == "assistant":
            raise EffortError(f"{name} needs a user's or a tool's message last")
        # An empty reply has no encoding, but a model can give one.
        kept = [
            m for m in messages if m["role"] != "assistant" or m["content"] or "tool_calls" in m
        ]
        for message in kept:
            for call in message.get("tool_calls", ()):
                if not isinstance(arguments := call["function"]["arguments"], str):
                    call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
                if version in ("v2", "v3"):  # a turn is calls or words, as in Mistral's templates
                    message["content"] = None
        taken = {key: settings[key] for key in _SETTINGS if settings.get(key)}
        with blaming(f"{name} refuses this chat"):
            request: Any = ChatCompletionRequest.from_openai(kept, tools or None, **taken)
            return self._encoder.encode_chat_completion(request).tokens
