"""Decoding: one token per pass over the model, or several by speculative drafting."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import mlx.core as mx

from effort.runtime.engine.sequence import Sequence
from effort.runtime.model.route import Feed, Logits, Route

# Around work for some sequences: a failure inside ends those, and spares the others.
Guard = Callable[..., AbstractContextManager[None]]


def advance(route: Route, sequences: list[Sequence], draft_effort: float, guard: Guard) -> None:
    """Give each of these sequences, which share an effort, at least one more token."""
    drafts: dict[Sequence, list[mx.array]] = {}
    for sequence in sequences:
        if size := _draft_size(sequence, draft_effort):
            with guard(sequence):
                drafts[sequence] = _draft(route, sequence, draft_effort, size)
    _pass(route, [each for each in sequences if not each.picks], drafts, guard)
    # A GPU is given its next token's work before we wait for this one.
    ahead = [each for each in sequences if _works_ahead(each, draft_effort)]
    _pass(route, ahead, {}, guard)
    for sequence in sequences:
        if sequence.picks and not sequence.ended:
            with guard(sequence):
                sequence.report()


def _drafts(sequence: Sequence, draft_effort: float) -> bool:
    return 0 < draft_effort < sequence.settings.effort and sequence.settings.draft_tokens > 0


def _works_ahead(sequence: Sequence, draft_effort: float) -> bool:
    """A constraint has to see each token before it can limit the next."""
    waits = sequence.settings.constraint or _drafts(sequence, draft_effort)
    return sequence.sampler.lazy and not waits and sequence.left > 0


def _draft_size(sequence: Sequence, draft_effort: float) -> int:
    """The first token waits for no draft, and a sliding window that is full can forget none."""
    if not (_drafts(sequence, draft_effort) and sequence.outcome.tokens):
        return 0
    size = min(sequence.settings.draft_tokens, sequence.left - 1)
    return size if sequence.cache.can_rewind(sequence.position + size + 1) else 0


def _draft(route: Route, sequence: Sequence, effort: float, size: int) -> list[mx.array]:
    tokens = [sequence.last]
    for position in range(sequence.position, sequence.position + size):
        (logits,) = route.decode([Feed(tokens[-1], sequence.cache)], effort)
        tokens.append(sequence.sampler.pick(logits[0], tokens[-1], position)[0])
    sequence.cache.rewind(sequence.position)
    return tokens[1:]


def _pass(
    route: Route, sequences: list[Sequence], drafts: dict[Sequence, list[mx.array]], guard: Guard
) -> None:
    if not (sequences := [each for each in sequences if not each.ended]):
        return
    with guard(*sequences):
        feeds = [
            Feed(_joined(each.last, drafts.get(each, [])), each.cache, each.meter)
            for each in sequences
        ]
        results = route.decode(feeds, sequences[0].settings.effort)
        for sequence, logits in zip(sequences, results, strict=True):
            with guard(sequence):
                if sequence in drafts:
                    _check(sequence, drafts[sequence], logits)
                else:
                    sequence.pick(logits[0])


def _joined(last: mx.array, drafts: list[mx.array]) -> mx.array:
    return mx.concatenate([last, *drafts], axis=1) if drafts else last


def _check(sequence: Sequence, drafts: list[mx.array], logits: Logits) -> None:
    """Report the drafts up to the first wrong one, and the right token in its place."""
    sequence.outcome.drafted += len(drafts)
    for place, draft in enumerate([*drafts, None]):
        sequence.pick(logits[place])
        token = sequence.report()
        agreed = draft is not None and token == draft.item()
        sequence.outcome.accepted += agreed
        if sequence.ended or not agreed:
            break
    sequence.cache.rewind(sequence.position)
