"""The variables that a user may hand to a chat template."""

import inspect
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from effort.errors import EffortError

# These travel with the variables but steer the tokenizer: one of them replaces the template.
_RESERVED = {
    "messages",
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
} - {"documents"}


def check_variables(variables: Mapping[str, Any]) -> None:
    if reserved := _RESERVED.intersection(variables):
        raise EffortError(f"{min(reserved)} cannot be set: only the template's own variables can")


def given_variables(variables: Mapping[str, Any]) -> dict[str, Any]:
    """A request's. It may switch off what steers the tokenizer, since that is off already."""
    # A request that continues its last message has said so by now.
    kept = {
        name: value
        for name, value in variables.items()
        if name not in _RESERVED or (value and name != "continue_final_message")
    }
    if variables.get("add_generation_prompt") is True:
        del kept["add_generation_prompt"]
    check_variables(kept)
    if variables.get("add_generation_prompt") is False:
        kept["add_generation_prompt"] = False
    return kept
