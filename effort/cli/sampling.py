"""The sampling that a model's makers ask for in its `generation_config.json`."""

import argparse
from typing import Any

from effort.cli.options import SAMPLING
from effort.errors import EffortError
from effort.families import companions
from effort.io.folders import Folder
from effort.io.terminal import warn
from effort.runtime.engine import Sampling

_FILE = "generation_config.json"
_FLAGS = {"temperature": "temp"} | {k: k for k in ("top_p", "top_k", "min_p", "repetition_penalty")}
# As in transformers, for a file that asks for sampling.
_WHEN_SAMPLING = {"temperature": 1.0, "top_k": 50}
# Other settings that change a reply there, each with the value that does nothing.
_NOT_FOLLOWED: dict[str, Any] = {
    "num_beams": 1, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None,
    "no_repeat_ngram_size": 0, "presence_penalty": 0, "frequency_penalty": 0, "penalty_alpha": 0,
    "bad_words_ids": [], "suppress_tokens": [], "begin_suppress_tokens": [], "sequence_bias": [],
}  # fmt: skip
_WHOLE_TEXT = 2**31 - 1


def sampling_of(args: argparse.Namespace, folder: Folder) -> Sampling:
    """The sampling flags, and for each that is None the model's setting or else the default."""
    flags = {flag: value for flag in SAMPLING if (value := getattr(args, flag)) is not None}
    asked = {} if flags.keys() == SAMPLING.keys() else _asked_by(folder)
    if "repetition_penalty" not in flags:
        flags.setdefault("repetition_context_size", _WHOLE_TEXT)
    for key, flag in _FLAGS.items():
        if flag not in flags and key in asked:
            try:
                flags[flag] = SAMPLING[flag][0](repr(asked[key]))
            except (ValueError, argparse.ArgumentTypeError):
                raise EffortError(
                    f"{_FILE}: {key} cannot be {asked[key]!r:.60}: set --{flag.replace('_', '-')}"
                ) from None
    return Sampling(flags.pop("temp"), **flags)


def _asked_by(folder: Folder) -> dict[str, Any]:
    given = companions.read_json(folder, _FILE)
    asked: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    if others := [key for key, idle in _NOT_FOLLOWED.items() if asked.get(key, idle) != idle]:
        warn(f"{_FILE} sets {', '.join(others)}, which effort does not follow")
    if asked.get("top_k") == -1:  # vLLM's way to say that there is no limit
        asked["top_k"] = 0
    return _WHEN_SAMPLING | asked if asked.get("do_sample") else asked | {"temperature": 0}
