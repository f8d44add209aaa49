"""A request to OpenAI's Responses API as a chat, and the store of earlier responses."""

# ruff: noqa: RUF012 (pydantic copies a field's default)

import functools
import json
import threading
from typing import Annotated, Any

from pydantic import Field

from effort.serve.apis import tools
from effort.serve.failures import ApiError, unsupported
from effort.serve.fields import Fields, GenerationFields, Json, Limit, string, text_of
from effort.serve.service import ReplyOptions
from effort.text.chat import Chat
from effort.text.messages import Message
from effort.text.tools import Tool

STORED_BYTES = 32_000_000
_string = functools.partial(string, param="input")
_text = functools.partial(text_of, param="input")


class ResponseStore:
    """The latest responses: each with all that led to it, and each of its items alone."""

    def __init__(self) -> None:
        self._items: dict[str, str] = {}  # as JSON, whose size is known; the oldest first
        self._bytes = 0
        self._lock = threading.Lock()

    def keep(self, name: str, given: list[Json], output: list[Json]) -> None:
        texts = {item["id"]: json.dumps([item]) for item in output}
        texts[name] = json.dumps(given + output)
        with self._lock:
            self._items |= texts
            self._bytes += sum(map(len, texts.values()))
            while self._bytes > STORED_BYTES:
                self._bytes -= len(self._items.pop(next(iter(self._items))))

    def items_of(self, name: str, param: str) -> list[Json]:
        if (text := self._items.get(name)) is None:
            raise ApiError(
                f"{name:.100} is not stored: send the whole conversation as input",
                param,
                code="previous_response_not_found",
            )
        return json.loads(text)


class ReasoningOptions(Fields):
    effort: str | None = None


class TextOptions(Fields):
    format: Json = {}


class ResponsesRequest(GenerationFields):
    refused = (
        "background", "context_management", "conversation", "prompt", "response_format",
        "truncation",
    )  # fmt: skip

    input: str | Annotated[list[Json], Field(fail_fast=True)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Limit = None
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    include: list[str] = []
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    metadata: Json = {}

    def items(self, store: ResponseStore) -> list[Json]:
        previous = self.previous_response_id
        items = store.items_of(previous, "previous_response_id") if previous else []
        if isinstance(self.input, str):
            return [*items, {"role": "user", "content": self.input}]
        named = set()
        for item in self.input:
            if _kind(item) != "item_reference":
                items.append(item)
            elif (name := _string(item, "id")) not in named:  # or a small body could grow large
                named.add(name)
                items += store.items_of(name, "input")
        return items

    def functions(self) -> list[tuple[Tool, Json]]:
        """Each as the model is told of it, and with the names that a call of it bears here."""
        found = []
        for given in self.tools:
            members: Any = [given]
            group = {}
            if given.get("type") == "namespace":
                members, group = given.get("tools"), {"namespace": given.get("name")}
                if not (isinstance(members, list) and isinstance(given.get("name"), str)):
                    raise ApiError("tools: a namespace needs a name, and a list of tools", "tools")
            for tool in map(tools.read_tool, members):
                names = {"name": tool.name} | group
                description = tool.definition.get("function", tool.definition).get("description")
                flat = tools.tool_of(_whole_name(names), description, tool.parameters, tool.strict)
                found.append((flat, names))
        return found

    def chat(self, items: list[Json]) -> Chat:
        choice = tools.read_choice(self.tool_choice, self.parallel_tool_calls)
        offered = [tool for tool, _ in self.functions()]
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        level = self.reasoning.effort
        return Chat(
            system + _messages(items),
            tools.shown(offered, choice),
            choice,
            tools.read_format(self.text.format, "text"),
            thinking=level != "none" if level else None,
            reasoning_effort=level,
            variables=self.chat_template_kwargs,
        )

    def options(self) -> ReplyOptions:
        scoring = self.top_logprobs or "message.output_text.logprobs" in self.include
        return ReplyOptions(
            max_tokens=self.max_output_tokens,
            top_logprobs=self.top_logprobs if scoring else None,
            prompt_field="input",
            limit_field="max_output_tokens",
            format_field="text",
        )


def _messages(items: list[Json]) -> list[Message]:
    """The thoughts, words and calls of one turn are items of their own here, and one message."""
    messages: list[Message] = []

    def reply() -> Message:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        kind = _kind(item)
        if kind == "message" and item.get("role") == "assistant":
            said = reply()["content"], _text(item.get("content"))
            reply()["content"] = "\n\n".join(filter(None, said))
        elif kind == "message":
            messages.append({"role": _string(item, "role"), "content": _text(item.get("content"))})
        elif kind == "reasoning":
            if thoughts := _text(item.get("content") or item.get("summary")):
                reply()["reasoning_content"] = reply().get("reasoning_content", "") + thoughts
        elif kind == "function_call":
            function = {"name": _whole_name(item), "arguments": item.get("arguments")}
            call = {"id": _string(item, "call_id"), "type": "function", "function": function}
            reply().setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            result = {
                "tool_call_id": _string(item, "call_id"),
                "content": _text(item.get("output")),
            }
            messages.append({"role": "tool"} | result)
        else:
            raise unsupported(f"an item of the type {kind!s:.60}", "input")
    return messages


def _kind(item: Json) -> Any:
    is_reference = "id" in item and "role" not in item
    return item.get("type") or ("item_reference" if is_reference else "message")


def _whole_name(item: Json) -> str:
    """Models know no namespaces, and Mistral's allow no dot in a name."""
    name = _string(item, "name")
    return f"{item['namespace']}__{name}" if item.get("namespace") else name
