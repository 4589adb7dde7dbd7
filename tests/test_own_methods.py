"""A researcher's own losses, reductions and distances go wherever ours go."""

import copy
import json
import random
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from oracle import assert_nearest, distances, reduced
from scipy.special import logsumexp
from sklearn.model_selection import cross_val_score
from test_encoders import DIGIT, PIXELS, perceptron, text_cnn, texts
from test_reductions import SETTINGS
from torch import nn

import hubnotes as hn
from hubnotes.cli.main import main

GALLERY, QUERIES, BANK = np.split(np.random.default_rng(0).normal(0.5, size=(330, 12)), [220, 250])


def test_a_function_and_a_module_train_and_the_modules_parameters_too():
    class Proxies(nn.Module):
        def __init__(self):
            super().__init__()
            self.proxies = nn.Parameter(torch.zeros(10, 8))

        def forward(self, vectors, labels):
            return F.cross_entropy(-torch.cdist(vectors, self.proxies), labels)

    for loss in (
        lambda vectors, labels: F.cross_entropy(vectors, labels % 8),
        "supervised_contrastive",
        proxies := Proxies(),
    ):
        vectors = hn.embed(hn.train(perceptron(), PIXELS, DIGIT, loss=loss, epochs=8, learning_rate=0.01), PIXELS)
        assert hn.identical_subclass_test(hn.knn(vectors), DIGIT % 8) > 0.95
    assert (hn.knn(proxies.proxies, vectors, k=1, metric="euclidean").indices[:, 0] == DIGIT).mean() > 0.9


def test_the_supervised_contrastive_loss_equals_its_formula():
    labels, logs = np.array([0, 0, 0, 1, 1, 2]), (1 - distances(GALLERY[:6], GALLERY[:6], "cosine")) / 0.2
    terms = [
        np.mean([logsumexp(np.delete(logs[i], i)) - logs[i, p] for p in range(6) if p != i and labels[p] == labels[i]])
        for i in range(5)
    ]
    found = hn.SupervisedContrastiveLoss(0.2)(torch.tensor(GALLERY[:6]), torch.tensor(labels))
    assert found.item() == pytest.approx(np.mean(terms))


@pytest.mark.parametrize("loss", [lambda vectors, _: vectors.sum(dim=1), lambda vectors, _: 0.5, hn.TripletLoss])
def test_a_wrong_loss_is_named(loss):
    with pytest.raises(TypeError, match=r"one number|TripletLoss\(\)"):
        hn.train(perceptron(), PIXELS, DIGIT, loss=loss)


@pytest.mark.filterwarnings("ignore::hubnotes.CollapseWarning")
@pytest.mark.parametrize(
    ("build", "items"),
    [
        (perceptron, PIXELS[:32]),
        (lambda: hn.ResNet18(pretrained=False), PIXELS[:32].reshape(-1, 8, 8) / 16),
        (text_cnn, texts(32)),
    ],
    ids=["perceptron", "resnet", "text_cnn"],
)
def test_watching_sees_each_epoch_and_changes_nothing(build, items):
    seen = {}

    def noisy(vectors, labels):
        return hn.TripletLoss()(vectors, labels) * (1 + random.random())

    def meddle(epoch, encoder):
        seen[epoch] = hn.embed(encoder, items)
        torch.rand(3), random.random()
        next(encoder.train().parameters()).data.zero_()

    def trained(**options):
        random.seed(0)
        return hn.embed(
            hn.train(build(), items, np.arange(32) % 2, loss=noisy, batch_size=16, device="cpu", **options), items
        )

    watched, alone = trained(on_epoch=meddle), trained()
    assert (
        (watched == alone).all() and list(seen) == [1, 2, 3] and (seen[3] == alone).all() and (seen[1] != alone).any()
    )


@dataclass
class Mine(hn.Reduction):
    alpha: float = 0.0
    mode: str = "max"
    n: int = 2
    shape: tuple = (1, 2)

    def fit(self, space):
        return {"offset": -self.alpha * getattr(np, self.mode)(space.nearest_in_bank(self.n).distances, axis=1)}


class Stretched(hn.Reduction):
    def __init__(self, power):
        self.power = power

    def fit(self, space):
        return {"spread": space.vectors.std(axis=0) ** self.power}

    def transform(self, state, vectors):
        return vectors / state["spread"]


