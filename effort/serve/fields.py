"""Reading a request's body, and the fields that every API here shares."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from effort.serve.failures import ApiError, blaming, unsupported
from effort.text import json_text, templates

Json = dict[str, Any]

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_HARMLESS = {"modalities": ["text"], "response_format": {"type": "text"}, "truncation": "disabled"}
_LARGEST_SHIFT = 1e20  # a bias or a penalty this large decides the matter, and more overflows


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def string(holder: Json, key: str, param: str) -> str:
    if not isinstance(value := holder.get(key), str):
        raise ApiError(f"{param}: {key} must be a string", param)
    return value


def text_of(content: Any, param: str, between: str = "") -> str:
    """A message's content in any API: a string, or a list of parts that all are text."""
    if content is None or isinstance(content, str):
        return content or ""
    if not (isinstance(content, list) and all(isinstance(part, dict) for part in content)):
        raise ApiError(f"{param}: content must be a string or a list of parts", param)
    for part in content:
        if part.get("type") not in _TEXT_PARTS:
            raise unsupported(f"a part of the type {part.get('type')!s:.60}", param)
    texts = (string(p, "refusal" if p["type"] == "refusal" else "text", param) for p in content)
    return between.join(texts)


Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Shift = Annotated[float, AfterValidator(lambda x: min(max(x, -_LARGEST_SHIFT), _LARGEST_SHIFT))]
Unset = BeforeValidator(lambda x: None if x == -1 else x)  # as llama.cpp's and vLLM's clients mean
Limit = Annotated[Annotated[int, Field(ge=0)] | None, Unset]
Stops = Annotated[
    list[Annotated[str, Field(max_length=1024)]], BeforeValidator(listed), Field(max_length=256)
]


class Fields(BaseModel):
    """A JSON object. Fields that are not named are let through, since apps send their own."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _drop_what_is_absent(cls, given: Any) -> Any:
        """Clients write `null` for a field that they do not set."""
        if not isinstance(given, dict):
            raise ValueError("must be a JSON object")
        return {key: value for key, value in given.items() if value is not None}


class GenerationFields(Fields):
    """OpenAI's sampling fields, mlx-lm's and `effort`. None means the server's default."""

    # Ignoring one of these would give another answer than was asked for.
    refused: ClassVar[tuple[str, ...]] = ()

    model: str | None = None
    effort: Annotated[float, Field(gt=0, le=1)] | None = None
    stream: bool = False
    num_draft_tokens: Count | None = None
    chat_template_kwargs: Json = {}

    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Share | None = None
    top_k: Annotated[Count | None, Unset] = None
    min_p: Share | None = None
    xtc_probability: Share | None = None
    xtc_threshold: Annotated[float, Field(ge=0, le=0.5)] | None = None
    logit_bias: dict[Annotated[int, Field(strict=False)], Shift] | None = None
    repetition_penalty: Annotated[Shift, Field(ge=0)] | None = None
    repetition_context_size: Count | None = None
    presence_penalty: Shift | None = None
    presence_context_size: Count | None = None
    frequency_penalty: Shift | None = None
    frequency_context_size: Count | None = None
    seed: Annotated[Annotated[int, Field(ge=0, lt=2**64)] | None, Unset] = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            text = json_text.without_lone_surrogates(body.decode("utf-8-sig"))
            request = cls.model_validate_json(text)
        except UnicodeError:
            raise ApiError("the body is not UTF-8") from None
        except ValidationError as error:
            # Of the kinds that a field may be, the one that got furthest is the one that was meant.
            faults = error.errors(include_url=False, include_input=False)
            field = faults[0]["loc"][:1]
            fault = max((f for f in faults if f["loc"][:1] == field), key=lambda f: len(f["loc"]))
            name = ".".join(str(step) for step in fault["loc"] if "[" not in str(step))
            reason = fault["msg"].removeprefix("Value error, ")
            param = str(field[0]) if field else None
            raise ApiError(f"{name or 'the body'}: {reason:.300}", param) from None
        for name, value in (request.model_extra or {}).items():
            if name in cls.refused and value and value != _HARMLESS.get(name):
                raise unsupported(name, name)
        with blaming("chat_template_kwargs"):
            templates.check_variables(request.chat_template_kwargs)
        return request
