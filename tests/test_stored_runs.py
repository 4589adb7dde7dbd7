"""A stored run follows the code that made it, and its tables take any rows."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import ttest_rel
from sklearn.datasets import load_digits

import hubnotes as hn
from hubnotes.cli.main import main
from hubnotes.experiments import classifiers, hubs, retrieval, trainings
from hubnotes.experiments.classifiers import ALONE, run_classifiers, runs
from hubnotes.experiments.profiles import Settings, read_settings
from hubnotes.experiments.released import UNCHANGED
from hubnotes.experiments.study import run_grid, summarise
from hubnotes.experiments.tables import paired, to_latex
from hubnotes.report.plots import plot_by_seed, plot_means, plot_points
from hubnotes.runtime import code as code_module
from hubnotes.runtime.code import code_hash

pytestmark = pytest.mark.filterwarnings("ignore::hubnotes.CollapseWarning")
PIXELS, DIGIT = load_digits(return_X_y=True)
STORED, TINY = Path(__file__).parent / "stored/runs-1", "google/bert_uncased_L-2_H-128_A-2"

MODULE = """
import math
from dataclasses import dataclass
from functools import partial

RATE = 0.5

@dataclass
class Knobs:
    power: int = 2
    rounded = partial(round, ndigits=4)

def helper(x, *, shift=1):
    if x is None:
        raise ValueError("no vectors")
    return RATE * x + shift

def make(weight):
    def loss(vectors, labels):
        from sibling import bonus
        return weight * math.fsum(helper(vectors) ** Knobs().power) + bonus()
    return loss

loss = make(3)
"""


def hash_after(folder, old="", new=""):
    assert old in MODULE + "return 0"
    folder.mkdir()
    (folder / "mine.py").write_text(MODULE.replace(old, new))
    (folder / "sibling.py").write_text("def bonus(): return 0".replace(old or "absent", new))
    script = "import mine; from hubnotes.runtime.code import code_hash; print(code_hash(mine.loss))"
    return subprocess.check_output([sys.executable, "-c", script], cwd=folder)


def test_the_hash_follows_what_a_function_reaches_and_ignores_its_wording(tmp_path):
    edits = [
        ("0.5", "0.6"),
        ("= 2", "= 3"),
        ("ndigits=4", "ndigits=5"),
        ("shift=1", "shift=2"),
        ("make(3)", "make(4)"),
        ("* x +", "* x -"),
        ("return 0", "return 1"),
    ]
    rewordings = [
        (
            "def helper(x, *, shift=1):",
            '# A comment.\n\n\ndef helper(\n    x: float, *, shift=1\n):\n    """Now documented."""',
        ),
        ("power: int", "power: float"),
        ("no vectors", "The vectors are missing."),
        ("RATE = 0.5", "RATE = 0.5\nUNUSED = 7"),
        ("return RATE * x + shift", "return (\n        RATE * x  # scaled\n        + shift\n    )"),
    ]
    hashes = [hash_after(tmp_path / str(number), *edit) for number, edit in enumerate([(), *edits, *rewordings])]
    assert len(set(hashes[: len(edits) + 1])) == len(edits) + 1 and set(hashes[len(edits) + 1 :]) == {hashes[0]}


def test_the_hash_is_that_of_the_running_code_and_not_of_a_file_edited_since(tmp_path):
    script = """
