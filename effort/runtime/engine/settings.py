"""What a request asks of the engine."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from effort.runtime.engine.sampling import Sampling
from effort.text.events import ReplyPart
from effort.text.replies import MarkupParser


class Constraint(Protocol):
    """Limits the tokens of one reply."""

    def allowed(self) -> np.ndarray | None:
        """For each token, whether it may come next. None allows all."""

    def advance(self, token: int) -> None:
        """Take the token that came. It is not given one that ends the turn."""

    def check(self, reply: list[ReplyPart]) -> None:
        """Raise if a reply that has ended by itself is not valid."""


@dataclass(frozen=True)
class Settings:
    """What can differ from one reply to the next. A parser or a constraint serves only one."""

    effort: float
    max_tokens: int | None  # None runs to the end of the turn or of the context
    sampling: Sampling = field(default_factory=Sampling)
    draft_tokens: int = 0  # per check, if the engine has a draft effort
    constraint: Constraint | None = None

    prefix_tokens: int = 0  # how much of the prompt others are likely to start with

    parser: MarkupParser | None = None  # without one the reply is all text
    continuing: bool = False  # the reply carries on the prompt's text, so a first space counts

    top_logprobs: int | None = None  # None scores nothing
    score_prompt: bool = False  # these two prefill the prompt at the reply's effort
    prompt_logits: bool = False
