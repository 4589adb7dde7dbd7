"""The grid, its store, and the notebooks through the command and through papermill."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import papermill
import pytest
from sklearn.datasets import load_digits
from torch import nn

import hubnotes as hn
from hubnotes.cli.main import main
from hubnotes.experiments import hubs, trainings
from hubnotes.experiments.profiles import PROFILES, Settings, read_settings
from hubnotes.experiments.runner import experiments
from hubnotes.experiments.study import run_grid, summarise

PIXELS, DIGIT = load_digits(return_X_y=True)


@pytest.fixture
def settings(tmp_path):
    dataset = hn.make_dataset(PIXELS[:400], DIGIT[:400], name="pixels")
    return Settings(datasets=(dataset,), losses=("cross_entropy",), metrics=("dot",), epochs=8, out=str(tmp_path))


def key(settings):
    return run_grid(settings)[0]["training"][0]


def test_a_row_equals_the_measures_of_the_stored_vectors(settings):
    results, (cell,) = run_grid(settings)
    training, row = cell.training, results.iloc[0]
    assert sorted([*training.gallery.rows, *training.queries.rows]) == list(range(400)) and len(training.queries) == 40
    gallery, queries = training.vectors()[training.gallery.rows], training.vectors()[training.queries.rows]
    predicted = hn.ExampleClassifier(metric="dot").fit(gallery, training.gallery.classes).predict(queries)
    correct, nearest = predicted == training.queries.classes, (queries @ gallery.T).argmax(axis=1)
    assert row["accuracy"] == correct.mean()
    assert row["ist"] == (DIGIT[training.gallery.rows][nearest] == DIGIT[training.queries.rows])[correct].mean()
    assert (row["epochs"], row["n_gallery"], row["version"]) == (8, 360, hn.__version__)


def test_nothing_is_trained_twice_and_a_fresh_run_gives_the_same(settings, tmp_path, monkeypatch):
    first = run_grid(settings)[0]
    fresh = run_grid(replace(settings, store=str(tmp_path / "other")))[0]
    pd.testing.assert_frame_equal(first.drop(columns="seconds"), fresh.drop(columns="seconds"))
    monkeypatch.setattr(trainings._Job, "__call__", None)
    renamed = hn.make_dataset(PIXELS[:400], DIGIT[:400], name="renamed")
    shared = run_grid(replace(settings, datasets=(renamed,), metrics=("cosine",), margin=3))[0]
    assert shared["training"][0] == first["training"][0] and shared["metric"][0] == "cosine"


@pytest.mark.filterwarnings("ignore::hubnotes.CollapseWarning")
def test_every_change_gives_another_key(settings):
    class Scaled(nn.Linear):
        def forward(self, batch):
            return super().forward(batch) / 2

    original = Scaled

    class Scaled(nn.Linear):
        def forward(self, batch):
            return super().forward(batch) / 3

    touched = PIXELS[:400].copy()
    touched[7, 7] += 1
    changes = [
        {},
        {"seeds": (1,)},
        {"epochs": {"pixels": 2}},
        {"batch_size": 16},
        {"learning_rate": 0.01},
        {"merge": False},
        {"bfloat16": True},
        {"losses": ("triplet",)},
        {"losses": ("triplet",), "margin": 2},
        {"losses": ("triplet",), "metrics": ("euclidean",)},
        {"datasets": (hn.make_dataset(touched, DIGIT[:400]),)},
        {"datasets": (hn.make_dataset(PIXELS[:400], DIGIT[:400] // 5, subclasses=DIGIT[:400]),)},
        {"encoder": lambda: original(64, 8)},
        {"encoder": lambda: Scaled(64, 8)},
        {"encoder": lambda: nn.Sequential(nn.Dropout(0.1), nn.Linear(64, 8))},
        {"encoder": lambda: nn.Sequential(nn.Dropout(0.2), nn.Linear(64, 8))},
    ]
    assert len({key(replace(settings, **change)) for change in changes}) == len(changes)


@pytest.mark.filterwarnings("ignore::hubnotes.CollapseWarning")
def test_a_setting_may_differ_by_loss_and_metric(settings):
    grid = replace(settings, losses=("cross_entropy", "triplet"), metrics=("cosine", "dot"))
    epochs = {"features": {"dot": 1, "triplet": 2, "other": 3}}
    results = run_grid(replace(grid, epochs=epochs, margin={"pixels": {"cosine": 0.1}}))[0]
    assert results["epochs"].tolist() == [3, 3, 2, 1] and results["margin"].tolist()[2:] == [0.1, 1]
    with pytest.raises(ValueError, match="Did you mean 'triplet'"):
        run_grid(replace(grid, epochs={"pixels": {"triplets": 2}}))


def test_real_main_classes_replace_the_merge(settings):
    dataset = hn.make_dataset(PIXELS[:400], DIGIT[:400] % 3, subclasses=DIGIT[:400])
    training = next(trainings.trainings(replace(settings, datasets=(dataset,)), hubs.split, hubs.learn))
    assert (training.gallery.classes == DIGIT[training.gallery.rows] % 3).all() and training.facts[
        "main_classes"
    ] == "given"


def test_zero_vectors_are_measured_as_the_classifier_treats_them(settings):
    pixels = PIXELS[:400] * (np.arange(400) % 5 > 0)[:, None]
    changes = {"datasets": (hn.make_dataset(pixels, DIGIT[:400]),), "encoder": lambda: nn.Linear(64, 8, bias=False)}
    results, (cell,) = run_grid(replace(settings, metrics=("cosine",), **changes))
    vectors, gallery, queries = cell.training.vectors(), cell.training.gallery, cell.training.queries
    expected = (
        hn.ExampleClassifier().fit(vectors[gallery.rows], gallery.classes).score(vectors[queries.rows], queries.classes)
    )
    assert results["accuracy"][0] == expected and results["zero_queries"][0] == (queries.rows % 5 == 0).sum() > 0
    assert not cell.hubness.counts[gallery.rows % 5 == 0].any()


def test_a_diverged_run_says_so_and_the_grid_goes_on(settings):
    with pytest.warns(UserWarning, match="diverged"):
        results, grid = run_grid(replace(settings, learning_rate=1e30, seeds=(0, 1)))
    assert not grid and results["status"].tolist() == ["diverged"] * 2
    assert summarise(results)["problems"].tolist() == ["diverged"]


def test_a_killed_grid_resumes_and_two_at_once_share_the_work(tmp_path):
    np.savez(tmp_path / "pixels.npz", x=PIXELS, labels=DIGIT)
    script = (
        "import sys; from hubnotes.experiments.study import Settings, run_grid;"
        "run_grid(Settings(datasets=('pixels.npz',), seeds=(0, 1), epochs=12, store='store', out=sys.argv[1]))"
    )

    def start(out):
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        return subprocess.Popen(
            [sys.executable, "-c", script, out], cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True
        )

    killed = start("killed")
    while not (tmp_path / "killed/results.csv").exists() and killed.poll() is None:
        time.sleep(0.01)
    killed.kill()
    assert killed.wait() == -signal.SIGKILL
    started_before = killed.communicate()[1].count("pixels, ")
    started_after = sum(each.communicate()[1].count("pixels, ") for each in [start("a"), start("b")])
    assert 8 <= started_before + started_after <= 9  # only the one under way can be repeated
    assert (tmp_path / "a/results.csv").read_text() == (tmp_path / "b/results.csv").read_text()
    assert len(pd.read_csv(tmp_path / "a/results.csv")) == 12


@pytest.mark.parametrize("profile", PROFILES)
def test_every_profile_reads(profile):
    for experiment in experiments():
        assert read_settings(experiment, profile).profile == profile


def test_values_are_read_as_people_type_them():
    settings = read_settings(
        "hubs", datasets="a=b, c.csv", seeds=3, losses="[triplet]", merge="false", epochs="{texts: 2}"
    )
    assert (settings.datasets, settings.seeds, settings.losses) == (("a=b, c.csv",), (3,), ("triplet",))
    assert (settings.merge, settings.epochs) == (False, {"texts": 2})


def figures(path):
    outputs = [output for cell in nbformat.read(path, 4).cells for output in cell.get("outputs", [])]
    return sum("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.parametrize(
    ("name", "rows", "pictures"),
    [("hubs", 3, 3), ("hub_anatomy", 3, 3), ("small_gallery", 6, 1), ("remedies", 21, 1), ("explanations", 8, 1)],
)
@pytest.mark.model("timm/resnet18.tv_in1k")
def test_each_experiment_runs_on_the_users_own_data(name, rows, pictures, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    np.savez(
        "=$a^$.npz", images=PIXELS[:200].reshape(-1, 8, 8) / 16, labels=[f"<b>$\\{digit}$" for digit in DIGIT[:200]]
    )
    parameters = {"datasets": "=$a^$.npz", "seeds": "[0]", "epochs": "3"}
    parameters |= {} if name == "explanations" else {"losses": "[cross_entropy]"}
    assert main(["run", name, *(part for pair in parameters.items() for part in ("-p", *pair))]) == 0
    printed, folder = capsys.readouterr().out, tmp_path / "runs" / name
    assert ("joined" if name == "explanations" else "cross_entropy") in printed
    assert printed.strip().endswith(str(folder / f"{name}.html"))
    results = pd.read_csv(folder / "results.csv")
    assert len(results) == rows and set(results["dataset"]) == {"'=$a^$"}
    voting = results.query("method != 'influence'") if name == "explanations" else results  # outliers win its vote
    assert voting["accuracy"].min() > 0.5
    assert figures(folder / f"{name}.ipynb") == len(list(folder.glob("*.pdf"))) == pictures
    assert "queries" in (folder / f"{name}.html").read_text().partition("The method")[2]


@pytest.mark.model("timm/resnet18.tv_in1k")
def test_hub_growth_measures_every_watched_epoch_of_a_sample(tmp_path):
    assert main(["run", "hub_growth", "-p", "most_items", "200", "-p", "epochs", "3", "--out", str(tmp_path)]) == 0
    results = pd.read_csv(tmp_path / "results.csv").set_index(["metric", "loss", "epoch"]).sort_index()
    assert len(results) == 7 * 4 and set(results["n_gallery"]) == {180} and figures(tmp_path / "hub_growth.ipynb") == 3
    spread = results["norm_spread"]
    assert spread["dot", "unit_vectors"].max() < 1e-5 < spread["dot", "cross_entropy"].min()
    assert spread["dot", "cross_entropy"].nunique() == 4
    assert spread["euclidean", "triplet", 0] != spread["euclidean", "triplet, no last ReLU", 0]


def test_plain_papermill_runs_the_audit_and_refuses_a_misspelt_parameter(tmp_path):
    np.save(tmp_path / "pixels.npy", PIXELS[:300])
    papermill.execute_notebook(
        experiments()["audit"], None, {"file": "pixels.npy", "metric": "dot", "k": 5}, cwd=tmp_path
    )
    assert pd.read_csv(tmp_path / "runs/audit/results.csv")["fix"][0] == "dot"
    with pytest.raises(papermill.PapermillExecutionError, match="Did you mean 'metric'"):
        papermill.execute_notebook(experiments()["audit"], None, {"metrik": "dot"}, cwd=tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hub"], "Did you mean 'hubs'?"),
        (["hubs", "-p", "dataset", "mnist"], "Did you mean 'datasets'?"),
        (["hubs", "-p", "datasets", "[mnst]"], "Did you mean 'mnist'?"),
    ],
)
def test_the_command_answers_bad_input_with_one_message(arguments, message, tmp_path):
    done = subprocess.run(
        [Path(sys.executable).with_name("hubnotes"), "run", *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 2 and message in done.stderr and len(done.stderr.splitlines()) == 1


def test_an_experiment_can_be_listed_and_copied_but_not_over_an_edit(tmp_path, capsys):
    assert main(["list"]) == 0 and "gallery_share" in capsys.readouterr().out
    assert [main(["copy", "hubs", str(tmp_path)]) for _ in range(2)] == [0, 2]
    assert main(["run", str(tmp_path / "hubs.ipynb"), "--out", str(tmp_path)]) == 2