import pathlib, mine
from hubnotes.runtime.code import code_hash
pathlib.Path("mine.py").write_text("def f(x): return x + 222")
print(code_hash(mine.f))
"""
    (tmp_path / "mine.py").write_text("def f(x): return x + 1")
    stale, fresh = (subprocess.check_output([sys.executable, "-B", "-c", script], cwd=tmp_path) for _ in range(2))
    assert stale != fresh


@pytest.fixture
def settings(tmp_path):
    dataset = hn.make_dataset(PIXELS[:60], DIGIT[:60], name="pixels")
    return Settings(datasets=(dataset,), metrics=("dot",), epochs=2, store=str(tmp_path / "store"), out=str(tmp_path))


def test_an_edited_library_retrains_and_a_comment_in_it_does_not(tmp_path):
    shutil.copytree(Path(hn.__file__).parent, tmp_path / "hubnotes", ignore=shutil.ignore_patterns("__pycache__"))
    np.savez(tmp_path / "pixels.npz", x=PIXELS[:60], labels=DIGIT[:60])
    script = "from hubnotes.experiments.study import run_grid, Settings\n"
    script += "run_grid(Settings(datasets=('pixels.npz',), metrics=['dot']))"

    def trained_after(old, new):
        (path := tmp_path / "hubnotes/encoders/losses.py").write_text(path.read_text().replace(old, new))
        printed = subprocess.run(
            [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
        ).stderr
        return [loss for loss in ("cross_entropy", "triplet") if f"Working on pixels, {loss}" in printed]

    assert trained_after("    def forward", "    # A new comment.\n    def forward") == ["cross_entropy", "triplet"]
    assert trained_after("A new comment", "Another\n    # comment") == []
    assert trained_after(".relu()[pairs]", ".relu().square()[pairs]") == ["cross_entropy", "triplet"]


def test_an_edited_line_of_the_notebook_takes_effect(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("pixels.npz", x=PIXELS[:200], labels=DIGIT[:200])
    first = run_grid(read_settings("hubs", datasets="pixels.npz", losses="cross_entropy"))[0]
    assert main(["copy", "hubs"]) == 0

    def run_after(old, new):
        notebook = nbformat.read("hubs.ipynb", 4)
        (cell,) = (cell for cell in notebook.cells if old in cell.source)
        cell.source = cell.source.replace(old, new)
        nbformat.write(notebook, "hubs.ipynb")
        assert main(["run", "hubs.ipynb", "-p", "datasets", "pixels.npz", "-p", "losses", "cross_entropy"]) == 0
        return pd.read_csv("runs/hubs/results.csv", dtype={"training": str})

    remeasured = run_after('"skewness": hubs.skewness', '"skewness": -hubs.skewness')
    assert remeasured["training"].equals(first["training"]) and np.allclose(
        remeasured["skewness"], -first["skewness"], rtol=1e-4
    )
    assert not run_after("gallery.classes, **training", "gallery.subclasses, **training")["training"].equals(
        first["training"]
    )


def test_the_code_is_still_that_which_the_runs_of_0_2_0_are_matched_with():
    code = [hubs.split, hubs.learn, trainings.embed_only, type(None), hn.CrossEntropyLoss, hn.TripletLoss]
    code += [hn.ResNet18, hn.TextCNN, hn.PretrainedEncoder, [retrieval.draw, retrieval.fit, retrieval.measure]]
    code += [[classifiers.pool_and_test, classifiers.with_classes]]
    assert dict(zip(UNCHANGED, map(code_hash, code), strict=True)) == UNCHANGED


def test_the_hash_is_the_same_wherever_python_is_installed(monkeypatch):
    before = code_hash(retrieval.fit)
    monkeypatch.setattr(code_module, "_LIBRARY_FOLDERS", [*code_module._LIBRARY_FOLDERS, "elsewhere"])
    assert code_hash(retrieval.fit) == before


def test_trainings_stored_by_0_2_0_are_found_and_equal_new_ones(settings, tmp_path):
    shutil.copytree(STORED, settings.store)
    found, cells = run_grid(settings)
    fresh = run_grid(replace(settings, store=str(tmp_path / "fresh")))[1]
    assert set(found["version"]) == {"0.2.0"}
    for old, new in zip(cells, fresh, strict=True):
        np.testing.assert_allclose(old.training.vectors(), new.training.vectors(), atol=5e-3)
    assert (hn.embed(cells[0].training.model(), PIXELS[:60]) == fresh[0].training.vectors()).all()

    def learn(*arguments, **training):
        return hubs.learn(*arguments, **training | {"epochs": 1})

    assert set(run_grid(settings, learn=learn)[0]["version"]) == {hn.__version__}


@pytest.mark.model(TINY)
def test_classifier_runs_stored_by_0_2_0_open_but_never_stand_in_for_the_new_default(tmp_path):
    shutil.copytree(STORED, tmp_path / "old")
    settings = Settings(datasets=("news_sample",), labelled=(9,), default_encoder=TINY, out=str(tmp_path))
    settings, grid = replace(settings, store=str(tmp_path / "old")), runs(settings, default=[ALONE, "all"])
    assert set(run_classifiers(settings, [replace(run, model="paper") for run in grid])["version"]) == {"0.2.0"}
    assert set(run_classifiers(settings, grid)["version"]) == {hn.__version__}


def test_a_run_gives_its_trained_model_and_head(settings):
    (cell,) = run_grid(replace(settings, losses=["cross_entropy"], epochs=40))[1]
    training = cell.training
    vectors = hn.embed(training.model(), training.gallery.items)
    assert np.allclose(vectors, training.vectors()[training.gallery.rows], atol=1e-5)
    assert (training.loss().head(torch.tensor(vectors)).argmax(dim=1).numpy() == training.gallery.classes).all()


def spread(vectors, labels, weight):
    return hn.TripletLoss()(vectors, labels) + weight * vectors.var()


def manhattan(queries, items):
    return -np.abs(queries[:, None] - items).sum(axis=2)


def test_losses_similarities_and_reductions_are_axes(settings):
    axes = {
        "losses": ["triplet", partial(spread, weight=1)],
        "metrics": ["dot", manhattan],
        "reductions": [None, "nicdm", "centering+csls"],
    }
    results, cells = run_grid(replace(settings, **axes))
    table = summarise(results)
    assert len(table) == 12 and table.index[-1] == ("pixels", "spread(weight=1)", "manhattan", "centering+csls")
    assert (results["status"] == "not defined").tolist() == (results["reduction"] == "nicdm").tolist()
    assert results["training"].nunique() == 3 and len(cells) == 8
    cell = next(each for each in cells if each.metric is manhattan)
    vectors, gallery = cell.training.vectors(), cell.training.gallery.rows
    assert (
        cell.found["reasons"] == gallery[manhattan(vectors[cell.found["asked"]], vectors[gallery]).argmax(axis=1)]
    ).all()


ODD = pd.DataFrame(
    {
        "method": name,
        "metric": metric,
        "seed": seed,
        "recall": np.random.default_rng([place, seed]).random(),
        "ist": 0.5,
    }
    for place, name in enumerate(["50% of $x_1$", "_a&b#{c}", "[~^\\<>|]", "*Café", "ours"])
    for metric in ("dtw", "cosine")
    for seed in range(4)
)


def test_tables_and_plots_take_rows_that_nobody_foresaw():
    assert summarise(ODD, measures=["recall"]).index.names == ["metric", "method"]
    assert summarise(ODD[["method", "metric", "seed", "recall"]])["seeds"].tolist() == [4] * 10
    for ax in (
        plot_points(ODD, "recall", "ist", style="method"),
        plot_by_seed(ODD, "recall", by="method"),
        plot_means(ODD, "seed", "recall", by="method"),
    ):
        ax.figure.canvas.draw()
        assert "ours" in [text.get_text() for text in ax.get_legend().get_texts()]
        plt.close(ax.figure)


def test_a_paired_comparison_equals_scipys():
    row = paired(ODD.sample(frac=1, random_state=0), {"method": "ours"}, measure="recall").loc["dtw", "*Café"]
    expected = ttest_rel(
        *(
            ODD.query("metric == 'dtw' and method == @name", local_dict={"name": name})["recall"]
            for name in ("*Café", "ours")
        )
    )
    assert row[["low", "high", "p"]].tolist() == pytest.approx([*expected.confidence_interval(), expected.pvalue])


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles_and_names_stay_text(tmp_path):
    tables = [summarise(ODD, by=["method"]), paired(ODD, {"method": "ours"}, measure="recall")]
    document = "\\documentclass{article}\\begin{document}\n" + "\n".join(map(to_latex, tables)) + "\\end{document}"
    (tmp_path / "paper.tex").write_text(document, encoding="utf-8")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)
    assert "50\\% of \\$x\\_1\\$" in document and "Output written" in (tmp_path / "paper.log").read_text(
        errors="replace"
    )


def test_the_guide_adds_its_methods_in_under_60_lines():
    cells = json.loads((Path(__file__).parents[1] / "nbs/guides/extend.ipynb").read_text(encoding="utf-8"))["cells"]
    assert sum(len(cell["source"]) for cell in cells if cell["cell_type"] == "code") < 60


def test_libraries_outside_the_environment_count_by_name(monkeypatch):
    before = code_hash(retrieval.fit)
    monkeypatch.setattr(code_module, "_LIBRARY_FOLDERS", [])
    code_module._is_installed.cache_clear()
    assert code_module._is_installed("torch") and not code_module._is_installed(__name__)
    assert code_hash(retrieval.fit) == before
    code_module._is_installed.cache_clear()
