"""OpenAI's Completions: continue a text, or score it."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from effort.runtime.engine import End, Event, Logprobs, PromptLogprobs, Sampled
from effort.serve.apis.base import new_id
from effort.serve.apis.choices import ChoicesExchange, ChoicesRequest
from effort.serve.apis.logprobs import LogprobColumns
from effort.serve.fields import Json, listed
from effort.serve.service import Service
from effort.text.chat import Chat
from effort.text.events import Text


def _prompts(value: Any) -> Any:
    one_of_tokens = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if one_of_tokens else listed(value)


class TextRequest(ChoicesRequest):
    prompt: Annotated[
        list[Annotated[str, Field(min_length=1)] | Annotated[list[int], Field(fail_fast=True)]],
        Field(min_length=1, fail_fast=True),
        BeforeValidator(_prompts),
    ]
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=20)] | bool | None = None


@dataclass
class _TextChoice:
    """What is not sent yet."""

    columns: LogprobColumns
    pieces: list[str]
    scores: list[Logprobs] = field(default_factory=list)
    unscored: list[int] = field(default_factory=list)


class TextExchange(ChoicesExchange):
    def __init__(self, service: Service, body: bytes) -> None:
        request = TextRequest.parse(body)
        asked = request.logprobs
        if isinstance(asked, bool):  # as mlx-lm's clients send it
            asked = 0 if asked else None
        options = request.options(asked, echo=request.echo, prompt_field="prompt")
        chat = Chat((), output_format=request.output_format()[0])
        completion = service.text(request, request.prompt, chat, options)
        super().__init__(new_id("cmpl-"), "text_completion", completion, request)
        self._echo = request.echo
        self._choices: dict[int, _TextChoice] = {}

    def _begin(self, choice: int) -> _TextChoice:
        tokens, text = self.completion.prompt_of(choice)
        spelled = b"".join(map(self._tokenizer.token_bytes, tokens)).decode(errors="replace")
        text = spelled if text is None else text
        # Echoed tokens can spell more than the text, as with a first `<s>`.
        offset = len(text) - len(spelled) if self._echo else len(text)
        return _TextChoice(LogprobColumns(self._tokenizer, offset), [text] if self._echo else [])

    def _handle(self, choice: int, event: Event) -> None:
        if choice not in self._choices:
            self._choices[choice] = self._begin(choice)
        held = self._choices[choice]
        if isinstance(event, PromptLogprobs):
            held.scores += event.logprobs
            held.unscored = self.completion.prompt_of(choice).tokens[:1]
        elif isinstance(event, Sampled) and event.logprobs and self._echo:
            # A harness finds the prompt's scores by dropping one entry for each token it asked for.
            held.scores.append(event.logprobs)
        elif isinstance(event, Text):
            held.pieces.append(event.text)
            held.scores += [] if self._echo else self._logprobs_of(choice, event)
            if self.stream:
                self._write_chunk(choice, self._take(choice))
        elif isinstance(event, End) and self.stream:
            self._write_chunk(choice, self._whole_choice(choice), event.outcome)

    def _take(self, choice: int) -> Json:
        held = self._choices[choice]
        scored = held.scores or held.unscored or (self._scoring and not self.stream)
        logprobs = held.columns.of(held.scores, held.unscored) if scored else None
        taken = {"text": "".join(held.pieces), "logprobs": logprobs}
        held.pieces, held.scores, held.unscored = [], [], []
        return taken

    def _whole_choice(self, choice: int) -> Json:
        return self._take(choice) | {"finish_reason": self._outcomes[choice].finish}
