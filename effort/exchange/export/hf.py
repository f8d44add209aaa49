"""A folder for transformers and mlx-lm: one shard a layer, the config and the tokenizer."""

from functools import partial

from effort.errors import EffortError
from effort.exchange import streams
from effort.exchange.destination import Destination
from effort.exchange.model import Model
from effort.families import companions, layout
from effort.families.config import FAMILIES
from effort.io import files
from effort.io.arrays import Spec
from effort.io.folders import Folder
from effort.io.progress import Progress
from effort.text import tokenizer_files


def export(model: Model, dtype: str, out: Destination, progress: Progress) -> int:
    if model.config["model_type"] not in FAMILIES:  # others are stored as mlx-lm arranges them
        raise EffortError(
            f"--format hf has no mapping for the model type {model.config['model_type']}, "
            f"only for {', '.join(FAMILIES)}"
        )
    count, stored = model.config["num_hidden_layers"], streams.FLOATS[dtype]
    shards = {}
    for layer in range(count):
        tensors = {
            slot.hf_name: streams.Stream(
                Spec(stored, slot.shape), partial(model.pieces, slot, stored)
            )
            for slot in layout.layer_slots(model.config, layer)
        }
        name = f"model-{layer + 1:05}-of-{count:05}.safetensors"
        shards[name] = streams.Shard(tensors, {"format": "pt"})
    small = _tokenizer(model.folder, progress)
    small["config.json"] = files.json_bytes(model.config | {"dtype": dtype.replace("f", "float")})
    size = streams.write_folder(out, shards, small, progress)
    if not companions.has_tokenizer(model.folder):
        progress.warn(f"{model.folder.label} has no tokenizer: put one in {out.path}")
    return size


def _tokenizer(folder: Folder, progress: Progress) -> dict[str, bytes]:
    """A tokenizer that effort cannot read is no reason to withhold the weights."""
    small = companions.read(folder)
    if not companions.has_tokenizer(folder):
        return small
    try:
        found = tokenizer_files.read(folder)
        small = found.written()  # which stands if no template can be made
        small = found.with_template()
    except EffortError as error:
        progress.warn(str(error))
    if name := companions.sentencepiece_name(folder):
        small.setdefault("tokenizer.model", small[name])  # the name that other converters know
    return small
