import ast
import inspect
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import hubnotes as hn

PACKAGE = Path(hn.__file__).parent
LAYERS = [
    "cli",
    "experiments",
    "report",
    "diagnosis",
    "retrieval",
    "explain",
    "encoders",
    "index",
    "hubs",
    "search",
    "runtime",
    "data",
]


def test_imports_point_down_the_layers():
    for module in PACKAGE.glob("*/*.py"):
        imported = re.findall(r"from (?:hubnotes\.|\.\.)(\w+)", module.read_text(encoding="utf-8"))
        assert set(imported) <= set(LAYERS[LAYERS.index(module.parent.name) :]), module


def test_the_wheel_carries_the_profiles_notebooks_sample_and_templates(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=PACKAGE.parent, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    script = """
import hubnotes as hn
from hubnotes.experiments import profiles, runner
from hubnotes.report.page import TEMPLATES
assert profiles.read_settings("hubs", "cpu").glove_dim == 50 and len(hn.load_dataset("news_sample")) > 100
print(runner.find_notebook("hubs"), TEMPLATES.get_template("page.html.jinja").filename, sep="\\n")
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert [Path(line).is_relative_to(tmp_path) for line in printed.splitlines()] == [True, True]


def test_the_lazy_names_are_the_typed_ones_and_all_load():
    tree = ast.parse((PACKAGE / "__init__.py").read_text(encoding="utf-8"))
    assert {node.asname for node in ast.walk(tree) if isinstance(node, ast.alias) and node.asname} == set(hn.__all__)
    assert all(getattr(hn, name).__name__ == name for name in hn.__all__)


def public_callables():
    for name in hn.__all__:
        value = getattr(hn, name)
        if not (
            inspect.isclass(value)
            and issubclass(value, Exception | hn.Hubness | hn.Encoder | hn.Fix)
            and "__init__" not in vars(value)
        ):
            yield name, value
    for kind in (hn.Index, hn.Fix, hn.ExampleClassifier, hn.RetrievalClassifier, hn.NeighborsTransformer):
        methods = (name for name in vars(kind) if not name.startswith(("_", "set_")))
        yield from (
            (f"{kind.__name__}.{name}", getattr(kind, name)) for name in methods if callable(getattr(kind, name))
        )


def test_every_public_parameter_has_its_own_entry():
    for name, value in public_callables():
        for parameter in inspect.signature(value).parameters.values() if name != "Hubness" else ():
            if parameter.name not in ("self", "args", "kwargs"):
                entry = re.search(rf"^ *{parameter.name} : (.+)\n +\S", value.__doc__, flags=re.MULTILINE)
                assert entry, (name, parameter.name)
                assert parameter.default is parameter.empty or re.search("default|optional", entry[1]), (
                    name,
                    parameter.name,
                )
