import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom, skew

import hubnotes as hn
from hubnotes.explain.vote import predict_labels


@given(st.lists(st.integers(0, 29), min_size=1, max_size=200))
def test_measures_equal_their_definitions(choices):
    measured = hn.hubness(hn.Neighbors(np.array(choices)[:, None], n_gallery=31))
    counts = np.array([choices.count(item) for item in range(31)])
    mean = counts.mean()
    assert (measured.counts == counts).all()
    assert measured.skewness == pytest.approx(skew(counts))
    assert measured.robin_hood == pytest.approx(np.maximum(counts - mean, 0).sum() / counts.sum())
    assert measured.gini == pytest.approx(np.abs(counts[:, None] - counts).mean() / (2 * mean))
    assert measured.atkinson == pytest.approx(1 - np.sqrt(counts / mean).mean() ** 2)
    assert measured.top_share == counts.max() / len(choices)
    is_hub = (binom.sf(counts - 1, len(choices), 1 / 31) <= 0.05 / 31) & (counts >= 3 * mean)
    assert set(measured.hubs) == set(np.flatnonzero(is_hub))
    assert (np.diff(counts[measured.hubs]) <= 0).all()
    assert measured.hub_share == counts[is_hub].sum() / len(choices)


@pytest.mark.parametrize(("n_queries", "n_gallery"), [(6000, 54_000), (500, 500), (20_000, 50)])
def test_random_choices_have_chance_skewness_and_rarely_a_hub(n_queries, n_gallery):
    rng = np.random.default_rng(0)
    runs = [
        hn.hubness(hn.Neighbors(rng.integers(n_gallery, size=(n_queries, 1)), n_gallery=n_gallery)) for _ in range(100)
    ]
    assert np.mean([run.skewness for run in runs]) == pytest.approx(runs[0].chance_skewness, abs=0.1)
    assert np.mean([len(run.hubs) > 0 for run in runs]) <= 0.1


def test_ids_from_another_index():
    measured = hn.hubness(hn.Neighbors([[0], [0], [1]], n_gallery=100), ["a"] * 100, ["a", "b", "b"])
    assert len(measured.counts) == 100 and measured.antihub_share == 0.98
    assert measured.bad_counts[:3].tolist() == [1, 1, 0]


def test_equal_counts_score_zero():
    measured = hn.hubness(hn.knn(np.eye(4), np.eye(4), k=4))
    assert (measured.skewness, measured.chance_skewness, measured.gini, measured.hub_share) == (0, 0, 0, 0)


def test_hubs_come_back_by_the_users_ids():
    index = hn.Index([[100.0, 100], *np.eye(2), [1, 1]], metric="dot", ids=list("wxyz"))
    assert hn.hubness(index.search(np.ones((50, 2)), k=1)).hubs.tolist() == ["w"]


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([[0], [-1]], "row 1 holds -1"),
        ([[100]], "holds 100"),
        ([[0.5]], "row numbers"),
        ([0, 1], "shape"),
        ([[3, 3]], "twice"),
    ],
)
def test_bad_ids_are_refused(indices, message):
    with pytest.raises((ValueError, TypeError), match=message):
        hn.Neighbors(indices, n_gallery=100)


@pytest.mark.parametrize(
    ("reduction", "skewness", "antihubs", "accuracies"),
    [(None, 4.2221, 26.67, [80.33, 80.33, 84.33]), ("mutual_proximity", 0.805, 4.667, [83.67, 89.00, 90.00])],
)
def test_dexter_figures_of_the_hub_toolbox_manual(real_data, reduction, skewness, antihubs, accuracies):
    counts = sp.lil_array((300, 20_000))
    for row, line in enumerate(real_data("dexter/dexter_train.data").read_text().splitlines()):
        for column, value in (pair.split(":") for pair in line.split()):
            counts[row, int(column) - 1] = float(value)
    labels = np.loadtxt(real_data("dexter/dexter_train.labels"))
    for vectors in (counts, counts.toarray()):
        found = hn.knn(vectors, k=20, reduction=reduction)
        measured = hn.hubness(found, k=5)
        assert measured.skewness == pytest.approx(skewness, abs=5e-4)
        assert 100 * measured.antihub_share == pytest.approx(antihubs, abs=5e-3)
        correct = [100 * np.mean(predict_labels(labels, found.indices[:, :k]) == labels) for k in (1, 5, 20)]
        assert correct == pytest.approx(accuracies, abs=5e-3)
