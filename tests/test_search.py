"""Every search path equals a float64 brute force, on any data."""

import os
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import METRICS, assert_nearest, distances
from threadpoolctl import threadpool_limits

import hubnotes as hn
from hubnotes.search.exact import ExactSearch
from hubnotes.search.int8 import INSTRUCTIONS
from hubnotes.search.score import Rows, Score
from hubnotes.search.tiled import TiledSearch

TILED = ["float32", pytest.param("int8", marks=pytest.mark.skipif(not INSTRUCTIONS, reason="no fast int8"))]
PATHS = ["direct", "small", "cells", "gpu", *TILED]  # without CUDA, the GPU's code runs on the processor

SHAPES = {
    "normal": lambda rng, x: x,
    "offset": lambda rng, x: x + 10_000,
    "wild norms": lambda rng, x: x * 10.0 ** rng.uniform(-15, 15, (len(x), 1)),
    "one outlier": lambda rng, x: np.vstack([x[:1] * 1e30, x[1:]]),
    "tiny": lambda rng, x: x * 1e-30,
    "huge": lambda rng, x: x * 1e30,
    "copies": lambda rng, x: x[rng.integers(5, size=len(x))],
    "tight clusters": lambda rng, x: 100 * x[rng.integers(3, size=len(x))] + 1e-3 * x,
    "loose clusters": lambda rng, x: 10 * x[rng.integers(3, size=len(x))] + x,
    "one loud dimension": lambda rng, x: x * np.r_[1e4, np.ones(x.shape[1] - 1)],
    "signs": lambda rng, x: np.sign(x),
    "one line": lambda rng, x: x[:, :1] * np.ones(x.shape[1]),  # the largest sums that the int8 kernel can meet
    "heavy tails": lambda rng, x: x / rng.normal(size=x.shape),
}


def search(gallery, queries, metric, k, path, **score):
    rows = Rows.of(gallery, metric, "gallery")
    searcher = ExactSearch(rows, Score.of(metric, len(rows), **score), path=path)
    if queries is None:
        return searcher.lists(rows, [k], np.arange(len(rows)))[0]
    return searcher.lists(Rows.of(queries, metric, "queries"), [k], np.full(len(queries), -1))[0]


def base(queries, gallery, metric):
    return distances(queries, gallery, metric) ** (2 if metric == "euclidean" else 1)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("shape", SHAPES)
def test_equals_brute_force(shape, metric, path):
    rng = np.random.default_rng(0)
    rows = SHAPES[shape](rng, rng.normal(size=(2540, 150))).astype(np.float32)
    best = search(rows[:2500], rows[2500:], metric, 10, path)
    assert_nearest(
        best.items, best.scores, base(rows[2500:], rows[:2500], metric), rtol=1e-8, atol=1e-28 * (metric == "cosine")
    )


