"""From a request to tokens and settings. All that the model cannot do is refused here."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from effort.errors import EffortError
from effort.formats import selection
from effort.runtime.engine import Engine, Sampling, Settings
from effort.runtime.engine.constraints import ConstraintCompiler
from effort.serve.failures import ApiError, blaming
from effort.serve.fields import GenerationFields
from effort.text import lengths
from effort.text.chat import Chat, ChatEncoder, ChatPrompt
from effort.text.replies import MarkupParser, ReplyFormat
from effort.text.schemas import GrammarError

MOST_CHOICES = 128
MOST_LOGPROBS = 2_000_000


@dataclass(frozen=True)
class ReplyOptions:
    """What the APIs each have their own words for."""

    max_tokens: int | None = None
    stops: Sequence[str] = ()
    copies: int = 1  # the replies to each prompt
    top_logprobs: int | None = None
    echo: bool = False
    # The request's own names, for a refusal to point at.
    prompt_field: str = "messages"
    limit_field: str = "max_tokens"
    format_field: str = "response_format"


class Prompt(NamedTuple):
    tokens: list[int]
    text: str | None = None  # of a completion that came as text


@dataclass
class Completion:
    """A checked request. Its choices are numbered through the copies of each prompt in turn."""

    model: str  # the name of what answers
    prompts: list[Prompt]
    options: ReplyOptions
    settings: Settings
    reply_format: ReplyFormat
    tokenizer: Any
    parsers: dict[int, MarkupParser] = field(default_factory=dict)  # of the choices begun

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.options.copies

    def prompt_of(self, choice: int) -> Prompt:
        return self.prompts[choice // self.options.copies]

    def begin(self, choice: int) -> Settings:
        """The settings, with a seed, a parser and a constraint that are this choice's alone."""
        parser = MarkupParser(self.tokenizer, self.reply_format, self.options.stops)
        self.parsers[choice] = parser
        sampling, constraint = self.settings.sampling, self.settings.constraint
        if isinstance(sampling.seed, int):
            sampling = replace(sampling, seed=(choice % self.options.copies, sampling.seed))
        constraint = constraint and constraint.copy()
        return replace(self.settings, sampling=sampling, parser=parser, constraint=constraint)


