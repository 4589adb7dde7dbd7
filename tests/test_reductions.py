"""Each reduction against its dense float64 formula, and its export against faiss."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from oracle import METRICS, assert_nearest, distances, reduced
from scipy.special import logsumexp

import hubnotes as hn
from hubnotes.hubs.catalogue import REDUCTIONS
from hubnotes.hubs.space import Space, sample_rows
from hubnotes.search.exact import ExactSearch
from hubnotes.search.int8 import INSTRUCTIONS

SETTINGS = [
    hn.Centering(),
    hn.LocalizedCentering(k=7, gamma=1.5),
    hn.Whitening(regularization=0.1),
    hn.FNorm(),
    hn.CSLS(),
    hn.NNN(k=25, alpha=0.5),
    hn.InvertedSoftmax(beta=0.7),
    hn.Sinkhorn(tau=2.0, iterations=7),
    hn.LocalScaling(k=5),
    hn.NICDM(k=7),
    hn.MutualProximity(),
    hn.MutualProximity(empirical=True),
    hn.DisSimLocal(),
]
CASES = [
    pytest.param(reduction, metric, id=f"{reduction.name}-{metric}")
    for reduction in SETTINGS
    for metric in METRICS
    if not (reduction.needs_distance and metric == "dot")
]


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    return [rng.normal(0.5, size=(count, 12)) * rng.uniform(0.5, 1.5, (count, 1)) for count in (280, 30, 90)]


@pytest.mark.parametrize("path", ["direct", "int8" if INSTRUCTIONS else "float32", "gpu"])
@pytest.mark.parametrize(("reduction", "metric"), CASES)
def test_equals_the_dense_formula(reduction, metric, path, rows, monkeypatch):
    monkeypatch.setattr(ExactSearch, "_choose_path", lambda *_: path)
    gallery, some_queries, some_bank = rows
    for queries, bank in [(some_queries, None), (None, None), (some_queries, some_bank)]:
        found = hn.knn(gallery, queries, k=6, metric=metric, reduction=reduction, bank=bank)
        assert_nearest(found.indices, found.distances, reduced(reduction, gallery, queries, metric, bank), atol=1e-9)


@pytest.mark.parametrize(("reduction", "metric"), CASES)
def test_batching_sparseness_and_saving_change_nothing(reduction, metric, rows, tmp_path):
    gallery, queries, bank = rows
    index = hn.Index(gallery, metric=metric, reduction=reduction, bank=bank)
    together = index.search(queries)
    assert (np.vstack([index.search(query[None]).indices for query in queries]) == together.indices).all()
    sparse = hn.Index(sp.csr_array(gallery), metric=metric, reduction=reduction, bank=bank)
    for each in (index, sparse):
        each.save(tmp_path / "index")
        found = hn.Index.load(tmp_path / "index").search(sp.csr_array(queries))
        assert (found.indices == together.indices).all()
        np.testing.assert_allclose(found.distances, together.distances, atol=1e-8)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("reduction", [*REDUCTIONS, hn.MutualProximity(empirical=True)])
def test_many_copies_give_finite_scores(reduction, metric, rows):
    gallery = np.vstack([np.repeat(rows[0][:1], 150, axis=0), rows[1]])
    with np.errstate(all="raise", under="ignore"):
        assert np.isfinite(hn.knn(gallery, metric=metric, reduction=reduction).distances).all()
        assert np.isfinite(hn.knn(np.ones((30, 4)), metric="euclidean", reduction=reduction).distances).all()


@pytest.mark.parametrize("reduction", [name for name in REDUCTIONS if name not in ("centering", "whitening")])
def test_defaults_reduce_the_hubs_of_a_gaussian_cloud(reduction):
    cloud = np.random.default_rng(0).normal(size=(1000, 60))
    before, after = (hn.hubness(hn.knn(cloud, metric="euclidean", reduction=each)) for each in (None, reduction))
    assert after.hub_share < before.hub_share / 3


def test_exported_vectors_rank_alike_in_faiss(rows, tmp_path):
    gallery, queries, _ = rows
    exported = {}
    for number, (reduction, metric) in enumerate(
        [*(case.values for case in CASES), *((None, each) for each in METRICS)]
    ):
        if reduction is None or reduction.exportable:
            shift = 1000 * (metric == "euclidean" and not isinstance(reduction, hn.LocalizedCentering | hn.Sinkhorn))
            index = hn.Index(gallery + shift, metric=metric, reduction=reduction)
            assert index.gallery_vectors().shape[1] <= 12 + 3
            exported |= {f"g{number}": index.gallery_vectors(), f"q{number}": index.query_vectors(queries + shift)}
            exported[f"i{number}"] = index.search(queries + shift).indices
    np.savez(tmp_path / "exported.npz", **exported)
    # In a process of its own: on macOS, faiss and torch cannot share one.
    script = """