@pytest.mark.parametrize("path", PATHS)
@given(
    seed=st.integers(0, 2**16),
    count=st.integers(5, 700),
    dim=st.integers(1, 140),
    k=st.integers(1, 40),
    shape=st.sampled_from(list(SHAPES)),
    metric=st.sampled_from(METRICS),
    spread=st.sampled_from([0, 0.3, 10]),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_leave_one_out_with_any_scale_and_offset(path, seed, count, dim, k, shape, metric, spread, dtype):
    rng = np.random.default_rng(seed)
    rows = SHAPES[shape](rng, rng.normal(size=(count, dim))).astype(dtype)
    plain = base(rows, rows, metric)
    size = np.median(np.abs(plain))
    scale, offset = 10 ** rng.uniform(-spread, spread, count), rng.normal(size=count) * size * spread
    matrix = plain * scale + offset
    np.fill_diagonal(matrix, np.nan)
    best = search(rows, None, metric, min(k, count - 1), path, scale=scale, offset=offset)
    assert_nearest(best.items, best.scores, matrix, rtol=1e-6, atol=1e-18 * (metric == "cosine"))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("metric", ["euclidean", "dot"])
def test_ties_go_to_the_lower_index(metric, path):
    rows = np.random.default_rng(0).integers(3, size=(3000, 6)).astype(np.float32)
    expected = np.argsort(distances(rows[:50], rows, metric), axis=1, kind="stable")[:, :25]
    assert (search(rows, rows[:50], metric, 25, path).items == expected).all()


@pytest.mark.parametrize("path", PATHS)
def test_parallel_vectors_tie_under_the_cosine(path):
    gallery = np.arange(1.0, 30)[:, None] * [1, 2, 3]
    best = search(gallery, np.array([[7.0, 14, 21], [1, 0, 0], [-2, 1, 0]]), "cosine", 29, path)
    assert (best.items == np.arange(29)).all()
    assert (best.scores[0] == 0).all() and (best.scores[2] == 1).all()


@pytest.mark.parametrize("path", PATHS)
def test_small_cases(path):
    assert search(np.array([[1.0, 5], [1, 5], [7, 3]]), None, "euclidean", 1, path).items.tolist() == [[1], [0], [0]]
    assert search(np.eye(2), np.zeros((1, 2)), "euclidean", 2, path).items.tolist() == [[0, 1]]
    assert search(np.zeros((300, 3)), None, "dot", 2, path).items[:3].tolist() == [[1, 2], [0, 2], [0, 1]]


@pytest.mark.parametrize("shape", ["normal", "offset", "loose clusters", "one outlier"])
def test_the_bound_spares_most_items(shape):
    rng = np.random.default_rng(0)
    rows = Rows.of(SHAPES[shape](rng, rng.normal(size=(20_000, 64))), "euclidean", "rows")
    tiled = TiledSearch(rows, [Score.of("euclidean", 20_000)], int8=bool(INSTRUCTIONS))
    tiled.search(rows.subset(slice(1, 51)), [10], np.arange(1, 51))
    assert tiled.rescored / 50 < 1000


@pytest.mark.parametrize(
    ("spread", "n_queries", "path"), [(0.01, 100, "float32"), (0.01, 500, "cells"), (1e-5, 500, "cells")]
)
def test_tight_clusters_move_to_a_path_whose_bound_bites(spread, n_queries, path, monkeypatch):
    monkeypatch.setattr(ExactSearch, "_kernels_loaded", True)
    rng = np.random.default_rng(0)
    rows = np.repeat(rng.normal(size=(2, 32)), 4000, axis=0) + spread * rng.normal(size=(8000, 32))
    gallery = Rows.of(rows, "euclidean", "rows")
    searcher = ExactSearch(gallery, Score.of("euclidean", 8000))
    for _ in range(2):
        (best,) = searcher.lists(gallery.subset(slice(n_queries)), [3], np.full(n_queries, -1))
        assert_nearest(best.items, best.scores, base(rows[:n_queries], rows, "euclidean"))
    assert list(searcher._coded) == [path] and path not in searcher._defeated
    assert not pickle.loads(pickle.dumps(searcher))._coded


FORMS = {
    "float16": lambda x, _: x.astype(np.float16),
    "int64": lambda x, _: x.astype(np.int64),
    "uint8": lambda x, _: x.astype(np.uint8),
    "big-endian": lambda x, _: x.astype(">f4"),
    "list": lambda x, _: x.tolist(),
    "strided": lambda x, _: np.repeat(x, 2, axis=1)[:, ::2],
    "fortran": lambda x, _: np.asfortranarray(x),
    "memory map": lambda x, folder: (np.save(folder / "x.npy", x), np.load(folder / "x.npy", mmap_mode="r"))[1],
    "bfloat16": lambda x, _: torch.tensor(x, dtype=torch.bfloat16),
    "gradients": lambda x, _: torch.tensor(x, requires_grad=True),
    "frame": lambda x, _: pd.DataFrame(x).astype({0: "Int64"}),
    "column of vectors": lambda x, _: pd.Series(list(x)),
    "csr": lambda x, _: sp.csr_matrix(x),
    "coo": lambda x, _: sp.coo_array(x),
}


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_input_gives_the_same_and_is_unchanged(form, metric, tmp_path):
    rows = np.random.default_rng(0).integers(20, size=(1200, 12)).astype(np.float64)
    expected, given_rows = hn.knn(rows, rows, metric=metric), FORMS[form](rows.copy(), tmp_path)
    for found in (hn.knn(given_rows, rows, metric=metric), hn.knn(rows, given_rows, metric=metric)):
        assert (found.indices == expected.indices).all()
        np.testing.assert_allclose(found.distances, expected.distances, rtol=1e-10)
    assert (hn.knn(given_rows, rows, k=1, metric="euclidean").distances == 0).all()


@pytest.mark.parametrize("metric", METRICS)
def test_sparse_rows_over_several_tiles(metric):
    rows = sp.random_array((9000, 60), density=0.3, rng=0, format="csr")
    found = hn.knn(rows, rows[:300], k=5, metric=metric)
    assert_nearest(found.indices, found.distances, distances(rows[:300].toarray(), rows.toarray(), metric), atol=1e-12)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((np.eye(3), np.eye(3)), {"k": 6}, "k is 6.*only 3 rows"),
        ((np.eye(3),), {"k": 3}, "k is 3.*leaves 2"),
        ((np.empty((0, 4)),), {}, "0 rows.*at least 1"),
        ((np.eye(3), np.eye(4)), {"k": 1}, "4 dimensions.*has 3"),
        (([[1, 2], [np.nan, 1]],), {"k": 1}, "gallery row 1 contains NaN"),
        ((np.eye(2), [[1, 2], [1, np.inf]]), {"k": 1}, "queries row 1 contains an infinity"),
        ((sp.csr_array([[1, 0], [0, np.nan]]),), {"k": 1}, "gallery row 1 contains NaN"),
        (([[1, 2], [0, 0]],), {"k": 1}, "gallery row 1 is a zero vector"),
        ((np.eye(2), [[0, 0]]), {"k": 1}, "queries row 0 is a zero vector"),
        (([[1e200, 0], [1, 1]],), {"k": 1}, "row 0 has size"),
        ((np.eye(2), [1, 0]), {"k": 1}, r"pass \[vector\]"),
        (([[1, 2], [3]],), {}, "differ in length"),
        ((["a text"],), {}, "hubnotes.embed"),
        ((np.eye(2) * 1j,), {}, "real numbers"),
        ((np.eye(3),), {"k": 0}, "at least 1"),
        ((np.eye(3),), {"k": 1.5}, "whole number"),
        ((np.eye(3),), {"k": 1, "metric": "Cosine"}, "Did you mean 'cosine'"),
    ],
)
def test_bad_input_names_its_cause(arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        hn.knn(*arguments, **options)


def test_no_queries_give_no_rows():
    assert hn.knn(np.eye(3), np.empty((0, 3)), k=2).indices.shape == (0, 2)


@pytest.mark.parametrize("path", ["direct", *TILED])
def test_memory_does_not_grow_with_queries_times_gallery(path):
    rows = np.random.default_rng(0).normal(size=(12_000, 8)).astype(np.float32)
    search(rows[:300], None, "euclidean", 1, path)
    tracemalloc.start()
    with threadpool_limits(2):
        search(rows, None, "euclidean", 1, path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12_000**2  # a quarter of the float32 matrix


def test_a_small_search_loads_nothing_heavy():
    script = (
        "import sys, hubnotes as hn; assert 'numpy' not in sys.modules; import numpy as np;"
        "hn.hubness(hn.knn(np.random.default_rng(0).normal(size=(2000, 64))));"
        "print(*{'torch', 'numba', 'faiss', 'transformers', 'pandas'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_an_own_row_beyond_a_shard_is_never_written_to(tmp_path):
    script = """
import numpy as np
from hubnotes.search.score import Rows, Score
from hubnotes.search.small import SmallSearch
rows = Rows.of(np.eye(4), "cosine", "rows")
found = SmallSearch(rows).search(Score.of("cosine", 4), rows, 1, np.array([-9, 1, 4, 9]))
assert found.items[:, 0].tolist() == [0, 0, 2, 3]
"""
    checked = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | checked, check=True)
