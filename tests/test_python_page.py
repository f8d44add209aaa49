"""docs/python.md against the functions that it describes."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import effort
from effort.convert import convert
from tests.converting.helpers import python

PAGE = " ".join((Path(__file__).parents[1] / "docs/python.md").read_text("utf-8").split())


def test_every_argument_of_convert_is_listed_with_its_default():
    section = PAGE.split("## Converting")[1].split("## ")[0]
    listed = {"model": inspect.Parameter.empty, "out": None}
    assert "`convert(model, out=None, ...)`" in section
    for names, default in re.findall(r"\| ((?:`\w+`(?:, )?)+) \| `([^`]+)` \|", section):
        listed |= dict.fromkeys(re.findall(r"\w+", names), ast.literal_eval(default))
    assert listed == {name: p.default for name, p in inspect.signature(convert).parameters.items()}


@pytest.mark.parametrize(
    "name", ["load", "inspect", "verify", "export", "load_matrix", "bucket_mul"]
)
def test_a_function_has_the_signature_on_the_page(name):
    (spelled,) = re.findall(rf"`effort\.{name}\(([^`]*)\)`", PAGE)
    real = inspect.signature(getattr(effort, name))
    bare = [each.replace(annotation=each.empty) for each in real.parameters.values()]
    assert inspect.signature(eval(f"lambda {spelled}: None")) == inspect.Signature(bare)


def test_every_public_name_is_there_and_costs_nothing_until_it_is_used():
    assert [name for name in effort.__all__ if f"effort.{name}" not in PAGE] == []
    assert all(getattr(effort, name) for name in effort.__all__)
    assert python("-c", "import effort, sys; print('numpy' in sys.modules)").stdout == "False\n"
