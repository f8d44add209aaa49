"""One reply at a time, through a listener."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from effort.runtime.engine import ContextError, End, Engine, Logprobs, Outcome, Settings
from effort.runtime.engine.events import PromptLogprobs, Sampled
from effort.text.events import Text

__all__ = ["ContextError", "Generator", "Listener", "Outcome", "Settings", "Step"]


class Step(NamedTuple):
    text: str
    score: Logprobs | None


class Listener:
    halted = False

    def scored(self, scores: list[Logprobs]) -> None: ...

    def step(self, step: Step) -> None: ...


class Generator(Engine):
    def reply(self, prompt: list[int], settings: Settings, listener: Listener) -> Outcome:
        sequence = self.add(prompt, settings)
        with contextlib.ExitStack():
            while self.busy:
                if listener.halted:
                    self.cancel(sequence)
                steps: list[Step] = []
                for _, event in self.step():
                    if isinstance(event, PromptLogprobs):
                        listener.scored(event.logprobs)
                    elif isinstance(event, Sampled):
                        steps.append(Step("", event.logprobs))
                    elif isinstance(event, Text):
                        steps[-1] = steps[-1]._replace(text=steps[-1].text + event.text)
                    elif isinstance(event, End) and event.error:
                        raise event.error
                for step in steps:
                    listener.step(step)
        return sequence.outcome
