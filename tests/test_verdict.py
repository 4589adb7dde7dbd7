"""The audit's verdict and gate do not depend on the number of queries, the order of the rows or a crash."""

import itertools
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from oracle import METRICS, assert_nearest, distances
from scipy.spatial.distance import cdist

import hubnotes as hn
from hubnotes.cli.main import main
from hubnotes.hubs.share import hub_share
from hubnotes.report.files import audit_files

CLOUD = np.random.default_rng(0).normal(size=(3000, 30))


def many_small_hubs():
    """2% of the items are retrieved just over three times as often as the mean: the hardest shape to see."""
    rng, popularity = np.random.default_rng(0), np.where(np.arange(3000) < 60, 3.8, 1)
    return np.argsort(rng.exponential(size=(3000, 3000)) / popularity, axis=1)[:, :10]


SEARCHES = {
    "severe": lambda: hn.knn(CLOUD, metric="euclidean").indices,
    "near the gate": lambda: hn.knn(CLOUD[:, :14], metric="euclidean").indices,
    "one hub": lambda: np.where(np.arange(10) == 0, 0, hn.knn(CLOUD[1:], CLOUD).indices + 1),
    "many small hubs": many_small_hubs,
}


def samples(indices, asked, count=40):
    rng = np.random.default_rng(asked)
    drawn = (hn.Neighbors(indices[rng.choice(3000, asked, replace=False)], n_gallery=3000) for _ in range(count))
    return [hub_share(each, n_all_queries=3000, own_queries=True) for each in drawn]


@pytest.mark.parametrize("search", SEARCHES)
def test_a_sample_never_passes_a_gate_that_the_whole_fails(search):
    whole = hn.hubness(hn.Neighbors(indices := SEARCHES[search](), n_gallery=3000)).hub_share
    assert whole > 0.05
    for asked in (100, 600, 2900):
        assert not any(share.is_within(0.999 * whole) for share in samples(indices, asked, count=15))


@pytest.mark.parametrize("search", ["severe", "near the gate", "one hub"])
def test_the_estimate_does_not_move_with_the_number_of_queries(search):
    whole = hn.hubness(hn.Neighbors(indices := SEARCHES[search](), n_gallery=3000)).hub_share
    for asked in (100, 225, 600, 1200):
        shares = samples(indices, asked)
        assert np.mean([share.estimate for share in shares]) == pytest.approx(whole, abs=0.025)
        assert np.mean([share.low <= whole <= share.high for share in shares]) >= 0.875


def test_more_queries_than_items_give_the_same_share():
    found = hn.knn(CLOUD[:300], np.random.default_rng(1).normal(size=(9000, 30)), metric="euclidean")
    parts = [hn.hubness(hn.Neighbors(part, n_gallery=300)).hub_share for part in np.split(found.indices, 30)]
    assert hub_share(found, n_all_queries=9000, own_queries=False).estimate == pytest.approx(np.mean(parts), abs=0.01)


@pytest.mark.parametrize("count", [1, 5, 30])
def test_a_few_queries_cannot_tell(count):
    report = hn.audit(CLOUD[count:], CLOUD[:count], metric="euclidean", reductions=[])
    assert report.severity == "unknown" and report.verdict.startswith("Cannot tell")


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ("--metric euclidean", 1),
        ("--metric euclidean --max-queries 100", 1),
        ("--metric cosine", 0),
        ("--metric cosine --max-queries 1000", 0),
        ("--metric cosine --max-queries 100", 2),
    ],
)
def test_the_gate(options, status, tmp_path, capsys):
    np.save(tmp_path / "a.npy", CLOUD)
    assert main(["audit", str(tmp_path / "a.npy"), "--json", "--max-hub-share", "0.05", *options.split()]) == status
    assert ("Cannot tell from 100 queries" in capsys.readouterr().err) == (status == 2)


def test_a_crash_is_no_failed_gate(monkeypatch, capsys):
    monkeypatch.setattr("hubnotes.report.files.audit_files", lambda **_: 1 / 0)
    assert main(["audit", "a.npy", "--json", "--max-hub-share", "0.05"]) == 3
    assert "ZeroDivisionError" in capsys.readouterr().err


