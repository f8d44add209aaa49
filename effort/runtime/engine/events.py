"""What a step reports of a sequence. No event knows of any API."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from effort.runtime.engine.sampling import Logprobs
from effort.text.events import ReplyPart

Finish = Literal["stop", "length", "halted"]


@dataclass
class Outcome:
    """How a reply went. The prompt's time runs to the first token, the reply's includes it."""

    prompt_tokens: int
    cached_tokens: int = 0
    tokens: int = 0
    finish: Finish = "halted"
    prompt_seconds: float = 0.0
    reply_seconds: float = 0.0
    share_read: float = 0.0
    drafted: int = 0
    accepted: int = 0


class Prefilled(NamedTuple):
    """A chunk of the prompt has been prefilled. Both are counts of tokens."""

    done: int
    total: int


class PromptLogprobs(NamedTuple):
    """Of the prompt's tokens from the second on."""

    logprobs: list[Logprobs]


class Sampled(NamedTuple):
    """The reply's next token. Its text follows, or comes later, or never if it is a stop."""

    token: int
    logprobs: Logprobs | None


class End(NamedTuple):
    """A sequence's last event."""

    outcome: Outcome
    error: Exception | None = None


Event = Prefilled | PromptLogprobs | Sampled | ReplyPart | End
