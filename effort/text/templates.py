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