class Service:
    """The one model, under its name, with what a request gets where it says nothing.

    Nothing here runs the model, so any thread may call it.
    """

    def __init__(
        self, name: str, engine: Engine, defaults: Settings, variables: dict[str, Any]
    ) -> None:
        self.name, self.engine, self.tokenizer = name, engine, engine.tokenizer
        self._defaults = defaults
        self._encoder = ChatEncoder(self.tokenizer, variables)
        self._compiler = ConstraintCompiler(self.tokenizer)

    def resolve(self, model: str | None) -> tuple[str, float]:
        """The name of what answers to `model`, and its effort.

        A name that is not ours gets the model too, since some apps cannot change theirs.
        """
        name, _, suffix = (model or "").rpartition(":")
        if not model or name != self.name:
            return self.name, self._defaults.effort
        try:
            return model, selection.check_effort(float(suffix))
        except (ValueError, EffortError):
            message = f"the effort in {model} must be above 0 and at most 1"
            raise ApiError(message, "model") from None

    def encode(self, chat: Chat, prompt_field: str) -> ChatPrompt:
        choice, offered = chat.tool_choice, {tool.name for tool in chat.tools}
        if (choice.required and not chat.callable_tools) or not offered >= {*(choice.names or ())}:
            raise ApiError("tool_choice asks for a tool that is not among tools", "tool_choice")
        with blaming(prompt_field):
            return self._encoder.encode(chat, self.engine.context)

    def chat(self, request: GenerationFields, chat: Chat, options: ReplyOptions) -> Completion:
        tokens, reply_format = self.encode(chat, options.prompt_field)
        prefix = self._encoder.shared_prefix(chat, tokens)
        return self._completion(request, [Prompt(tokens)], chat, reply_format, options, prefix)

    def text(
        self, request: GenerationFields, prompts: list[Any], chat: Chat, options: ReplyOptions
    ) -> Completion:
        """Replies that continue each text or list of tokens. `chat` has only their format."""
        with blaming(options.prompt_field):
            if len(prompts) * options.copies > MOST_CHOICES:
                raise EffortError(f"a request can ask for at most {MOST_CHOICES} completions")
            encoded = [self._prompt(prompt) for prompt in prompts]
        return self._completion(request, encoded, chat, ReplyFormat(continuing=True), options)

    def _prompt(self, prompt: str | list[int]) -> Prompt:
        if isinstance(prompt, list):
            return Prompt(prompt)
        lengths.check_text(self.tokenizer, prompt, self.engine.context)
        return Prompt(self.tokenizer.encode(prompt), prompt)

    def _completion(
        self,
        request: GenerationFields,
        prompts: list[Prompt],
        chat: Chat,
        reply_format: ReplyFormat,
        options: ReplyOptions,
        prefix_tokens: int = 0,
    ) -> Completion:
        if options.max_tokens == 0 and not options.echo:
            name = options.limit_field
            raise ApiError(f"{name} must be at least 1, except with echo", name)
        with blaming(options.prompt_field):
            for prompt in prompts:
                self.engine.check(prompt.tokens, replying=options.max_tokens != 0)
        try:
            constraint = self._compiler.compile(chat, reply_format)
        except EffortError as error:
            of_tool = isinstance(error, GrammarError) and error.tool is not None
            raise ApiError(str(error), "tools" if of_tool else options.format_field) from None
        if chat.output_format and chat.output_format.schema is not None:
            options = replace(options, stops=())  # JSON that is cut short is never valid
        model, effort = self.resolve(request.model)
        drafts = request.num_draft_tokens
        settings = Settings(
            effort=request.effort or effort,
            max_tokens=self._max_tokens(prompts, options),
            sampling=self._sampling(request),
            draft_tokens=self._defaults.draft_tokens if drafts is None else drafts,
            constraint=constraint,
            prefix_tokens=prefix_tokens,
            top_logprobs=options.top_logprobs,
            score_prompt=options.echo and options.top_logprobs is not None,
        )
        return Completion(model, prompts, options, settings, reply_format, self.tokenizer)

    def _max_tokens(self, prompts: list[Prompt], options: ReplyOptions) -> int | None:
        """Log probabilities are all in memory until the response is sent, so they are bounded."""
        limit = self._defaults.max_tokens if options.max_tokens is None else options.max_tokens
        if options.top_logprobs is None:
            return limit
        tokens = MOST_LOGPROBS // (options.top_logprobs + 1) // options.copies
        tokens -= options.echo * sum(len(prompt.tokens) for prompt in prompts)
        room = tokens // len(prompts)
        if limit is None and room > 0:
            return room
        if limit is None or min(limit, self.engine.context or limit) > room:
            message = f"a request can ask for at most {MOST_LOGPROBS} log probabilities"
            raise ApiError(message, "logprobs")
        return limit

    def _sampling(self, request: GenerationFields) -> Sampling:
        rows = self.engine.model.vocabulary
        if (request.top_k or 0) >= rows:
            raise ApiError(f"top_k must be below {rows}", "top_k")
        if not all(0 <= token < rows for token in request.logit_bias or ()):
            raise ApiError(f"the tokens of logit_bias must be from 0 to {rows - 1}", "logit_bias")
        if 0 < (request.repetition_penalty or 0) < 1e-20:
            raise ApiError("repetition_penalty is too near 0 to divide by", "repetition_penalty")
        names = {each.name for each in fields(Sampling)}
        given = request.model_dump(include=names, exclude_none=True)
        return replace(self._defaults.sampling, **given)
