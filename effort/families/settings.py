"""What a source's config may not ask of the built-in families, since it would be passed over."""

from effort.errors import EffortError
from effort.families import rope
from effort.families.config import FULL, SLIDING, Config, family_of


def check_common(config: Config, where: str) -> None:
    """Refuse the settings that transformers applies to a model of any family."""
    if not config.get("is_causal", True):
        raise EffortError(f"{where}: is_causal is off, and only causal attention is supported")


def check(raw: Config, config: Config, where: str) -> None:
    """Refuse what a built-in family cannot honour. `config` is `raw` completed."""
    check_common(config, where)
    for key in ("per_layer_config", "rope_traditional"):
        if config.get(key):
            raise EffortError(f"{where}: {key} is not supported for {config['model_type']}")
    family, rotation = family_of(config), rope.of_whole_heads(config, where)
    if family.growing_queries:
        rope.query_growth(rotation)
    if any(isinstance(value, dict) for value in config["rope_parameters"].values()):
        raise EffortError(f"{where}: {config['model_type']} has one rope_parameters for all layers")

    text = raw.get("text_config") if raw.get("model_type") != config["model_type"] else None
    if family.mixes_windows:
        _check_layer_types(config, isinstance(text, dict), where)
    raw = text if isinstance(text, dict) else raw
    old = raw.get("rope_scaling")
    theta_is_lost = old and "rope_theta" not in old and "rope_theta" not in raw
    if theta_is_lost and config["rope_theta"] != family.defaults["rope_theta"]:
        raise EffortError(
            f"{where}: transformers lets rope_scaling replace all of rope_parameters, rope_theta "
            "too: move the scaling into rope_parameters"
        )


def _check_layer_types(config: Config, wrapped: bool, where: str) -> None:
    kinds = config.get("layer_types") or []
    for kind in kinds:
        if kind not in (SLIDING, FULL, "attention"):  # the last is an older name of FULL
            raise EffortError(f"{where}: layer_types has {kind!r:.60}, which is not supported")
    # Alone, transformers reads such a config as Ministral's. In a wrapper it does not.
    if wrapped and config["model_type"] == "mistral" and config["sliding_window"] and FULL in kinds:
        raise EffortError(f"{where}: for layer_types to count, text_config must be a 'ministral'")
