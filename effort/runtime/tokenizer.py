"""A folder's tokenizer, wrapped as mlx-lm's generation wants it."""

import tempfile
from pathlib import Path
from typing import Any

from mlx_lm import tokenizer_utils

from effort.errors import EffortError
from effort.io import files
from effort.io.folders import Folder
from effort.models import companions
from effort.models.config import Config


def load_tokenizer(folder: Folder, config: Config) -> Any:
    if not companions.has_tokenizer(folder):
        raise EffortError(
            f"{folder.label} has no tokenizer: copy the model's tokenizer.json, "
            "tokenizer.model or tekken.json into it"
        )
    found = companions.for_transformers(folder) | {"config.json": files.json_bytes(config)}
    # Clean copies: a folder shared with its source keeps whatever an editor left in it.
    with tempfile.TemporaryDirectory() as scratch:
        for name, data in found.items():
            Path(scratch, name).write_bytes(data)
        try:
            tokenizer = tokenizer_utils.load(Path(scratch), {"trust_remote_code": False})
        except Exception as error:  # transformers and tokenizers share no error type
            reason = str(error).strip().partition("\n")[0].replace(scratch, folder.label)
            raise EffortError(f"cannot load the tokenizer in {folder.label}: {reason}") from error
    stops = [config.get("eos_token_id")]
    if "generation_config.json" in found:
        stops.append(files.read_json(folder.path / "generation_config.json").get("eos_token_id"))
    for stop in stops:
        ids = stop if isinstance(stop, list) else [stop]
        tokenizer.eos_token_ids.update(i for i in ids if isinstance(i, int))
    return tokenizer
