"""mlx-lm may change its private names in any release."""

import ast
import importlib
import inspect
from pathlib import Path

import effort


def _private(name):
    return name.startswith("_") and not name.endswith("__")


def _members(tree):
    """The private names that a class defines or reaches on itself."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and _private(node.name):
            yield node.name
        elif isinstance(node, ast.Attribute) and _private(node.attr):
            yield node.attr


def private_uses(source):
    tree, imported = ast.parse(source), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = ".".join(filter(None, (getattr(node, "module", None), alias.name)))
                if path.partition(".")[0] == "mlx_lm":
                    imported[alias.asname or alias.name] = path
                    yield from filter(_private, path.split("."))

    def path_of(node):
        first, dot, rest = ast.unparse(node).partition(".")
        return imported[first] + dot + rest if first in imported else ""

    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and _private(node.attr) and path_of(node.value):
            yield node.attr
        elif isinstance(node, ast.ClassDef):
            for path in filter(None, map(path_of, node.bases)):
                module, _, name = path.rpartition(".")
                for base in getattr(importlib.import_module(module), name).__mro__:
                    if base.__module__.startswith("mlx_lm"):
                        theirs = _members(ast.parse(inspect.getsource(base)))
                        yield from set(theirs).intersection(_members(node))


def test_the_package_uses_no_private_name_of_mlx_lm():
    sources = {path: path.read_text() for path in Path(effort.__file__).parent.rglob("*.py")}
    users = {path: text for path, text in sources.items() if "mlx_lm" in text}
    assert users
    assert [(path, use) for path, text in users.items() for use in private_uses(text)] == []


def test_each_kind_of_use_is_seen():
    source = """
from mlx_lm.utils import _parse_size
from mlx_lm.models import cache
cache._BaseCache
class Mine(cache.RotatingKVCache):
    def _trim(self): self._idx, self._mine
"""
    assert set(private_uses(source)) == {"_parse_size", "_BaseCache", "_trim", "_idx"}
