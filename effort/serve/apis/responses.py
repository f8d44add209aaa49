"""OpenAI's Responses API."""

import itertools
import json
import time
from typing import Any

from effort.serve.apis import logprobs
from effort.serve.apis.base import BlockExchange, BlockKind, new_id
from effort.serve.apis.responses_input import ResponsesRequest, ResponseStore
from effort.serve.failures import ApiError
from effort.serve.fields import Json
from effort.serve.service import Service
from effort.text.events import Text, Thought, ToolCall
from effort.text.messages import new_call_id

_PART_TYPES = {"text": "output_text", "thought": "reasoning_text"}


class ResponsesExchange(BlockExchange):
    def __init__(self, store: ResponseStore, service: Service, body: bytes) -> None:
        request = ResponsesRequest.parse(body)
        self._input = request.items(store)
        completion = service.chat(request, request.chat(self._input), request.options())
        super().__init__(new_id("resp_"), completion, request.stream)
        self._store = store if request.store else None
        self._names = {tool.name: names for tool, names in request.functions()}
        self._output: list[Json] = []
        self._logprobs: list[Json] = []  # of the open block
        self._numbers = itertools.count()
        self._heading = {
            "id": self.name,
            "object": "response",
            "created_at": int(time.time()),
            "model": completion.model,
            "temperature": completion.settings.sampling.temperature,
            "top_p": completion.settings.sampling.top_p,
            **_echoed(request),
        }
        self._send("response.created", response=self._response("in_progress"))
        self._send("response.in_progress", response=self._response("in_progress"))

    def _response(self, status: str, **fields: Any) -> Json:
        blank = {"error": None, "incomplete_details": None, "usage": None}
        return self._heading | blank | {"status": status, "output": self._output} | fields

    def _send(self, kind: str, **fields: Any) -> None:
        super()._send(kind, sequence_number=next(self._numbers), **fields)

    def _send_of_item(self, kind: str, **fields: Any) -> None:
        place = {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
        self._send(kind, **place, **fields)

    def _add_item(self, item: Json) -> None:
        self._output.append(item | {"status": "in_progress"})
        index = len(self._output) - 1
        self._send("response.output_item.added", output_index=index, item=self._output[-1])

    def _end_item(self, status: str, **fields: Any) -> None:
        self._output[-1] |= {"status": status, **fields}
        index = len(self._output) - 1
        self._send("response.output_item.done", output_index=index, item=self._output[-1])

    def _part(self, kind: BlockKind, text: str) -> Json:
        extras = {"annotations": [], "logprobs": self._logprobs} if kind == "text" else {}
        return {"type": _PART_TYPES[kind], "text": text} | extras

    def _open(self, kind: BlockKind) -> None:
        self._logprobs = []
        if kind == "text":
            item: Json = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
        else:
            item = {"id": new_id("rs_"), "type": "reasoning", "summary": []}
        self._add_item(item | {"content": []})
        part = self._part(kind, "")
        self._send_of_item("response.content_part.added", content_index=0, part=part)

    def _extend(self, event: Text | Thought) -> None:
        delta = {"content_index": 0, "delta": event.text}
        if isinstance(event, Thought):
            self._send_of_item("response.reasoning_text.delta", **delta)
            return
        entries = logprobs.entries(self._tokenizer, self._logprobs_of(0, event))
        self._logprobs += entries
        self._send_of_item("response.output_text.delta", **delta, logprobs=entries)

    def _close(self, kind: BlockKind, text: str) -> None:
        part = self._part(kind, text)
        scores = {"logprobs": self._logprobs} if kind == "text" else {}
        self._send_of_item(f"response.{part['type']}.done", content_index=0, text=text, **scores)
        self._send_of_item("response.content_part.done", content_index=0, part=part)
        self._end_item("incomplete" if self._cut_short else "completed", content=[part])

    def _call(self, call: ToolCall) -> None:
        item = {"id": new_id("fc_"), "type": "function_call", "call_id": new_call_id()}
        names = self._names.get(call.name, {"name": call.name})
        self._add_item(item | names | {"arguments": ""})
        self._send_of_item("response.function_call_arguments.delta", delta=call.arguments)
        self._send_of_item(
            "response.function_call_arguments.done", name=names["name"], arguments=call.arguments
        )
        self._end_item("completed", arguments=call.arguments)

    @property
    def _cut_short(self) -> bool:
        return any(outcome.finish == "length" for outcome in self._outcomes.values())

    def finish(self) -> Json:
        outcome = self._outcomes[0]
        usage = {
            "input_tokens": outcome.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": outcome.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": outcome.tokens,
            "output_tokens_details": {
                "reasoning_tokens": self.completion.parsers[0].thought_tokens
            },
            "total_tokens": outcome.prompt_tokens + outcome.tokens,
        }
        status = "incomplete" if self._cut_short else "completed"
        why = {"reason": "max_output_tokens"} if self._cut_short else None
        response = self._response(status, usage=usage, incomplete_details=why, **self._dial())
        if self._store:
            self._store.keep(self.name, self._input, self._output)
        self._send(f"response.{status}", response=response)
        return response

    def fail(self, error: ApiError) -> None:
        """Some clients heed only the first of these two events, and some only the second."""
        cause = {"code": "server_error", "message": str(error)}
        self._send("error", **cause, param=None, **self.error_body(error))
        self._send("response.failed", response=self._response("failed", error=cause))


def _echoed(request: ResponsesRequest) -> Json:
    names = {
        "instructions", "max_output_tokens", "metadata", "parallel_tool_calls",
        "previous_response_id", "reasoning", "store", "tool_choice", "tools",
    }  # fmt: skip
    fields = json.loads(request.model_dump_json(include=names))  # which turns a NaN into null
    text_format = json.loads(request.text.model_dump_json())["format"] or {"type": "text"}
    return fields | {"text": {"format": text_format}}
