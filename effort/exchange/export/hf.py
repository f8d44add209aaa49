"""A folder for transformers and mlx-lm: one shard a layer, the config and the tokenizer."""

from functools import partial

import numpy as np

from effort.errors import EffortError
from effort.exchange import streams
from effort.exchange.destination import Destination
from effort.exchange.model import Model
from effort.io import files
from effort.io.arrays import Spec
from effort.io.progress import Progress
from effort.models import companions, layout, tokenizer_files


def export(model: Model, dtype: np.dtype, out: Destination, progress: Progress) -> None:
    count = model.config["num_hidden_layers"]
    shards = {}
    for layer in range(count):
        tensors = {
            slot.hf_name: streams.Stream(
                Spec(dtype, slot.shape), partial(model.pieces, slot, dtype)
            )
            for slot in layout.layer_slots(model.config, layer)
        }
        name = f"model-{layer + 1:05}-of-{count:05}.safetensors"
        shards[name] = streams.Shard(tensors, {"format": "pt"})
    small = companions.read(model.folder)
    if companions.has_tokenizer(model.folder):
        found = tokenizer_files.read(model.folder)
        try:
            if template := found.template():
                found.settings["chat_template"] = template
        except EffortError as error:
            progress.warn(str(error))
        small = found.written()
    small["config.json"] = files.json_bytes(model.config | {"dtype": dtype.name})
    streams.write_folder(out, shards, small, progress)
    if not companions.has_tokenizer(model.folder):
        progress.warn(f"{model.folder.label} has no tokenizer: put one in {out.path}")
