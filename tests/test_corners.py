"""The neighbour graph, many copies, single adds, the first search, and audits of huge galleries."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from threadpoolctl import threadpool_limits

import hubnotes as hn
from hubnotes.diagnosis import procedure, trial
from hubnotes.search.approximate import ApproximateSearch
from hubnotes.search.int8 import INSTRUCTIONS


def surface(count, seed=0):
    rng = np.random.default_rng(seed)
    return (np.tanh(rng.normal(size=(count, 20)) @ rng.normal(size=(20, 70)) / 4) + 3).astype(np.float32)


@pytest.mark.skipif(INSTRUCTIONS is None, reason="needs fast int8")
@pytest.mark.parametrize(("metric", "k", "dtype"), [("cosine", 10, "f4"), ("euclidean", 40, "f8")])
def test_the_graph_has_its_recall_and_true_distances(metric, k, dtype, monkeypatch):
    monkeypatch.delattr(ApproximateSearch, "_search_cells")
    rows = surface(12_001).astype(dtype)
    rows[100:300], rows[5] = rows[0], 1e6 * rows[5]
    found, exact = (hn.knn(rows, k=k, metric=metric, approximate=each) for each in (0.95, False))
    recall = (found.distances <= exact.distances[:, -1:]).mean()
    assert 0.94 < recall < 1 and found.recall == pytest.approx(recall, abs=0.015)
    assert (found.indices != np.arange(len(rows))[:, None]).all() and np.diff(np.sort(found.indices)).all()
    true = np.take_along_axis(cdist(rows[:400], rows, metric), found.indices[:400], axis=1)
    np.testing.assert_allclose(found.distances[:400], true, rtol=1e-6, atol=1e-12)
    with threadpool_limits(1):
        assert (hn.knn(rows, k=k, metric=metric, approximate=0.95).indices == found.indices).all()


@pytest.mark.parametrize("reduction", [None, "csls"])
def test_many_copies_change_no_neighbour(reduction, monkeypatch):
    rows = surface(1500)
    rows[::3], rows[1::10] = rows[700], rows[2]
    found = hn.knn(rows, reduction=reduction)
    monkeypatch.setattr("hubnotes.search.exact.large_groups", lambda *_: [])
    assert (found.indices == hn.knn(rows, reduction=reduction).indices).all()


@pytest.mark.parametrize("empirical", [False, True])
def test_copies_that_share_a_list_get_their_own_mutual_proximity(empirical, monkeypatch):
    rows, reduction = surface(300), hn.MutualProximity(empirical=empirical, bank_size=100)
    rows[::3] = rows[0]
    found = hn.knn(rows, reduction=reduction)
    monkeypatch.setattr("hubnotes.hubs.mutual_proximity.first_copy", lambda vectors: np.arange(len(vectors)))
    one_by_one = hn.knn(rows, reduction=reduction)
    assert (found.indices == one_by_one.indices).all() and (found.indices != np.arange(300)[:, None]).all()
    np.testing.assert_allclose(found.distances, one_by_one.distances, rtol=1e-9)


def test_rows_that_wait_are_checked_counted_and_saved(tmp_path):
    rows = surface(30)
    index, buffer = hn.Index(rows[:1], ids=["0"]), np.empty_like(rows[:1])
    for number in range(1, 30):
        buffer[:] = rows[number]
        index.add(buffer, ids=[str(number)])
    for vectors, ids, cause in [
        (buffer, ["29"], "already"),
        (0 * buffer, ["x"], "zero"),
        (buffer, [1], "texts|numbers"),
    ]:
        with pytest.raises((ValueError, TypeError), match=cause):
            index.add(vectors, ids=ids)
    assert len(index) == 30
    index.save(tmp_path / "index.npz")
    assert (hn.Index.load(tmp_path / "index.npz").search().ids == hn.knn(rows).indices.astype(str)).all()


def test_the_first_search_does_not_wait_for_the_compiler(tmp_path):
    script = """
import numpy as np, psutil, hubnotes as hn
from hubnotes.search.exact import ExactSearch
rows = np.random.default_rng(0).standard_normal((9000, 384), dtype="f")
first = hn.knn(rows, device="cpu").indices
assert not ExactSearch._kernels_loaded
(compiling,) = (each for each in psutil.Process().children() if "compile_kernels" in each.cmdline()[-1])
while not hn.search.warming.is_compiled():
    assert compiling.is_running()
    psutil.wait_procs([compiling], timeout=1)
assert (hn.knn(rows, device="cpu").indices == first).all() and ExactSearch._kernels_loaded
compiling.kill()
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, check=True)


def test_a_huge_audit_samples_says_so_and_moves_the_gallery_in_parts(monkeypatch):
    rows = surface(3000)
    whole = hn.audit(rows, reductions=["centering", "whitening"])
    for name, value in {"_HUGE": 1000, "_PAIRS_SEARCHED": 0, "_LEAST_SEARCHED": 1500, "LARGE_JOB": 0}.items():
        monkeypatch.setattr(procedure, name, value)
    monkeypatch.setattr(trial, "_MOVED_AT_ONCE", rows.size // 4)
    report = hn.audit(rows)
    assert "1,500 of 3,000 queries were searched" in " ".join(report.findings) and "cosine + sinkhorn" in report.skipped
    assert report.estimates.loc["skewness", "low"] < whole.hubness.skewness < report.estimates.loc["skewness", "high"]
    for fix in list(whole.tried)[-2:]:
        assert (report.tried[fix].indices == whole.tried[fix].indices).all(), fix


def test_a_chain_of_transforms_is_skipped_where_its_copy_would_not_fit(monkeypatch):
    rows = surface(600)
    monkeypatch.setattr(trial, "_MOVED_AT_ONCE", rows.size // 4)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=rows.nbytes))
    report = hn.audit(rows, reductions=[hn.Centering(), ["centering", "whitening"]])
    assert "cosine + centering" in map(str, report.tried)
    assert ["too little free memory" in reason for reason in report.skipped.values()] == [True]
