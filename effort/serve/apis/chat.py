"""OpenAI's Chat Completions."""

# ruff: noqa: RUF012 (pydantic copies a field's default)

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

from effort.runtime.engine import End, Event
from effort.serve.apis import logprobs, tools
from effort.serve.apis.base import new_id
from effort.serve.apis.choices import ChoicesExchange, ChoicesRequest
from effort.serve.fields import Fields, Json, text_of
from effort.serve.service import Service
from effort.text.chat import Chat
from effort.text.events import Text, Thought, ToolCall
from effort.text.messages import new_call_id


class ChatMessage(Fields):
    role: str
    content: str | Annotated[list[Json], Field(fail_fast=True)] = ""
    refusal: str = ""
    tool_calls: list[Json] = []
    prefix: bool = False  # Mistral's and DeepSeek's way to have a message continued

    def plain(self) -> Json:
        message = self.model_dump(exclude_unset=True, exclude={"prefix", "refusal"})
        return message | {"content": text_of(self.content, "messages") or self.refusal}


class ChatRequest(ChoicesRequest):
    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]
    logprobs: bool = False
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    role_mapping: dict[str, str] = {}
    continue_final_message: bool = False  # these two are vLLM's
    add_generation_prompt: bool = True

    def chat(self) -> Chat:
        choice = tools.read_choice(self.tool_choice, self.parallel_tool_calls)
        offered = [] if choice.names == () else [*map(tools.read_tool, self.tools)]
        level = self.reasoning_effort
        variables = {} if self.add_generation_prompt else {"add_generation_prompt": False}
        return Chat(
            [message.plain() for message in self.messages],
            tools.shown(offered, choice),
            choice,
            self.output_format()[0],
            thinking=level != "none" if level else None,
            reasoning_effort=level,
            continuing=self.continue_final_message or self.messages[-1].prefix,
            variables=self.chat_template_kwargs | variables,
            roles=self.role_mapping,
        )


@dataclass
class _ChatChoice:
    content: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)
    begun: bool = False  # its first chunk, which names the role, is written


class ChatExchange(ChoicesExchange):
    def __init__(self, service: Service, body: bytes) -> None:
        request = ChatRequest.parse(body)
        options = request.options(0 if request.logprobs else None)
        completion = service.chat(request, request.chat(), options)
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        super().__init__(new_id("chatcmpl-"), kind, completion, request)
        self._choices: dict[int, _ChatChoice] = defaultdict(_ChatChoice)

    def _handle(self, choice: int, event: Event) -> None:
        held = self._choices[choice]
        if isinstance(event, Text):
            entries = logprobs.entries(self._tokenizer, self._logprobs_of(choice, event))
            scored = {"content": entries} if entries else None
            self._write_delta(choice, {"content": event.text}, logprobs=scored)
            if not self.stream:
                held.content.append(event.text)
                held.logprobs += entries
        elif isinstance(event, Thought):
            self._write_delta(choice, {"reasoning": event.text})
            held.reasoning.append(event.text)
        elif isinstance(event, ToolCall):
            # The id is always ours: a model's own can repeat, or break its template's rule.
            function = {"name": event.name, "arguments": event.arguments}
            call = {"id": new_call_id(), "type": "function", "function": function}
            self._write_delta(choice, {"tool_calls": [call | {"index": len(held.calls)}]})
            held.calls.append(call)
        elif isinstance(event, End) and self.stream:
            delta = {} if held.begun else {"role": "assistant", "content": ""}
            fields = {"delta": delta, "finish_reason": self._finish_reason(choice)}
            self._write_chunk(choice, fields, event.outcome)

    def _write_delta(self, choice: int, delta: Json, **fields: Any) -> None:
        if self.stream:
            held = self._choices[choice]
            role, held.begun = {} if held.begun else {"role": "assistant"}, True
            self._write_chunk(choice, {"delta": role | delta, **fields})

    def _finish_reason(self, choice: int) -> str:
        finish = self._outcomes[choice].finish
        return "tool_calls" if self._choices[choice].calls and finish == "stop" else finish

    def _whole_choice(self, choice: int) -> Json:
        held = self._choices[choice]
        content = "".join(held.content) or (None if held.calls else "")
        others = {"reasoning": "".join(held.reasoning), "tool_calls": held.calls}
        message = {"role": "assistant", "content": content}
        return {
            "message": message | {key: value for key, value in others.items() if value},
            "logprobs": {"content": held.logprobs} if self._scoring else None,
            "finish_reason": self._finish_reason(choice),
        }
