"""Anthropic's Messages API."""

# ruff: noqa: RUF012 (pydantic copies a field's default)

import functools
import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from effort.runtime.engine import Event
from effort.serve.apis import tools
from effort.serve.apis.base import BlockExchange, BlockKind, new_id
from effort.serve.failures import TOO_LONG, ApiError, unsupported
from effort.serve.fields import Fields, GenerationFields, Json, Limit, Stops, string, text_of
from effort.serve.service import ReplyOptions, Service
from effort.text.chat import Chat
from effort.text.events import Text, Thought, ToolCall
from effort.text.messages import Message, new_call_id
from effort.text.tools import Tool, ToolChoice

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_SIGNATURE = "unsigned"  # clients keep a block of thoughts only if it has one
# Claude Code opens its system prompt with a line that changes with each request. No model needs
# it, and with it no prompt would start like the last.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")

_string = functools.partial(string, param="messages")
_text = functools.partial(text_of, param="messages", between="\n\n")

Blocks = str | Annotated[list[Json], Field(fail_fast=True)]


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class ThinkingOptions(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"


class OutputOptions(Fields):
    effort: str | None = None
    format: Json = {}


class ToolUseOptions(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def choice(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice((self.name,), required=True, parallel=False)
        return tools.read_choice(self.type, not self.disable_parallel_tool_use)


class MessagesRequest(GenerationFields):
    refused = ("container", "mcp_servers")

    messages: Annotated[list[Turn], Field(min_length=1, fail_fast=True)]
    system: Blocks = ""
    max_tokens: Limit = None
    stop_sequences: Stops = []
    tools: list[Json] = []
    tool_choice: ToolUseOptions = ToolUseOptions()
    thinking: ThinkingOptions = ThinkingOptions()
    output_config: OutputOptions = OutputOptions()
    output_format: Json = {}  # where the format stood while it was in beta

    def chat(self) -> Chat:
        system = _BILLING_LINE.sub("", _text(self.system, param="system"))
        said = [{"role": "system", "content": system}] if system else []
        said += [message for turn in self.messages for message in _messages(turn)]
        choice = self.tool_choice.choice()
        return Chat(
            said,
            tools.shown([*map(_tool, self.tools)], choice),
            choice,
            tools.read_format(self.output_config.format or self.output_format, "output_config"),
            thinking=self.thinking.type != "disabled",
            reasoning_effort=self.output_config.effort,
            continuing=self.messages[-1].role == "assistant",
            variables=self.chat_template_kwargs,
        )


def _tool(given: Json) -> Tool:
    if (kind := given.get("type") or "custom") != "custom":
        raise unsupported(f"a tool of the type {kind!s:.60}", "tools")
    return tools.tool_of(*map(given.get, ("name", "description", "input_schema", "strict")))


def _messages(turn: Turn) -> Iterator[Message]:
    """A turn's results are messages of their own in a chat, and come before its words."""
    if isinstance(turn.content, str):
        yield {"role": turn.role, "content": turn.content}
        return
    message: Message = {"role": turn.role}
    words, results = [], 0
    for block in turn.content:
        kind = block.get("type")
        if kind == "tool_result" and turn.role == "user":
            text = ("Error: " if block.get("is_error") else "") + _text(block.get("content"))
            yield {"role": "tool", "tool_call_id": _string(block, "tool_use_id"), "content": text}
            results += 1
        elif kind == "tool_use" and turn.role == "assistant":
            function = {"name": _string(block, "name"), "arguments": block.get("input")}
            call = {"id": _string(block, "id"), "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        elif kind == "thinking":
            thoughts = message.get("reasoning_content", "") + _string(block, "thinking")
            message["reasoning_content"] = thoughts
        elif kind != "redacted_thinking":  # another model's, which only its maker can read
            words.append(block)
    if words or not results:
        yield message | {"content": _text(words)}


def count_tokens(service: Service, body: bytes) -> Json:
    request = MessagesRequest.parse(body)
    return {"input_tokens": len(service.encode(request.chat(), "messages").tokens)}


class MessagesExchange(BlockExchange):
    keepalive = 'event: ping\ndata: {"type": "ping"}\n\n'

    def __init__(self, service: Service, body: bytes) -> None:
        request = MessagesRequest.parse(body)
        chat = request.chat()
        options = ReplyOptions(
            request.max_tokens, request.stop_sequences, format_field="output_config"
        )
        completion = service.chat(request, chat, options)
        super().__init__(new_id("msg_"), completion, request.stream)
        self._shows_thoughts = chat.thinking
        self._content: list[Json] = []
        self._message = {
            "id": self.name,
            "type": "message",
            "role": "assistant",
            "model": completion.model,
            "content": self._content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": len(completion.prompts[0].tokens), "output_tokens": 0},
        }
        self._send("message_start", message=self._message)

    @staticmethod
    def error_body(error: ApiError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        # Agents know these words, and shorten their conversation when they read them.
        message = f"prompt is too long: {error}" if error.code == TOO_LONG else str(error)
        return {"type": "error", "error": {"type": kind, "message": message}}

    def _handle(self, choice: int, event: Event) -> None:
        if self._shows_thoughts or not isinstance(event, Thought):
            super()._handle(choice, event)

    def _start_block(self, block: Json) -> None:
        self._content.append(block)
        self._send("content_block_start", index=len(self._content) - 1, content_block=block)

    def _send_delta(self, kind: str, **delta: str) -> None:
        index = len(self._content) - 1
        self._send("content_block_delta", index=index, delta={"type": kind, **delta})

    def _stop_block(self, **fields: Any) -> None:
        self._content[-1] |= fields
        self._send("content_block_stop", index=len(self._content) - 1)

    def _open(self, kind: BlockKind) -> None:
        if kind == "text":
            self._start_block({"type": "text", "text": ""})
        else:
            self._start_block({"type": "thinking", "thinking": "", "signature": ""})

    def _extend(self, event: Text | Thought) -> None:
        if isinstance(event, Text):
            self._send_delta("text_delta", text=event.text)
        else:
            self._send_delta("thinking_delta", thinking=event.text)

    def _close(self, kind: BlockKind, text: str) -> None:
        if kind == "text":
            self._stop_block(text=text)
        else:
            self._send_delta("signature_delta", signature=_SIGNATURE)
            self._stop_block(thinking=text, signature=_SIGNATURE)

    def _call(self, call: ToolCall) -> None:
        self._start_block({"type": "tool_use", "id": new_call_id(), "name": call.name, "input": {}})
        self._send_delta("input_json_delta", partial_json=call.arguments)
        self._stop_block(input=json.loads(call.arguments))

    def finish(self) -> Json:
        outcome, stop = self._outcomes[0], self.completion.parsers[0].stop_string
        if outcome.finish == "length":
            asked = outcome.tokens == self.completion.settings.max_tokens
            reason = "max_tokens" if asked else "model_context_window_exceeded"
        else:
            reason = "stop_sequence" if stop else "tool_use" if self._called else "end_turn"
        ending = {"stop_reason": reason, "stop_sequence": stop}
        usage = {  # here the prompt's length is the sum of the first three
            "input_tokens": outcome.prompt_tokens - outcome.cached_tokens,
            "cache_read_input_tokens": outcome.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": outcome.tokens,
        }
        self._send("message_delta", delta=ending, usage=usage, **self._dial())
        self._send("message_stop")
        return self._message | ending | {"usage": usage} | self._dial()

    def fail(self, error: ApiError) -> None:
        self._write(self.error_body(error), "error")