import sys, faiss, numpy as np
arrays = np.load(sys.argv[1])
for case in (name[1:] for name in arrays if name[0] == "g"):
    flat = faiss.IndexFlatIP(arrays["g" + case].shape[1])
    flat.add(arrays["g" + case])
    print((flat.search(arrays["q" + case], 10)[1] == arrays["i" + case]).mean())
"""
    agreement = subprocess.check_output([sys.executable, "-c", script, tmp_path / "exported.npz"], text=True).split()
    assert len(agreement) == len(exported) / 3 and min(map(float, agreement)) == 1


def test_a_sampled_bank_leaves_each_item_out_of_its_own_statistics():
    points = np.random.default_rng(0).normal(size=(100, 3))
    to_sample = distances(points, points[sample_rows(100, 10)], "euclidean")
    radius = np.where(to_sample > 0, to_sample, np.inf).min(axis=1)
    scale = hn.NICDM(k=1, bank_size=10).fit(Space(points, "euclidean"))["scale"]
    np.testing.assert_allclose(scale, 1 / radius)


def test_the_gallery_as_its_own_bank_is_the_default(rows):
    with_bank, without = (hn.knn(rows[0], reduction="csls", bank=bank) for bank in (rows[0].copy(), None))
    assert (with_bank.distances == without.distances).all()


def test_whitening_with_more_dimensions_than_rows():
    gallery = np.random.default_rng(0).normal(size=(30, 80))
    found = hn.knn(gallery[:20], gallery[20:], reduction=hn.Whitening())
    assert_nearest(found.indices, found.distances, reduced(hn.Whitening(), gallery[:20], gallery[20:], "cosine"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hn.knn(np.eye(20), metric="dot", reduction="nicdm"), "needs a true distance"),
        (lambda: hn.knn(np.eye(20), reduction="cls"), "Did you mean 'csls'"),
        (lambda: hn.knn(np.eye(20), reduction=hn.CSLS), r"CSLS\(\)"),
        (lambda: hn.knn(np.eye(20), reduction="csls", bank=np.eye(3)), "bank has 3 dimensions"),
        (lambda: hn.knn(np.eye(20), np.zeros((1, 20)), reduction="centering"), "queries row 0 is a zero vector"),
        (lambda: hn.NICDM(k=0), "k must be at least 1"),
        (lambda: hn.NNN(alpha=np.nan), "alpha must be a finite number"),
        (lambda: hn.Index(np.eye(20), reduction="mutual_proximity").gallery_vectors(), "cannot be exported"),
        (lambda: hn.Index(np.ones((10_001, 1)), reduction=hn.MutualProximity(empirical=True)), "at most 10,000"),
        (lambda: hn.Index(sp.eye_array(30_000), reduction="centering"), "make the sparse 30,000 x 30,000"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_centring_float32_rounds_no_cluster_away():
    gallery = np.random.default_rng(0).standard_normal((600, 16), dtype=np.float32)
    gallery[:300] *= 1e-3
    gallery[300:] += 1000
    centred, plain = (hn.knn(gallery, metric="euclidean", reduction=each).indices for each in ("centering", None))
    assert (centred == plain).all()


@pytest.mark.parametrize("tau", [300, 10, 1])
def test_a_sharp_sinkhorn_equals_the_formula_in_logarithms(tau):
    gallery, queries = np.split(np.random.default_rng(0).normal(100, size=(330, 24)), [300])
    logs, log_v = gallery @ gallery.T / tau, np.zeros(300)
    np.fill_diagonal(logs, -np.inf)
    for _ in range(5):
        collected = logsumexp(logs + log_v, axis=1)
        log_v = -logsumexp(logs - collected[:, None], axis=0)
    found = hn.knn(gallery, queries, metric="dot", reduction=hn.Sinkhorn(tau=tau))
    assert_nearest(found.indices, found.distances, tau * collected - queries @ gallery.T, atol=1e-6)


def test_a_list_of_bfloat16_tensors():
    rows = torch.tensor(np.random.default_rng(0).normal(size=(50, 16))).bfloat16()
    assert (hn.knn(list(rows)).indices == hn.knn(rows.double()).indices).all()
