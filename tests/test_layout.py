"""The rules that keep the source easy to find one's way in. import-linter checks the layers."""

import ast
from collections import Counter, defaultdict
from graphlib import TopologicalSorter

import pytest

from tests.helpers.manual import ROOT

SOURCE = ROOT / "src"
FILES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
}


@pytest.fixture(scope="module")
def nodes():
    return {module: list(ast.walk(ast.parse(path.read_bytes()))) for module, path in FILES.items()}


def imported_by(node):
    if isinstance(node, ast.Import):
        return [x.name for x in node.names]
    if isinstance(node, ast.ImportFrom):
        return [full if (full := f"{node.module}.{x.name}") in FILES else node.module for x in node.names]
    return []


def test_no_modules_import_each_other_in_a_circle(nodes):
    """Imports for types, and imports inside functions, count too."""
    imports = {module: {x for node in nodes[module] for x in imported_by(node)} for module in FILES}
    assert set(TopologicalSorter(imports).static_order()) >= set(FILES)  # a circle raises, and is named


def test_a_public_class_name_has_one_meaning(nodes):
    homes = defaultdict(list)
    for module in (x for x in FILES if not x.startswith("stolon.compat")):
        for node in nodes[module]:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(module)
    assert not {name: modules for name, modules in homes.items() if len(modules) > 1}


def test_no_folder_but_the_operators_is_crowded():
    counts = Counter(path.parent.relative_to(SOURCE).as_posix() for path in FILES.values())
    assert [folder for folder, count in counts.items() if count > 20] == ["stolon/frontend/operators"]