TWO_HOT = np.array([np.eye(30)[list(pair)].sum(axis=0) for pair in itertools.combinations(range(30), 2)])


@pytest.mark.parametrize("form", [TWO_HOT, TWO_HOT[np.random.default_rng(0).permutation(435)], sp.csr_array(TWO_HOT)])
def test_ties_make_no_hubs_in_any_order(form):
    report = hn.audit(form, reductions=["csls", "nicdm"])
    assert report.severity == "none" and report.recommendation is None and not report.summary["hub_share"].any()
    assert "435 of 435 queries had a tie" in " ".join(report.findings)


def test_thousands_of_copies_share_their_slots():
    found = hn.knn(np.vstack([np.ones((2500, 30)), CLOUD[:500]]), ties="shared")
    assert hn.hubness(found).counts.max() < 30 and (found.indices[:2500] < 2500).all()
    assert (found.indices != np.arange(3000)[:, None]).all()


@given(st.integers(0, 99), st.integers(2, 120), st.integers(1, 12), st.sampled_from(METRICS), st.booleans())
def test_shared_ties_are_still_nearest_neighbours(seed, count, k, metric, own):
    gallery = np.random.default_rng(seed).integers(1, 4, size=(count, 2))
    matrix = distances(gallery, gallery, metric)
    np.fill_diagonal(matrix, np.nan if own else matrix.diagonal())
    found = hn.knn(gallery, None if own else gallery, k=min(k, count - own), metric=metric, ties="shared")
    assert_nearest(found.indices, found.distances, matrix, atol=1e-12)


def test_a_matrix_of_distances_is_recognised():
    matrix = cdist(CLOUD[:100], CLOUD[:100])
    with pytest.raises(ValueError, match="matrix of distances"):
        hn.audit(matrix)
    assert "matrix of distances" in " ".join(hn.audit(matrix, metric="euclidean", reductions=[]).findings)


@pytest.mark.parametrize("first_id", [100, 450_000_000_000_000_000])
def test_relevant_ids_with_a_gap_stay_exact(first_id, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ids, gallery = list(range(first_id, first_id + 60)), CLOUD[:60].tolist()
    pa.parquet.write_table(pa.table({"id": ids, "vector": gallery}), "gallery.parquet")
    queries = {"vector": gallery[:20], "relevant": [None, *ids[1:20]]}
    pa.parquet.write_table(pa.table(queries), "queries.parquet")
    assert audit_files("gallery.parquet", "queries.parquet").summary["mrr"][0] == 1
    pd.DataFrame(queries).to_csv("queries.csv")  # pandas makes floats of them
    if first_id < 2**53:
        assert audit_files("gallery.parquet", "queries.csv").summary["mrr"][0] == 1
    else:
        with pytest.raises(ValueError, match="not among the gallery's ids"):
            audit_files("gallery.parquet", "queries.csv")


def test_ids_keep_their_type_in_json(tmp_path):
    ids = np.arange(300, dtype=np.uint64) + np.uint64(2**63)
    pa.parquet.write_table(pa.table({"id": ids, "vector": CLOUD[:300].tolist()}), tmp_path / "a.parquet")
    printed = json.loads(audit_files(tmp_path / "a.parquet", metric="euclidean").to_json())
    assert printed["hubs"][0]["id"] == 2**63 + printed["hubs"][0]["row"] and "300 rows of 30" in printed["read"][0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"query_prefix": "query: "}, "--query-prefix has no use"),
        ({"model": "never loaded"}, "nothing for --model"),
        ({"queries": "a.npy", "label_column": "labels"}, "a.npy has no column called 'labels'"),
    ],
)
def test_an_option_that_would_not_be_used_is_refused(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("a.npz", vectors=CLOUD[:30], labels=np.arange(30) % 2)
    np.save("a.npy", CLOUD[:30])
    with pytest.raises(ValueError, match=message):
        audit_files("a.npz", **options)
    assert "labels not used, since the other file has none" in audit_files("a.npz", "a.npy").read[0]
