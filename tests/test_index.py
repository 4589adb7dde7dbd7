import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.cluster import DBSCAN
from sklearn.manifold import TSNE
from sklearn.neighbors import KNeighborsTransformer
from sklearn.pipeline import make_pipeline

import hubnotes as hn
from hubnotes.hubs.catalogue import REDUCTIONS

ROWS = np.random.default_rng(0).normal(size=(120, 8))


@pytest.mark.parametrize("reduction", [None, "whitening", "nicdm"])
def test_after_adding_and_removing_it_equals_a_new_index(reduction):
    index = hn.Index(ROWS[:80], reduction=reduction)
    index.remove([3, 79])
    index.add(ROWS[80:])
    kept = np.setdiff1d(np.arange(120), [3, 79])
    found, expected = index.search(ROWS), hn.knn(ROWS[kept], ROWS, reduction=reduction)
    assert (found.ids == kept[expected.indices]).all() and (found.distances == expected.distances).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda index: index.add(ROWS[:1]), "need ids too"),
        (lambda index: index.add(ROWS[:1], ids=["a"]), "'a' is already"),
        (lambda index: index.add(ROWS[:2], ids=["x", "x"]), "more than once"),
        (lambda index: index.add(ROWS[:1], ids=[7]), "texts in both"),
        (lambda index: index.add(np.zeros((1, 8)), ids=["x"]), "vectors row 0 is a zero vector"),
        (lambda index: index.remove(["a", "x"]), "'x' is not in the index"),
        (lambda index: index.remove(list("abc")), "all 3 rows"),
    ],
)
def test_a_refused_change_leaves_the_index_whole(change, message):
    index = hn.Index(ROWS[:3], ids=list("abc"))
    with pytest.raises((ValueError, TypeError), match=message):
        change(index)
    assert index.search(ROWS[:3], k=1).ids.ravel().tolist() == list("abc")


def test_a_loaded_index_keeps_its_settings_and_bank_for_later_changes(tmp_path):
    index = hn.Index(ROWS[:50], metric="euclidean", reduction=hn.NNN(k=3, alpha=0.4), bank=ROWS[100:])
    index.remove(49)
    index.save(tmp_path / "index")
    loaded = hn.Index.load(tmp_path / "index")
    for each in (index, loaded):
        each.add(ROWS[50:60])
    assert loaded.ids.tolist() == [*range(49), *range(50, 60)]
    assert (loaded.search(ROWS).distances == index.search(ROWS).distances).all()


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_format_1_still_opens(reduction):
    """These files were saved by the first release, and must never be written again."""
    folder = Path(__file__).parent / "stored"
    expected = json.loads((folder / "index-1.json").read_text())
    found = hn.Index.load(folder / f"index-1-{reduction}.npz").search(expected["queries"], k=3)
    assert found.ids.tolist() == expected[reduction]["ids"]
    np.testing.assert_allclose(found.distances, expected[reduction]["distances"], atol=1e-9)


def test_foreign_damaged_and_newer_files_are_refused(tmp_path):
    hn.Index(ROWS).save(good := tmp_path / "good")
    (tmp_path / "cut").write_bytes(good.read_bytes()[:500])
    np.savez(tmp_path / "foreign.npz", rows=ROWS)
    np.savez(tmp_path / "newer.npz", header=json.dumps({"format": "hubnotes index", "version": 2}))
    for name, message in {"cut": "damaged", "foreign.npz": "not a hubnotes index", "newer.npz": "Upgrade"}.items():
        with pytest.raises(ValueError, match=message):
            hn.Index.load(tmp_path / name)


@pytest.mark.parametrize("mode", ["distance", "connectivity"])
def test_the_plain_graph_equals_scikit_learns(mode):
    ours, theirs = (
        hn.NeighborsTransformer(5, metric="euclidean", mode=mode),
        KNeighborsTransformer(n_neighbors=5, mode=mode),
    )
    np.testing.assert_allclose(ours.fit_transform(ROWS).toarray(), theirs.fit_transform(ROWS).toarray(), atol=1e-6)
    np.testing.assert_allclose(ours.transform(ROWS + 1).toarray(), theirs.transform(ROWS + 1).toarray(), atol=1e-6)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_the_reduced_graph_is_sorted_and_never_negative(reduction):
    transformer = hn.NeighborsTransformer(6, reduction=reduction)
    own, new = transformer.fit_transform(ROWS), transformer.transform(ROWS[:9] + 0.01)
    assert (own.indices.reshape(120, 7)[:, 1:] == hn.knn(ROWS, k=6, reduction=reduction).indices).all()
    for graph in (own, new):
        assert graph.data.min() >= 0 and (np.diff(graph.data.reshape(-1, 7)) >= 0).all()


def test_the_graph_feeds_tsne_and_clustering():
    blobs = ROWS + np.repeat(20 * np.eye(8)[:2], 60, axis=0)
    graph = hn.NeighborsTransformer(20, reduction="csls")
    tsne = TSNE(metric="precomputed", init="random", perplexity=5, max_iter=300, random_state=0)
    assert make_pipeline(graph, tsne).fit_transform(blobs).shape == (120, 2)
    assert make_pipeline(graph, DBSCAN(1.0, metric="precomputed")).fit_predict(blobs).tolist() == [0] * 60 + [1] * 60
