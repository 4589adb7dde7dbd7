"""Nothing of the user's is lost, and no stale code is run."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest

import hubnotes as hn
from hubnotes.cli.main import main
from hubnotes.runtime.files import atomic_path, write_text


def test_saving_keeps_the_mode_and_follows_a_link(tmp_path):
    (tmp_path / "real").touch(mode=0o600)
    (tmp_path / "link").symlink_to(tmp_path / "real")
    hn.Index(np.eye(3)).save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").stat().st_mode & 0o777 == 0o600
    assert len(hn.Index.load(tmp_path / "real")) == 3


def test_what_a_killed_save_left_is_cleared_and_a_running_one_is_not(tmp_path):
    script = (
        "import os; from hubnotes.runtime.files import *\nwith atomic_path('a') as p: p.write_text('x'); os._exit(1)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path)
    (abandoned,) = tmp_path.iterdir()
    with atomic_path(tmp_path / "running") as scratch:
        scratch.write_text("mine")
        write_text(tmp_path / "other", "theirs")
    assert (
        not abandoned.exists() and (tmp_path / "running").read_text() == "mine" and len(list(tmp_path.iterdir())) == 2
    )


def test_a_run_replaces_neither_its_input_nor_an_edited_notebook(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(np.random.default_rng(0).normal(size=(60, 4))).to_csv("results.csv", index=False)
    before, run = Path("results.csv").read_bytes(), ["run", "audit", "-p", "file", "results.csv", "--out"]
    assert main([*run, "."]) == 2 and "would overwrite the input" in capsys.readouterr().err
    assert main(["copy", "audit", "copied"]) == 0 and main([*run, "copied"]) == 2
    assert main([*run, "out"]) == main([*run, "out"]) == 0
    notebook = nbformat.read("out/audit.ipynb", 4)
    notebook.cells[0].source += " My note."
    nbformat.write(notebook, "out/audit.ipynb")
    assert main([*run, "out"]) == 2 and "may hold your edits" in capsys.readouterr().err
    assert "My note." in Path("out/audit.ipynb").read_text() and Path("results.csv").read_bytes() == before


def test_a_folder_that_cannot_be_written_is_named_before_anything_is_read(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["audit", "missing.npy", "--out", str(tmp_path / "file/page.html")]) == 2
    assert f"Cannot write in the folder {tmp_path / 'file'}" in capsys.readouterr().err


@pytest.fixture
def installed(tmp_path):
    """A copy of the package, and a function that runs a script on it."""
    shutil.copytree(Path(hn.__file__).parent, tmp_path / "hubnotes", ignore=shutil.ignore_patterns("__pycache__"))

    def run(script, **environment):
        inherited = {
            name: value for name, value in os.environ.items() if name not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")
        }
        return subprocess.check_output(
            [sys.executable, "-c", script], cwd=tmp_path, env=inherited | environment, text=True
        )

    return tmp_path / "hubnotes/search", run


def test_a_change_to_one_module_compiles_the_kernels_of_the_others_again(installed):
    folder, run = installed
    script = "from hubnotes.search.lists import _difference as f; f(1.0, 1.0, 1.0, 1.0); print(len(f.stats.cache_hits))"
    assert [run(script), run(script)] == ["0\n", "1\n"]
    with (folder / "int8.py").open("a") as file:
        file.write("MAX_CODE = 80\n")
    assert run(script) == "0\n"


def test_an_install_with_nowhere_to_write_still_searches(installed):
    folder, run = installed
    (folder / "__pycache__").touch()  # a file in the way stops root too
    script = """
import numpy as np, hubnotes as hn, hubnotes.search.exact
hubnotes.search.exact.ExactSearch._kernels_loaded = True
print(hn.knn(np.arange(3000.0)[:, None] ** 2, [[10.0]] * 999, k=2, metric="euclidean").indices[0])
print(len(hubnotes.search.lists.start.signatures), hubnotes.search.lists.start.stats.cache_path)
"""
    assert run(script, HOME=str(folder / "__pycache__")) == "[3 2]\n1 None\n"
