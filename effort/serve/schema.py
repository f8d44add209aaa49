"""The fields of a request: OpenAI's, mlx-lm's and `effort`. None means the server's default."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from effort.serve.failures import ApiError

MOST_CHOICES = 128


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _prompts(value: Any) -> Any:
    one_of_tokens = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if one_of_tokens else _listed(value)


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        if not (isinstance(part, dict) and part.get("type") == "text"):
            raise ValueError("only parts of the type text are supported")
        if not isinstance(part.get("text"), str):
            raise ValueError("a part's text must be a string")
    return "".join(part["text"] for part in content)


def _within_fp32(value: float) -> float:
    """A bias or a penalty this large already decides the matter, and a larger one overflows."""
    return min(max(value, -1e20), 1e20)


Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Shift = Annotated[float, AfterValidator(_within_fp32)]
Stop = Annotated[str, Field(max_length=1024)]
Top = Annotated[int, Field(ge=0, le=20)]


class _Fields(BaseModel):
    """Fields that are not named here are let through, since apps send their own."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("must be a JSON object")
        return {key: value for key, value in given.items() if value is not None}


class StreamOptions(_Fields):
    include_usage: bool = False


class Request(_Fields):
    model: str | None = None
    effort: Annotated[float, Field(gt=0, le=1)] | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stop: Annotated[list[Stop], BeforeValidator(_listed), Field(max_length=256)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    top_logprobs: Annotated[int, Field(ge=-1, le=20)] = 0  # mlx-lm's clients send -1 for none
    num_draft_tokens: Count | None = None

    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Share | None = None
    top_k: Count | None = None
    min_p: Share | None = None
    xtc_probability: Share | None = None
    xtc_threshold: Annotated[float, Field(ge=0, le=0.5)] | None = None
    logit_bias: (
        dict[Annotated[int, Field(strict=False)], Annotated[Shift, Field(strict=False)]] | None
    ) = None
    repetition_penalty: Annotated[Shift, Field(ge=0)] | None = None
    repetition_context_size: Count | None = None
    presence_penalty: Shift | None = None
    presence_context_size: Count | None = None
    frequency_penalty: Shift | None = None
    frequency_context_size: Count | None = None
    seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            request = cls.model_validate_json(body.decode("utf-8-sig"))
        except UnicodeError:
            raise ApiError("the body is not UTF-8") from None
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            place, reason = first["loc"], first["msg"].removeprefix("Value error, ")
            name = ".".join(map(str, place)) or "the body"
            raise ApiError(f"{name}: {reason}", str(place[0]) if place else None) from None
        request._refuse_what_would_be_ignored()
        return request

    def _refuse_what_would_be_ignored(self) -> None:
        harmless: dict[str, list[Any]] = {
            "adapters": [""],
            "best_of": [self.n],
            "chat_template": [],
            "functions": [[]],
            "response_format": [{}, {"type": "text"}],
            "suffix": [""],
        }
        for name, value in (self.model_extra or {}).items():
            if name in harmless and value not in harmless[name]:
                raise ApiError(f"{name} is not supported", name, code="unsupported_parameter")


class TextRequest(Request):
    prompt: Annotated[
        list[Annotated[str, Field(min_length=1)] | Annotated[list[int], Field(fail_fast=True)]],
        Field(min_length=1, fail_fast=True),
        BeforeValidator(_prompts),
    ]
    echo: bool = False
    logprobs: Top | bool = False


class Function(_Fields):
    name: str


class Tool(_Fields):
    """What a call of a tool and a choice of one have in common."""

    function: Function


class Message(_Fields):
    role: str
    content: Annotated[str, BeforeValidator(_joined)] = ""
    tool_calls: list[Tool] = []


class ChatRequest(Request):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    logprobs: bool = False
    tools: list[dict[str, Any]] = []  # as they came: a template spells their keys in order
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    role_mapping: dict[str, str] = {}
