"""Rules of the package's layout that no linter knows."""

import ast
import collections
import re
from pathlib import Path

import effort

PACKAGE = Path(effort.__file__).parent
ROOT = Path(__file__).parents[1]
TREES = {path: ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")}


def nodes(kind):
    return [
        (path, n) for path, tree in TREES.items() for n in ast.walk(tree) if isinstance(n, kind)
    ]


def test_nothing_swaps_a_class_or_reads_code():
    banned = {"__class__", "__code__", "getsource", "getsourcelines", "get_instructions"}
    found = [(path.name, node.attr) for path, node in nodes(ast.Attribute) if node.attr in banned]
    imported = {name.name for _, node in nodes(ast.Import) for name in node.names}
    assert found == [] and not imported & {"ast", "dis"}


def test_no_folder_has_more_than_twenty_modules():
    counts = collections.Counter(path.parent for path in TREES if path.name != "__init__.py")
    assert {folder.name: count for folder, count in counts.items() if count > 20} == {}


def test_every_link_in_the_docs_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []
