"""Write the table of generic families, from the source of the installed mlx-lm and transformers.

    python scripts/write_families.py [FAMILY ...]

Named families get their lines written and the rest stay. With none, the whole table is written.
`effort/families/generic/table.py` says what each field means. The source shows only which keys a
library reads: `benchmarks/families.py` then shows whether the two read them alike.
"""

import argparse
import ast
import contextlib
import dataclasses
import functools
import importlib
import inspect
import io
import json
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import mlx.nn as nn
import transformers
from mlx_lm import models, utils

from effort.families import rope
from effort.families.config import FAMILIES, WRAPPERS
from effort.families.generic import table
from effort.families.generic.classes import PACKAGE
from effort.families.generic.positions import ROPE_OPTIONS
from effort.families.generic.table import GenericFamily

# mlx-lm's `mistral3` wraps one of several classes: by the language model's type, its module.
WRAPPED = {
    "llama": "llama",
    "mistral": "llama",
    "ministral": "llama",
    "ministral3": "ministral3",
    "mistral4": "mistral4",
}

# Settings for training, for choosing a kernel, or for tokens.
HARMLESS = re.compile(
    r".*(dropout|drop|_token_id|_token_index|jitter|jitter_noise|jitter_eps|_kernels?|_loss_coef)"
    r"|(.*_)?(init|initializer|mtp|nextn|summary|aux_loss)(_.*)?|output_.*|use_cache|dtype"
    r"|(mamba_)?chunk_size|time_step_(min|max|floor|scale)|use_mambapy|rescale_prenorm_residual"
    r"|max_position_embeddings|max_seq_len|tie_word_embeddings|model_type|num_labels"
    r"|reorder_and_upcast_attn|.*_in_fp32|use_associative_scan|is_decoder|num_logits_to_keep"
    r"|problem_type"
)
# If a class passed over these, the tensors would not fit it.
SEEN_IN_SHAPES = re.compile(
    r".*(bias|(hidden|intermediate|vocab)_size|head_dim|_heads|n_inner|num_hidden_layers)"
)
SUPPLIED = {
    "rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor", "sliding_window",
    "layer_types", "per_layer_config",
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class MlxSource:
    """The source of one of mlx-lm's modules, with those whose layers it builds on."""

    text: str
    declared: set[str]  # the fields of its configs
    read: set[str]  # those that it uses
    quoted: set[str]  # strings, among them the keys that it looks up by name
    takes_window: bool


@dataclasses.dataclass(frozen=True)
class TransformersSource:
    """The source of one language model in transformers. Keys are there under all their names."""

    text: str
    declared: set[str]
    read: set[str]
    aliases: dict[str, str]


def names() -> list[str]:
    """Every model type that mlx-lm has a class for, and the variants."""
    found = {*mlx_modules(), *utils.MODEL_REMAPPING}
    found |= {name.replace("-", "_") for name in mlx_modules()}
    found |= set(transformers.CONFIG_MAPPING.keys())
    found = {name for name in found - set(FAMILIES) if module_name(name)}
    found |= {f"{kind}/{architecture}" for kind, architecture in utils.MODEL_ARCHITECTURE_REMAPPING}
    for wrapper in [name for name in found if module_name(name) == "mistral3"]:
        built_in = set(FAMILIES) if wrapper in WRAPPERS else set()
        variants = WRAPPED.keys() - built_in - {text_config_class(wrapper).model_type}
        found |= {f"{wrapper}/{kind}" for kind in variants}
    return sorted(name for name in found if load(module_name(name)))


@functools.cache
def mlx_modules() -> set[str]:
    return {module.name for module in pkgutil.iter_modules(models.__path__)}


def module_name(name: str) -> str | None:
    kind, _, variant = name.partition("/")
    if special := utils.MODEL_ARCHITECTURE_REMAPPING.get((kind, variant)):
        return special
    for spelled in (kind, kind.removesuffix("_text"), kind.replace("_", "-")):
        if (module := utils.MODEL_REMAPPING.get(spelled, spelled)) in mlx_modules():
            return module
    return None


def load(name: str) -> ModuleType | None:
    """None for a module of shared parts, and for one that needs a package which is not here."""
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
        module = importlib.import_module(f"{PACKAGE}.{name}")
        return module if hasattr(module, "Model") else None
    return None


def built_on(module: ModuleType) -> set[ModuleType]:
    """The module, and those that it takes layers from. The shared ropes read only what is given."""
    found = {module}
    for value in vars(module).values():
        is_layer = inspect.isclass(value) and issubclass(value, nn.Module)
        other = inspect.getmodule(value) if is_layer or inspect.ismodule(value) else None
        shared = other and other.__name__ == f"{PACKAGE}.rope_utils"
        if other and other is not module and other.__name__.startswith(PACKAGE) and not shared:
            found |= built_on(other)
    return found


def mlx_source(modules: set[ModuleType]) -> MlxSource:
    text = "\n".join(sorted(map(inspect.getsource, modules)))
    declared, used, quoted, signatures = set(), set(), set(), []
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            declared.add(node.target.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            used.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            quoted.add(node.value)
        elif isinstance(node, ast.ClassDef) and node.name.endswith(("Layer", "Block")):
            signatures += [names for names in call_arguments(node) if "cache" in names]
    takes_window = bool(signatures) and all(names == ["mask", "cache"] for names in signatures)
    return MlxSource(text, declared, declared & used, quoted, takes_window)


def call_arguments(layer: ast.ClassDef) -> Iterator[list[str]]:
    """Those after `self` and the input."""
    for method in layer.body:
        if isinstance(method, ast.FunctionDef) and method.name == "__call__":
            yield [argument.arg for argument in method.args.args[2:]]


def text_config_class(kind: str) -> type:
    return type(transformers.CONFIG_MAPPING[kind]().get_text_config(decoder=True))


def declared_keys(config_class: type) -> set[str]:
    """Its fields, and the older keys that it takes."""
    found = {field.name for field in dataclasses.fields(config_class)}
    found -= {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    older = r"""(?:kwargs\.(?:pop|get)\(|attr\(self, )\s*["'](\w+)["']"""
    found |= set(re.findall(older, inspect.getsource(config_class)))
    return with_aliases(found, config_class.attribute_map)


def with_aliases(keys: set[str], aliases: dict[str, str]) -> set[str]:
    stored = {aliases.get(key, key) for key in keys}
    return keys | stored | {alias for alias, key in aliases.items() if key in stored}


def transformers_source(config_class: type) -> TransformersSource:
    module = inspect.getmodule(config_class)
    files = sorted(Path(module.__file__).parent.glob("modeling_*.py"))
    text = "".join(path.read_text("utf-8") for path in files)
    declared = declared_keys(config_class)
    read = set(re.findall(r"""config(?:\.|, ["'])([a-zA-Z]\w*)""", text))
    read = {key for key in read if not callable(getattr(config_class, key, None))}
    # The same files hold the vision and audio models, whose keys are not the language model's.
    for other in vars(module).values():
        if inspect.isclass(other) and dataclasses.is_dataclass(other):
            read -= {field.name for field in dataclasses.fields(other)} - declared
    aliases = config_class.attribute_map
    return TransformersSource(text, declared, with_aliases(read, aliases), aliases)


def describe(name: str) -> GenericFamily:
    kind, _, variant = name.partition("/")
    module = load(module_name(name))
    config_class = None
    if variant in WRAPPED:
        config_class = transformers.CONFIG_MAPPING[variant]
    elif kind in transformers.CONFIG_MAPPING:
        config_class = text_config_class(kind)

    if module_name(name) == "mistral3":
        ours = mlx_source({module, *built_on(load(WRAPPED[config_class.model_type]))})
    else:
        ours = mlx_source(built_on(module))
    fields = {"name": name, "module": module_name(name), **needs_of_class(module)}
    if config_class is None:
        read = ours.read | (ours.quoted & SUPPLIED)
        return GenericFamily(**fields, **frozen(read=read, harmless=ours.declared - read))

    theirs = transformers_source(config_class)
    wrapper_keys = declared_keys(transformers.CONFIG_MAPPING[kind])
    fields |= sorted_keys(ours, theirs, wrapper_keys) | positions(ours, theirs)
    return GenericFamily(**fields, reference=config_class.model_type)


def sorted_keys(ours: MlxSource, theirs: TransformersSource, wrapper_keys: set[str]) -> dict:
    known = ours.declared | theirs.declared | theirs.read | rope_keys(theirs) | wrapper_keys
    read = with_aliases(ours.read | (ours.quoted & known), theirs.aliases)
    supplied = (theirs.read - read) & SUPPLIED
    fixed = {
        key
        for key in theirs.read - read - supplied
        if not HARMLESS.fullmatch(key) and not SEEN_IN_SHAPES.fullmatch(key)
    }
    harmless = known - read - supplied - fixed
    return frozen(read=read, supplied=supplied, fixed=fixed, harmless=harmless)


def rope_keys(theirs: TransformersSource) -> set[str]:
    looked_up = r"""rope_\w+(?:\[\w+\])?(?:\[|\.get\()["'](\w+)["']"""
    return set(re.findall(looked_up, theirs.text)) - {"rope_type", "rope_theta"}


def positions(ours: MlxSource, theirs: TransformersSource) -> dict:
    words = {*rope.KINDS, *ROPE_OPTIONS, *rope_keys(theirs)} - {"default"}
    text = ours.text.lower()
    named = {word for word in words if word in (ours.quoted if word == "linear" else text)}
    return {
        "takes_window": ours.takes_window,
        "partial_rope": "partial_rotary" in theirs.text,
        **frozen(rope_keys=rope_keys(theirs), own_rope=named),
    }


def needs_of_class(module: ModuleType) -> dict:
    source = inspect.getsource(module)
    fields = {field.name: field for field in dataclasses.fields(module.ModelArgs)}
    placeholders = set()
    for name, field in fields.items():
        required = field.default is field.default_factory is dataclasses.MISSING
        # A missing bias shows among the tensors.
        unused = name.endswith("bias") or not re.search(rf'[."]{name}\b', source)
        if required and unused and name not in ("text_config", "model_type"):
            placeholders.add(name)
    pattern = fields.get("sliding_window_pattern")
    return {
        "placeholders": frozenset(placeholders),
        "mamba_layer_types": '"mamba"' in source and '"linear_attention"' not in source,
        "spells_nope": '"nope"' in source,
        "spells_window_pattern": pattern is not None and "str" in str(pattern.type),
    }


def frozen(**sets: set[str]) -> dict[str, frozenset[str]]:
    return {name: frozenset(keys) for name, keys in sets.items()}


def line_of(family: GenericFamily) -> str:
    stated = {name: value for name, value in vars(family).items() if value}
    return json.dumps(stated, default=sorted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("family", nargs="*", help="default: all")
    chosen = parser.parse_args().family
    transformers.logging.set_verbosity_error()
    if missing := set(chosen) - set(names()):
        parser.error(f"mlx-lm has no class for {', '.join(sorted(missing))}")
    kept = table.families() if chosen else {}
    families = kept | {name: describe(name) for name in chosen or names()}
    lines = [line_of(families[name]) for name in sorted(families)]
    table.PATH.write_text("\n".join(lines) + "\n", "utf-8")
    print(f"wrote {len(lines)} families to {table.PATH}")


if __name__ == "__main__":
    main()
