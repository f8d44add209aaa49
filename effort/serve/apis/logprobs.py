"""Log probabilities as OpenAI writes them."""

import codecs
import math
from typing import Any

from effort.runtime.engine import Logprobs
from effort.serve.fields import Json

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for what JSON has no number for


def entries(tokenizer: Any, scores: list[Logprobs]) -> list[Json]:
    return [
        _entry(tokenizer, score.token, score.logprob)
        | {"top_logprobs": [_entry(tokenizer, *other) for other in score.top]}
        for score in scores
    ]


def _entry(tokenizer: Any, token: int, logprob: float) -> Json:
    spelled = tokenizer.token_bytes(token)
    number = max(logprob, _IMPOSSIBLE) if math.isfinite(logprob) else _IMPOSSIBLE
    return {"id": token, "token": _shown(spelled), "logprob": number, "bytes": list(spelled)}


def _shown(spelled: bytes) -> str:
    """A token that is only part of a character is written as OpenAI writes it."""
    try:
        return spelled.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)


class LogprobColumns:
    """A completion's, beside mlx-lm's `content`. `offset` is where its first token starts."""

    def __init__(self, tokenizer: Any, offset: int) -> None:
        self._tokenizer, self._offset = tokenizer, offset
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def of(self, scores: list[Logprobs], unscored: list[int]) -> Json:
        """The next tokens. Nothing comes before the prompt's first, so it has no score."""
        content = entries(self._tokenizer, scores)
        tokens = [*unscored, *(score.token for score in scores)]
        spelled, blank = [*map(self._tokenizer.token_bytes, tokens)], [None] * len(unscored)
        tops = [
            {other["token"]: other["logprob"] for other in (entry, *entry["top_logprobs"][::-1])}
            for entry in content
        ]
        return {
            "tokens": [*map(_shown, spelled)],
            "token_logprobs": blank + [entry["logprob"] for entry in content],
            "top_logprobs": blank + [dict(reversed(top.items())) for top in tops],
            "text_offset": [*map(self._advance, spelled)],
            "content": content,
        }

    def _advance(self, spelled: bytes) -> int:
        start = self._offset
        self._offset += len(self._characters.decode(spelled))
        return max(start, 0)
