"""import-linter orders the packages. This keeps what is inside them from knotting."""

import ast
from pathlib import Path

import numpy as np
from scipy.sparse.csgraph import connected_components

import gdsl

ROOT = Path(gdsl.__file__).parent
# A package's own file only gathers names, and the top one is above everything.
FILES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path
    for path in ROOT.rglob("*.py")
    if path.name != "__init__.py"
}


def imported_by(path):
    """Also inside functions, and for types alone."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def test_no_import_cycle_crosses_folders_or_ties_over_ten_files():
    names = np.array(list(FILES))
    imports = [np.isin(names, list(imported_by(path))) for path in FILES.values()]
    count, labels = connected_components(np.array(imports), connection="strong")
    cycles = [names[labels == label].tolist() for label in range(count)]
    assert max(map(len, cycles)) > 1, "the search sees no imports"
    assert [x for x in cycles if len(x) > 10 or len({FILES[name].parent for name in x}) > 1] == []