@dataclass(frozen=True, kw_only=True)
class Harsher(hn.CSLS):
    extra: float = 0.0

    def penalty(self, mean):
        return (5 + self.extra) * mean


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "dot"])
def test_an_own_reduction_equals_its_formula(metric):
    within, base = (
        distances(rows, GALLERY, metric) ** (2 if metric == "euclidean" else 1) for rows in (GALLERY, QUERIES)
    )
    np.fill_diagonal(within, np.inf)
    found = hn.knn(GALLERY, QUERIES, metric=metric, reduction=Mine(alpha=0.9))
    assert_nearest(found.indices, found.distances, base - 0.9 * np.sort(within)[:, 1], atol=1e-9)


@pytest.mark.parametrize("chain", [["centering", "csls"], "centering+csls", (hn.Centering(), None, hn.CSLS())])
def test_a_chain_is_one_reduction_after_the_other(chain):
    mean, found = GALLERY.mean(axis=0), hn.knn(GALLERY, QUERIES, reduction=chain, bank=BANK)
    assert_nearest(
        found.indices,
        found.distances,
        reduced(hn.CSLS(), GALLERY - mean, QUERIES - mean, "cosine", BANK - mean),
        atol=1e-9,
    )


@pytest.mark.parametrize(
    "reduction", [Mine(0.5), Stretched(2), Harsher(k=3), [Stretched(1), "centering", Mine(1.0)]], ids=str
)
def test_an_index_loads_as_itself_and_exports(reduction, tmp_path):
    (index := hn.Index(GALLERY, reduction=reduction)).save(tmp_path / "index")
    loaded = hn.Index.load(tmp_path / "index")
    for each in (index, loaded):
        each.add(BANK)
    assert (
        repr(loaded.reduction) == repr(index.reduction)
        and (loaded.search(QUERIES).indices == index.search(QUERIES).indices).all()
    )
    best = (loaded.query_vectors(QUERIES) @ loaded.gallery_vectors().T).argmax(axis=1)
    assert (best == index.search(QUERIES).indices[:, 0]).all()


def test_format_2_with_an_own_reduction_still_opens():
    """Saved by 0.3.0. The file must never be written again, and `Stretched` and `Mine` must keep their code."""
    found = hn.Index.load(Path(__file__).parent / "stored/index-2-own.npz").search(QUERIES, k=3)
    assert (found.indices == hn.knn(GALLERY[:9], QUERIES, k=3, reduction=[Stretched(1), Mine(0.5)]).indices).all()


def test_an_index_whose_class_is_missing_or_edited_is_refused(tmp_path):
    hn.Index(GALLERY, reduction=Harsher()).save(tmp_path / "index")
    load = "import hubnotes as hn\n{}\nprint(hn.Index.load('index'{}))"
    edited = "class Harsher(hn.CSLS): penalty = lambda self, mean: mean"
    for definition, option, printed in [
        ("", "", "not defined here"),
        (edited, "", "has changed"),
        (edited, ", reduction=Harsher()", "Index("),
    ]:
        done = subprocess.run(
            [sys.executable, "-c", load.format(definition, option)], cwd=tmp_path, capture_output=True, text=True
        )
        assert printed in done.stdout + done.stderr.rpartition("ValueError")[2]


