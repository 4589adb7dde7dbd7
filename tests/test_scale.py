"""Large galleries: leave-one-out in parts, the GPU's code, the approximate search, and sampled audits."""

import json
import signal
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import METRICS, assert_nearest
from test_search import SHAPES, TILED, base, search
from threadpoolctl import threadpool_limits

import hubnotes as hn
from hubnotes.hubs.catalogue import REDUCTIONS
from hubnotes.search import gpu, tiled


def curved(count, dim=48, seed=0):
    """Points with the structure of real embeddings: few true dimensions, and unequal lengths."""
    rng = np.random.default_rng(seed)
    return np.tanh(rng.normal(size=(count, 7)) @ rng.normal(size=(7, dim)) / 2).astype(np.float32)


@pytest.mark.parametrize("path", TILED)
@given(
    seed=st.integers(0, 2**16),
    count=st.integers(5, 1500),
    dim=st.integers(1, 70),
    k=st.sampled_from([1, 10, 300]),
    shape=st.sampled_from(list(SHAPES)),
    metric=st.sampled_from(METRICS),
    step_work=st.sampled_from([2**22, 2**35]),
)
def test_plain_leave_one_out_equals_brute_force(path, seed, count, dim, k, shape, metric, step_work):
    rng = np.random.default_rng(seed)
    rows = SHAPES[shape](rng, rng.normal(size=(count, dim))).astype(np.float32)
    matrix = base(rows, rows, metric)
    np.fill_diagonal(matrix, np.nan)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiled, "_STEP_WORK", step_work)
        best = search(rows, None, metric, min(k, count - 1), path)
    assert_nearest(best.items, best.scores, matrix, rtol=1e-6, atol=1e-18 * (metric == "cosine"))


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_leave_one_out_ties_do_not_depend_on_the_threads(threads):
    rows = np.random.default_rng(0).integers(3, size=(5000, 6)).astype(np.float32)
    with threadpool_limits(threads):
        mirrored = hn.knn(rows, k=12, metric="euclidean", device="cpu").indices
    assert (mirrored == search(rows, None, "euclidean", 12, "direct").items).all()


