"""What a request asks of the engine."""

from dataclasses import dataclass, field

from effort.runtime.engine.constraints import GrammarConstraint
from effort.runtime.engine.sampling import Sampling
from effort.text.replies import MarkupParser


@dataclass(frozen=True)
class Settings:
    """What can differ from one reply to the next. A parser or a constraint serves only one."""

    effort: float
    max_tokens: int | None  # None runs to the end of the turn or of the context
    sampling: Sampling = field(default_factory=Sampling)
    draft_tokens: int = 0  # per check, if the engine has a draft effort
    constraint: GrammarConstraint | None = None
    prefix_tokens: int = 0  # how much of the prompt others are likely to start with
    parser: MarkupParser | None = None  # without one the reply is all text

    top_logprobs: int | None = None  # None scores nothing
    score_prompt: bool = False  # which prefills the prompt at the reply's effort
