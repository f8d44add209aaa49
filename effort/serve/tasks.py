"""From a request's fields to tokens and settings. All that can be refused is refused here."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from effort.errors import EffortError
from effort.formats import selection
from effort.io.terminal import warn
from effort.runtime.engine.generation import ContextError, Generator, Settings
from effort.runtime.engine.sampling import Sampling
from effort.serve.failures import ApiError
from effort.serve.schema import MOST_CHOICES, ChatRequest, Request, TextRequest, Tool
from effort.text import templates

# How a chat is spelled for a model without a template, unless the request has a `role_mapping`.
_ROLES = {
    "system": "ASSISTANT's RULE: ",
    "user": "USER: ",
    "assistant": "ASSISTANT: ",
    "stop": "\n",
}

MOST_SCORES = 2_000_000


class Prompt(NamedTuple):
    tokens: list[int]
    text: str | None = None  # of a completion that came as text
    calling: bool = False  # it ends by opening a tool call


class Completion(NamedTuple):
    request: ChatRequest | TextRequest
    prompts: list[Prompt]
    settings: Settings


@contextlib.contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except ApiError:
        raise
    except EffortError as error:
        code = "context_length_exceeded" if isinstance(error, ContextError) else None
        raise ApiError(str(error), param, code=code) from None


@dataclass(frozen=True)
class Service:
    """The one model, under its name, with what a request gets where it says nothing."""

    name: str
    generator: Generator
    defaults: Settings
    variables: dict[str, Any]  # for the chat template

    def effort_of(self, model: str) -> float:
        """A name that is not ours gets the model too, since some apps cannot change theirs."""
        name, _, suffix = model.rpartition(":")
        if not name or model == self.name:
            return self.defaults.effort
        try:
            return selection.check_effort(float(suffix))
        except (ValueError, EffortError):
            if name != self.name:
                return self.defaults.effort
        raise ApiError(f"the effort in {model} must be above 0 and at most 1", "model")

    def task(self, request: ChatRequest | TextRequest) -> Completion:
        settings = self._settings(request)
        with _blaming("messages" if isinstance(request, ChatRequest) else "prompt"):
            if isinstance(request, ChatRequest):
                prompts = [self._chat(request)]
            elif len(request.prompt) * request.n > MOST_CHOICES:
                raise EffortError(f"a request can ask for at most {MOST_CHOICES} completions")
            else:
                prompts = [self._text(prompt) for prompt in request.prompt]
            for prompt in prompts:
                self.generator.check(prompt.tokens, replying=settings.max_tokens > 0)
        self._check_scores(request.n, prompts, settings)
        return Completion(request, prompts, settings)

    def _check_scores(self, copies: int, prompts: list[Prompt], settings: Settings) -> None:
        """They are all in memory until the response is sent."""
        reply = min(settings.max_tokens, self.generator.context or settings.max_tokens)
        tokens = sum(reply + settings.score_prompt * len(prompt.tokens) for prompt in prompts)
        top = settings.top_logprobs
        if top is not None and copies * tokens * (top + 1) > MOST_SCORES:
            message = f"a request can ask for at most {MOST_SCORES} log probabilities"
            raise ApiError(message, "logprobs")

    def _settings(self, request: ChatRequest | TextRequest) -> Settings:
        echo = isinstance(request, TextRequest) and request.echo
        limits = request.max_completion_tokens, request.max_tokens, self.defaults.max_tokens
        max_tokens = next(limit for limit in limits if limit is not None)
        if not (max_tokens or echo):
            raise ApiError("max_tokens must be at least 1, except with echo", "max_tokens")
        top = None
        if request.logprobs is not False or request.top_logprobs > 0:
            top = max(request.top_logprobs, 0 if request.logprobs is True else request.logprobs)
        drafts = request.num_draft_tokens
        return Settings(
            effort=request.effort or self.effort_of(request.model or self.name),
            max_tokens=max_tokens,
            sampling=self._sampling(request),
            stop=request.stop,
            draft_tokens=self.defaults.draft_tokens if drafts is None else drafts,
            continuing=isinstance(request, TextRequest),
            top_logprobs=top,
            score_prompt=echo and top is not None,
        )

    def _sampling(self, request: Request) -> Sampling:
        rows = self.generator.model.vocabulary
        if (request.top_k or 0) >= rows:
            raise ApiError(f"top_k must be below {rows}", "top_k")
        if not all(0 <= token < rows for token in request.logit_bias or ()):
            raise ApiError(f"the tokens of logit_bias must be from 0 to {rows - 1}", "logit_bias")
        if 0 < (request.repetition_penalty or 0) < 1e-20:
            raise ApiError("repetition_penalty is too near 0 to divide by", "repetition_penalty")
        names = {field.name for field in dataclasses.fields(Sampling)}
        given = request.model_dump(include=names, exclude_none=True)
        return dataclasses.replace(self.defaults.sampling, **given)

    def _text(self, prompt: str | list[int]) -> Prompt:
        if isinstance(prompt, list):
            return Prompt(prompt)
        return Prompt(self.generator.tokenizer.encode(prompt), prompt)

    def _chat(self, request: ChatRequest) -> Prompt:
        tokenizer = self.generator.tokenizer
        with _blaming("chat_template_kwargs"):
            templates.check_variables(request.chat_template_kwargs)
        tools, calling = self._tools(request)
        if not tokenizer.has_chat_template:
            return Prompt(tokenizer.encode(_plain(request)))
        tokens = tokenizer.apply_chat_template(
            [message.model_dump(exclude_unset=True) for message in request.messages],
            tools=tools or None,
            add_generation_prompt=True,
            **self.variables | request.chat_template_kwargs,
        )
        opening = tokenizer.tool_call_start_tokens if calling else ()
        return Prompt([*tokens, *opening], calling=calling)

    def _tools(self, request: ChatRequest) -> tuple[list[dict[str, Any]], bool]:
        """The tools to show the model, and whether it has to call one."""
        tools, choice, tokenizer = request.tools, request.tool_choice, self.generator.tokenizer
        if choice == "none":
            return [], False
        if tools and not tokenizer.has_chat_template:
            raise ApiError("tools need a chat template, and this model has none", "tools")
        able = tokenizer.has_tool_calling
        if choice == "auto":
            if tools and not able:
                warn("a request offers tools, but this model's calls will come as plain content")
            return tools, False
        if not able:
            raise ApiError("this model has no known way to call a tool", "tool_choice")
        if isinstance(choice, Tool):
            tools = [tool for tool in tools if _name(tool) == choice.function.name]
        if not tools:
            raise ApiError("tool_choice asks for a tool that is not among tools", "tool_choice")
        return tools, True


def _name(tool: dict[str, Any]) -> object:
    function = tool.get("function")
    return function.get("name") if isinstance(function, dict) else None


def _plain(request: ChatRequest) -> str:
    roles = request.role_mapping or _ROLES
    turns = (roles.get(m.role, "") + m.content + roles.get("stop", "") for m in request.messages)
    return ("".join(turns) + roles.get("assistant", "")).rstrip()