def test_the_gpu_code_merges_shards_and_settles_most_queries_at_once(monkeypatch):
    monkeypatch.setattr(gpu, "SHARD", 2**17)
    asked, candidates = [], gpu._Shard.candidates
    monkeypatch.setattr(
        gpu._Shard,
        "candidates",
        lambda self, queries, depth: asked.append(len(queries)) or candidates(self, queries, depth),
    )
    rows = np.random.default_rng(0).normal(size=(4000, 96)).astype(np.float32) + 5
    assert (
        search(rows, None, "euclidean", 10, "gpu").items == search(rows, None, "euclidean", 10, "direct").items
    ).all()
    assert 3 * 4000 <= sum(asked) < 3 * 4100


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("reduction", [None, "csls", "nicdm"])
def test_cuda_equals_the_processor_even_with_tf32(reduction, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    on_cpu, on_cuda = (
        hn.knn(curved(30_000) + 100, metric="euclidean", reduction=reduction, device=each) for each in ("cpu", "cuda")
    )
    assert (on_cpu.indices == on_cuda.indices).all()


def test_a_memory_mapped_gallery_needs_less_than_half_its_size(tmp_path):
    np.save(tmp_path / "gallery.npy", np.random.default_rng(0).standard_normal((200_000, 384), dtype=np.float32))
    gallery = np.load(tmp_path / "gallery.npy", mmap_mode="r")
    for path in ("float32", None):
        search(
            gallery[:2000], gallery[:100], "cosine", 10, "int8" if path is None and tiled.INSTRUCTIONS else "float32"
        )
        tracemalloc.start()
        with threadpool_limits(2):
            best = search(gallery, gallery[:100], "cosine", 10, path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < gallery.nbytes / 2 and (best.items[:, 0] == np.arange(100)).all()


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_a_long_search_shows_progress_and_stops_on_ctrl_c(monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    script = """
import signal, numpy as np, hubnotes as hn
signal.signal(signal.SIGINT, signal.default_int_handler)
hn.knn(np.random.default_rng(0).standard_normal((1_500_000, 32), dtype="f"), device="cpu")
"""
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as process:
        try:
            shown = b""
            while b"searching" not in shown and process.poll() is None:
                shown += process.stderr.read1()
            time.sleep(0.5)
            process.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in process.communicate(timeout=120)[1]
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("metric", "reduction"),
    [
        *((metric, None) for metric in METRICS),
        ("euclidean", "nicdm"),
        ("dot", "csls"),
        *(("cosine", name) for name in ("csls", "whitening", "local_scaling", "inverted_softmax")),
    ],
)
def test_the_reported_recall_is_the_true_one(metric, reduction):
    gallery, queries = np.split(curved(14_500), [12_000])
    exact, rough = (
        hn.knn(gallery, queries, metric=metric, reduction=reduction, approximate=each) for each in (False, 0.85)
    )
    recall = (rough.indices[:, :, None] == exact.indices[:, None]).any(axis=2).mean()
    assert exact.recall is None and recall > 0.8 and rough.recall == pytest.approx(recall, abs=0.03)
    assert recall < 1 or metric == "dot"


def test_approximate_leave_one_out_has_exact_distances_and_survives_saving(tmp_path):
    rows = curved(12_000)
    hn.Index(rows, metric="euclidean", approximate=0.8).save(tmp_path / "index.npz")
    index = hn.Index.load(tmp_path / "index.npz")
    found = index.search()
    assert found.recall < 1 and (found.indices != np.arange(12_000)[:, None]).all()
    np.testing.assert_allclose(found.distances, np.linalg.norm(rows[found.indices] - rows[:, None], axis=2), rtol=1e-5)
    assert index.search(rows[:5]).recall == 1


def test_data_without_structure_is_searched_exactly():
    rows = np.random.default_rng(0).normal(size=(10_000, 100))
    found = hn.knn(rows, approximate=True)
    assert found.recall == 1 and (found.indices == hn.knn(rows).indices).all()


@pytest.mark.parametrize(
    ("gallery", "options", "message"),
    [
        (np.eye(20), {"approximate": 95}, "at most 1"),
        (np.eye(20), {"approximate": True, "reduction": "mutual_proximity"}, "cannot be searched approximately"),
        (sp.eye_array(20), {"approximate": True}, "dense vectors only"),
        (np.eye(20), {"approximate": True, "scheduler": "unused"}, "one machine"),
        (np.eye(20), {"device": "gpu"}, "'cpu', 'cuda'"),
        (np.eye(20), {"scheduler": True}, "an address"),
    ],
)
def test_bad_back_end_settings(gallery, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        hn.knn(gallery, **options)


def test_intervals_from_samples_cover_the_skewness_of_all():
    found = hn.knn(np.random.default_rng(0).normal(size=(10_000, 40)), metric="euclidean")
    truth, rng = hn.hubness(found).skewness, np.random.default_rng(1)
    samples = (
        hn.Neighbors(found.indices[rng.choice(10_000, 1500, replace=False)], n_gallery=10_000) for _ in range(100)
    )
    estimate, low, high = np.array([hn.estimate_hubness(each, n_queries=10_000).loc["skewness"] for each in samples]).T
    assert ((low < truth) & (truth < high)).mean() >= 0.9 and np.median(high - low) < truth
    assert estimate.mean() == pytest.approx(truth, rel=0.05)


def test_intervals_from_samples_cover_the_share_of_the_hubs_that_they_found():
    found = hn.knn(np.random.default_rng(0).normal(size=(10_000, 40)), metric="euclidean")
    counts, rng, covered = hn.hubness(found).counts, np.random.default_rng(1), []
    for _ in range(100):
        sample = hn.Neighbors(found.indices[rng.choice(10_000, 1500, replace=False)], n_gallery=10_000)
        _, low, high = hn.estimate_hubness(sample, n_queries=10_000).loc["hub_share"]
        covered.append(low < counts[hn.hubness(sample).hub_rows].sum() / counts.sum() < high < low + 0.05)
    assert np.mean(covered) >= 0.9


@pytest.mark.parametrize("own_queries", [False, True])
def test_a_sampled_audit_keeps_ids_and_labels_in_line(own_queries):
    rng = np.random.default_rng(0)
    labels = rng.integers(5, size=3000)
    rows, ids = rng.normal(size=(3000, 30)) + 9 * np.eye(30)[labels], [f"item {number}" for number in range(3000)]
    queries = {"queries": rows[::-1] + 0.1, "query_labels": labels[::-1], "query_ids": ids[::-1]} if own_queries else {}
    report = hn.audit(rows, metric="dot", ids=ids, labels=labels, max_queries=500, reductions=["csls"], **queries)
    assert (
        report.hubness.n_queries == 500 and report.summary["accuracy"].min() > 0.99 and report.summary["kept"][0] == 1
    )
    captured = report.captured(report.hubs["id"][0])
    assert (captured["label"] == labels[[int(each.split()[1]) for each in captured["id"]]]).all()
    assert "500 of 3,000 queries" in str(report) and "500 of 3,000" in report._repr_html_() and report.explore().view()
    assert json.loads(report.to_json())["estimates"][0]["measure"] == "skewness"


def test_an_approximate_audit_reports_its_recall():
    report = hn.audit(curved(12_000), approximate=0.8, reductions=list(REDUCTIONS)[:1], sample_size=200)
    assert 0.75 < json.loads(report.to_json())["recall"] < 1 and "measured recall" in " ".join(report.findings)
