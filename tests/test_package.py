import ast
import re
from pathlib import Path

import hubnotes as hn

PACKAGE = Path(hn.__file__).parent
LAYERS = ["cli", "experiments", "report", "explain", "encoders", "index", "hubs", "search", "runtime", "data"]


def test_imports_point_down_the_layers():
    for module in PACKAGE.glob("*/*.py"):
        imported = re.findall(r"from (?:hubnotes\.|\.\.)(\w+)", module.read_text(encoding="utf-8"))
        assert set(imported) <= set(LAYERS[LAYERS.index(module.parent.name) :]), module


def test_the_lazy_names_are_the_typed_ones_and_all_load():
    tree = ast.parse((PACKAGE / "__init__.py").read_text(encoding="utf-8"))
    assert {node.asname for node in ast.walk(tree) if isinstance(node, ast.alias) and node.asname} == set(hn.__all__)
    assert all(getattr(hn, name).__name__ == name for name in hn.__all__)
