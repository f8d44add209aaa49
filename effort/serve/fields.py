"""Reading a request's body, and the fields that every API here shares."""

from __future__ import annotations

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

from effort.serve.failures import ApiError, unsupported
from effort.text import json_text

Json = dict[str, Any]

_LARGEST_SHIFT = 1e20  # a bias or a penalty this large decides the matter, and more overflows


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _clamped(value: float) -> float:
    if value != value:
        raise ValueError("must be a number")
    return min(max(value, -_LARGEST_SHIFT), _LARGEST_SHIFT)


def _minus_one_is_absent(value: Any) -> Any:
    """llama.cpp's and vLLM's clients write it for a setting that they leave alone."""
    return None if value == -1 else value


def _number_as_flag(value: Any) -> Any:
    return bool(value) if value in (0, 1) else value


def _flag_as_number(value: Any) -> Any:
    return int(value) if isinstance(value, bool) else value


Flag = Annotated[bool, BeforeValidator(_number_as_flag)]
Number = Annotated[float, BeforeValidator(_flag_as_number)]
Share = Annotated[Number, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Shift = Annotated[float, Field(allow_inf_nan=True), AfterValidator(_clamped)]
Unset = BeforeValidator(_minus_one_is_absent)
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
        """Clients write `null` for a field that they do not set, and some `false`, `[]` or `{}`."""
        if not isinstance(given, dict):
            raise ValueError("must be a JSON object")
        return {key: value for key, value in given.items() if not cls._is_absent(key, value)}

    @classmethod
    def _is_absent(cls, key: str, value: Any) -> bool:
        if (field := cls.model_fields.get(key)) is None:
            return value is None
        if value in ([], {}):  # Lua and PHP cannot tell the two apart
            return not field.is_required() and key != "json_schema"  # there `{}` is any JSON
        return value is None or (value is False and field.annotation is not bool)


class GenerationFields(Fields):
    """OpenAI's sampling fields, mlx-lm's and `effort`. None means the server's default."""

    # Ignoring one of these would give another answer than was asked for. Beside each are its
    # harmless values, which `false` and an empty value always are.
    refused: ClassVar[dict[str, list[Any]]] = {}

    model: str | None = None
    effort: Annotated[float, Field(gt=0, le=1)] | None = None
    stream: Flag = False
    num_draft_tokens: Count | None = None
    chat_template_kwargs: Json = {}

    temperature: Annotated[Number, Field(ge=0)] | None = None
    top_p: Share | None = None
    top_k: Annotated[Count | None, Unset] = None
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
    seed: Annotated[Annotated[int, Field(ge=0, lt=2**64)] | None, Unset] = None

    @model_validator(mode="before")
    @classmethod
    def _drop_what_does_nothing(cls, given: Any) -> Any:
        if isinstance(given, dict) and not given.get("xtc_probability"):
            return {key: value for key, value in given.items() if key != "xtc_threshold"}
        return given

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
            if name in cls.refused and value not in (False, "", [], {}, *cls.refused[name]):
                raise unsupported(name, name)
        return request
