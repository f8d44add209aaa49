"""What OpenAI's Completions and Chat Completions share: their fields, `choices` and `usage`."""

# ruff: noqa: RUF012 (pydantic copies a field's default)

import abc
import time
from typing import Annotated, Any

from pydantic import Field

from effort.runtime.engine import Outcome
from effort.serve.apis import tools
from effort.serve.apis.base import Exchange
from effort.serve.failures import ApiError, unsupported
from effort.serve.fields import Fields, GenerationFields, Json, Limit, Stops
from effort.serve.service import MOST_CHOICES, Completion, ReplyOptions
from effort.text.tools import OutputFormat
from effort.version import __version__


class StreamOptions(Fields):
    include_usage: bool = False


class ChoicesRequest(GenerationFields):
    refused = (
        "adapters", "audio", "chat_template", "functions", "modalities", "suffix",
        "web_search_options", "guided_choice", "guided_grammar", "guided_json", "guided_regex",
        "structured_outputs",
    )  # fmt: skip

    max_tokens: Limit = None
    max_completion_tokens: Limit = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    best_of: int | None = None
    stop: Stops = []
    stream_options: StreamOptions = StreamOptions()
    top_logprobs: Annotated[int, Field(ge=-1, le=20)] = 0  # mlx-lm's clients send -1 for none
    response_format: Json = {}
    json_schema: Json | None = None  # these two are llama.cpp's
    grammar: str = ""

    def output_format(self) -> tuple[OutputFormat | None, str]:
        """With the name of the field that asks for it."""
        asked = {
            "response_format": tools.read_format(self.response_format, "response_format"),
            "json_schema": None if self.json_schema is None else OutputFormat(self.json_schema),
            "grammar": OutputFormat(grammar=self.grammar) if self.grammar else None,
        }
        names = [name for name, output in asked.items() if output] or ["response_format"]
        if len(names) > 1:
            raise ApiError(f"{names[0]} and {names[1]} cannot both be given", names[1])
        return asked[names[0]], names[0]

    def options(self, logprobs: int | None, **others: Any) -> ReplyOptions:
        """`logprobs` is the count of alternatives, or None if that field asks for nothing."""
        if self.best_of not in (None, self.n):
            raise unsupported("best_of", "best_of")
        if logprobs is not None or self.top_logprobs > 0:
            logprobs = max(logprobs or 0, self.top_logprobs)
        limit = self.max_completion_tokens
        return ReplyOptions(
            max_tokens=self.max_tokens if limit is None else limit,
            stops=self.stop,
            copies=self.n,
            top_logprobs=logprobs,
            format_field=self.output_format()[1],
            **others,
        )


class ChoicesExchange(Exchange):
    def __init__(self, name: str, kind: str, completion: Completion, request: ChoicesRequest):
        super().__init__(name, completion, request.stream)
        self._include_usage = request.stream_options.include_usage
        self._scoring = completion.options.top_logprobs is not None
        self._heading = {
            "id": name,
            "object": kind,
            "created": int(time.time()),
            "model": completion.model,
            "system_fingerprint": f"effort-{__version__}",
            "effort": completion.settings.effort,
        }

    @abc.abstractmethod
    def _whole_choice(self, choice: int) -> Json: ...

    def _write_chunk(self, choice: int, fields: Json, outcome: Outcome | None = None) -> None:
        """A choice's last chunk has its `outcome`."""
        entry = {"index": choice, "logprobs": None, "finish_reason": None} | fields
        chunk = self._heading | {"choices": [entry]}
        chunk |= {"usage": None} if self._include_usage else {}
        self._write(chunk | ({"share_read": outcome.share_read} if outcome else {}))

    def finish(self) -> Json:
        totals = self._heading | {"usage": self._usage()} | self._dial()
        if not self.stream:
            numbers = range(self.completion.choices)
            return totals | {"choices": [{"index": n} | self._whole_choice(n) for n in numbers]}
        if self._include_usage:
            self._write(totals | {"choices": []})
        self._write("[DONE]")
        return totals

    def fail(self, error: ApiError) -> None:
        self._write(self.error_body(error))

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        outcomes = [outcome for _, outcome in sorted(self._outcomes.items())]
        firsts = outcomes[:: self.completion.options.copies]
        read = sum(outcome.prompt_tokens for outcome in firsts)
        written = sum(outcome.tokens for outcome in outcomes)
        details = {}
        if drafted := sum(outcome.drafted for outcome in outcomes):
            details["accepted_prediction_tokens"] = sum(outcome.accepted for outcome in outcomes)
            details["rejected_prediction_tokens"] = drafted - details["accepted_prediction_tokens"]
        if thought := sum(parser.thought_tokens for parser in self.completion.parsers.values()):
            details["reasoning_tokens"] = thought
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(o.cached_tokens for o in firsts)},
        } | ({"completion_tokens_details": details} if details else {})
