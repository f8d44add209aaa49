"""JSON as clients and models really write it."""

import json
import re
from collections.abc import Iterator
from typing import Any

from effort.errors import EffortError

DEEPEST = 200  # pydantic's limit for a request's body

# An escaped backslash and a whole pair are matched so that the search steps over them.
_SURROGATES = re.compile(
    r"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE
)
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"', re.DOTALL)


def without_lone_surrogates(text: str) -> str:
    """Half an emoji, as a client sends when it cuts a string, becomes a replacement character."""
    return _SURROGATES.sub(lambda match: r"\ufffd" if match[1] else match[0], text)


def loads(text: str) -> Any:
    """Raises ValueError for a text that is not JSON, and EffortError for one nested too deep."""
    try:
        value = json.loads(without_lone_surrogates(text))
        if depth(value) <= DEEPEST:
            return value
    except RecursionError:
        pass
    raise EffortError(f"JSON can be nested at most {DEEPEST} deep")


def dumps(value: Any) -> str:
    """Raises ValueError for a number that JSON cannot hold."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def levels(value: Any) -> Iterator[list[Any]]:
    """What the outermost object or array holds, then what those hold, and so on."""
    level = [value]
    while holders := [each for each in level if isinstance(each, dict | list)]:
        level = [v for each in holders for v in (each.values() if isinstance(each, dict) else each)]
        yield level


def depth(value: Any) -> int:
    return sum(1 for _ in levels(value))


def ends_inside_string(text: str) -> bool:
    position = 0
    while (opening := text.find('"', position)) >= 0:
        if not (string := _STRING.match(text, opening)):
            return True
        position = string.end()
    return False