def faulty(**methods):
    return type("Faulty", (hn.Reduction,), methods)()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hn.Index(GALLERY, reduction=Stretched(np.ones(12))).save("never"), "cannot be saved.*'power'"),
        (lambda: hn.Index(GALLERY, metric=np.inner).save("never"), "cannot be saved"),
        (lambda: hn.knn(GALLERY, reduction=["csls", "centering"]), "must come last"),
        (lambda: hn.knn(GALLERY, reduction=faulty(fit=lambda *_: {"offset": np.ones(3)})), "each of the 220 items"),
        (lambda: hn.knn(GALLERY, reduction=faulty(fit=lambda *_: {"scale": -np.ones(220)})), "above 0"),
        (lambda: hn.knn(GALLERY, reduction=faulty(fit=lambda *_: None)), "dict of arrays"),
        (lambda: hn.knn(GALLERY, reduction=faulty(transform=lambda _, __, rows: rows.__isub__(1))), "read-only"),
        (lambda: hn.knn(GALLERY, reduction=faulty(transform=lambda _, __, rows: rows * np.nan)), "contains NaN"),
        (lambda: hn.knn(GALLERY, metric="precomputed"), "n x n"),
        (lambda: hn.knn(np.eye(20), np.ones((2, 3)), metric="precomputed"), "each of the 20 items"),
        (lambda: hn.knn(np.eye(20), metric="precomputed", reduction="whitening"), "needs coordinates"),
        (
            lambda: hn.knn(np.eye(20), metric="precomputed", reduction=faulty(fit=lambda _, space: space.vectors)),
            "needs coordinates",
        ),
        (lambda: hn.knn(-np.eye(20), metric="precomputed", reduction="nicdm"), "some are negative"),
        (lambda: hn.Index(np.eye(20), metric="precomputed").remove(3), "cannot change its rows"),
        (lambda: hn.Index(np.eye(20), metric="precomputed").gallery_vectors(), "cannot be exported"),
        (lambda: hn.knn(GALLERY, metric=lambda queries, items: queries), "finite similarity for each"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("reduction", [None, *(each for each in SETTINGS if not each.needs_coordinates)], ids=str)
def test_precomputed_distances_give_what_their_vectors_give(reduction):
    for queries, bank in [(None, None), (QUERIES, None), (QUERIES, BANK)]:
        given = [None if rows is None else distances(rows, GALLERY, "cosine") for rows in (GALLERY, queries, bank)]
        found = hn.knn(*given[:2], metric="precomputed", reduction=reduction, bank=given[2])
        assert (found.indices == hn.knn(GALLERY, queries, reduction=reduction, bank=bank).indices).all()


def test_asymmetric_distances_are_read_from_the_query_to_the_item():
    matrix = np.random.default_rng(0).random((50, 50))
    others = np.where(np.eye(50), np.nan, matrix)
    found = hn.knn(matrix, metric="precomputed", reduction=hn.NNN(k=1, alpha=1))
    assert_nearest(found.indices, found.distances, others - np.nanmin(others, axis=0), atol=1e-11)


@pytest.mark.parametrize("reduction", [None, "csls", "sinkhorn", ["centering", "nnn"]], ids=str)
def test_a_similarity_function_equals_the_metric_that_it_copies(reduction):
    ours, theirs = (
        hn.knn(GALLERY, QUERIES, metric=metric, reduction=reduction, bank=BANK) for metric in ("dot", np.inner)
    )
    assert (ours.indices == theirs.indices).all()


def test_the_classifier_cross_validates_on_precomputed_distances():
    scores = [
        cross_val_score(hn.ExampleClassifier(metric=metric, reduction="nicdm"), rows, DIGIT[:400], cv=3)
        for metric, rows in {
            "cosine": PIXELS[:400],
            "precomputed": distances(PIXELS[:400], PIXELS[:400], "cosine"),
        }.items()
    ]
    assert (scores[0] == scores[1]).all()


def test_an_audit_of_distances_equals_that_of_their_vectors(tmp_path, capsys):
    cloud = np.random.default_rng(0).normal(size=(500, 60))
    np.save(tmp_path / "a.npy", distances(cloud, cloud, "euclidean"))
    assert (
        main(["audit", str(tmp_path / "a.npy"), "--metric", "precomputed", "--json", "--out", str(tmp_path / "a.html")])
        == 0
    )
    printed, expected = json.loads(capsys.readouterr().out), hn.audit(cloud, metric="euclidean", reductions=["nicdm"])
    assert [hub["id"] for hub in printed["hubs"]] == expected.hubs["id"].tolist() and not printed["skipped"]
    summary = pd.DataFrame(printed["summary"]).set_index("fix")
    assert len(summary) == 8 and (summary["effect"] == "reduces hubs").any()
    assert summary["kept"]["precomputed + nicdm"] == pytest.approx(
        expected.summary.set_index("fix")["kept"]["euclidean + nicdm"]
    )


@pytest.mark.parametrize("metric", ["dot", np.inner])
def test_an_audit_compares_objects_and_chains_and_its_line_of_code_runs(metric):
    own = [Mine(0.7, "mean", 10), ["centering", hn.NNN(k=7)]]
    report = hn.audit(gallery := GALLERY + 2, metric=metric, reductions=["csls", hn.NICDM(k=7), *copy.deepcopy(own)])
    assert {"Mine(alpha=0.7, mode='mean', n=10)", "centering+nnn(k=7)", "nicdm(k=7)"} <= set(
        report.summary["reduction"]
    )
    assert report.explore().view() and report._repr_html_() and json.loads(report.to_json())["summary"]
    for fix in report.tried:
        exec(fix.code, names := {"hn": hn, "gallery": gallery, "Mine": Mine, "inner": np.inner})
        assert (
            names["index"].search().indices == hn.knn(gallery, metric=fix.metric, reduction=fix.reduction).indices
        ).all()
