"""Sequences, and the step that advances them all."""

from effort.runtime.engine.events import End, Event, Outcome, Prefilled, PromptLogprobs, Sampled
from effort.runtime.engine.sampling import Logprobs, Sampling
from effort.runtime.engine.scheduler import Engine
from effort.runtime.engine.sequence import Sequence
from effort.runtime.engine.settings import Settings

__all__ = [
    "End", "Engine", "Event", "Logprobs", "Outcome", "Prefilled", "PromptLogprobs", "Sampled",
    "Sampling", "Sequence", "Settings",
]  # fmt: skip
