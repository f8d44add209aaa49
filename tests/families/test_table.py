"""The table of families is what the installed libraries say, and is all that a conversion uses."""

import pytest

from effort import EffortError
from effort.families.generic import blueprint, keys, table
from scripts import write_families
from tests.families import published


def test_the_installed_libraries_agree_with_the_table():
    """If not, run scripts/write_families.py, read its changes, and run benchmarks/families.py."""
    assert list(table.families()) == write_families.names()
    for name, family in table.families().items():
        assert family == write_families.describe(name)


def test_a_family_that_is_not_in_the_table_is_refused_though_both_libraries_have_it(monkeypatch):
    monkeypatch.delitem(table.families(), "olmo2")
    with pytest.raises(EffortError, match="'olmo2' is not supported"):
        blueprint.draw(published.CONFIGS["allenai/OLMo-2-1124-7B-Instruct"], "config.json")


def test_every_key_of_the_published_configs_is_known():
    unknown = {name: keys.unknown(config) for name, config in published.CONFIGS.items()}
    assert {name: found for name, found in unknown.items() if found} == {}


def test_a_new_key_of_a_language_model_is_refused_unless_it_is_off():
    config = published.shrunk(published.CONFIGS["google/gemma-3-4b-it"])
    config["text_config"]["value_residual"] = False
    blueprint.draw(config, "config.json")
    config["text_config"]["value_residual"] = 0.5
    with pytest.raises(EffortError, match="unknown setting for gemma3: 'value_residual'"):
        blueprint.draw(config, "config.json")
