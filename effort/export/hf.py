"""A folder for transformers and mlx-lm: one shard a layer, the config and the tokenizer."""

from functools import partial

import numpy as np

from effort import companions, files, layout
from effort.export import streams, tekken
from effort.export.destination import Destination
from effort.export.model import Model
from effort.export.spiece import model_name
from effort.formats import Spec
from effort.progress import Progress
from effort.sources import Folder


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
    small = _tokenizer_files(model.folder)
    small["config.json"] = files.json_bytes(model.config | {"dtype": dtype.name})
    streams.write_folder(out, shards, small, progress)
    if not companions.has_tokenizer(model.folder):
        progress.warn(f"{model.folder.label} has no tokenizer: put one in {out.path}")


def _tokenizer_files(folder: Folder) -> dict[str, bytes]:
    """The source's own, and in place of Mistral's the files that transformers looks for."""
    small = companions.read(folder)
    if "tokenizer.json" in small:
        return small
    settings = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    if name := model_name(folder):
        small["tokenizer.model"] = small[name]
        own = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    elif "tekken.json" in small:
        small["tokenizer.json"] = tekken.read(folder.fetch("tekken.json")).to_str().encode()
        own = {"tokenizer_class": "PreTrainedTokenizerFast"}
    else:
        return small
    small.setdefault("tokenizer_config.json", files.json_bytes(settings | own))
    return small
