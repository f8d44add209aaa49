"""How many feed-forward neurons a model has and how large they are, from its config alone."""

from typing import NamedTuple

from effort import store
from effort.errors import EffortError
from effort.families import config as configs
from effort.io import files
from effort.io.arrays import F16
from effort.io.folders import Folder


class Neurons(NamedTuple):
    layers: int
    per_layer: int
    bytes_each: int


def read(folder: Folder, index: str | None) -> Neurons:
    config = _config(folder, index)
    _check_family(config, folder)
    if configs.expert_count(config):
        raise EffortError(f"{folder.label} has experts, and the table holds one network per layer")
    # A row of gate and of up, and a column of down.
    size = 3 * config["hidden_size"] * F16.itemsize
    return Neurons(config["num_hidden_layers"], config["intermediate_size"], size)


def _check_family(config: configs.Config, folder: Folder) -> None:
    """Other families lay out their feed-forward networks in ways of their own."""
    if not configs.is_built_in(config):
        raise EffortError(
            f"{folder.label} is a {config.get('model_type')!r:.40} model, and split knows only "
            + ", ".join(configs.FAMILIES)
        )


def _config(folder: Folder, index: str | None) -> configs.Config:
    if index is not None:
        return store.read_index(folder.fetch(index))["metadata"]["config"]
    if "config.json" in folder.names:
        path = folder.fetch("config.json")
        raw = files.read_json(path)
        _check_family(raw, folder)
        # PowerInfer's own models use ReLU, which does not convert but has the same shapes.
        return configs.complete(raw | {"hidden_act": "silu"}, str(path))
    if "params.json" in folder.names:
        path = folder.fetch("params.json")
        return configs.from_params(files.read_json(path), str(path))
    raise EffortError(f"{folder.label} has no config.json, params.json or bucket files")
