import json
import uuid
import zipfile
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
    np.savez(tmp_path / "newer.npz", header=json.dumps({"format": "hubnotes index", "version": 99}))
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


def test_umap_learn_takes_the_graph_and_sees_the_reduced_neighbours():
    from umap import UMAP

    blobs = ROWS + np.repeat(20 * np.eye(8)[:2], 60, axis=0)
    graph = hn.NeighborsTransformer(15, reduction="nnn", mode="umap").fit_transform(blobs)
    fitted = UMAP(n_neighbors=15, metric="precomputed", n_epochs=30, random_state=0).fit(graph)
    assert (fitted._knn_indices[:, 1:] == hn.knn(blobs, k=14, reduction="nnn").indices).all()
    assert hn.identical_subclass_test(hn.knn(fitted.embedding_, metric="euclidean"), np.arange(120) // 60) == 1


@pytest.mark.parametrize("form", [list, np.array])
@pytest.mark.parametrize("added", [7, -7])
def test_64_bit_ids_stay_exact(form, added, tmp_path):
    ids = np.random.default_rng(0).integers(2**64, size=119, dtype=np.uint64)
    index = hn.Index(ROWS[:119], ids=ids if form is np.array else ids.tolist())
    index.add(ROWS[119:], ids=[added])
    index.save(tmp_path / "index")
    assert hn.Index.load(tmp_path / "index").search(ROWS, k=1).ids.ravel().tolist() == [*ids.tolist(), added]


def test_ids_that_went_through_a_float_are_restored_or_refused():
    assert hn.Index(ROWS[:2], ids=np.array([101.0, 102.0])).ids.dtype == np.int64
    with pytest.raises(ValueError, match="lost digits"):
        hn.Index(ROWS[:2], ids=[1.0, 2.0**60])


def test_removing_by_a_uuid_or_a_set():
    ids = [uuid.UUID(int=number) for number in range(5)]
    index = hn.Index(ROWS[:5], ids=ids)
    index.remove(ids[3])
    index.remove({ids[0], ids[1]})
    assert index.ids.tolist() == [str(ids[2]), str(ids[4])]
    with pytest.raises(TypeError, match="texts in both"):
        hn.Index(ROWS).remove("3")


def test_one_long_id_widens_no_other(tmp_path):
    hn.Index(np.ones((5000, 1)), ids=[*map(str, range(4999)), "x" * 2000]).save(tmp_path / "index")
    assert (tmp_path / "index").stat().st_size < 100_000


@pytest.mark.parametrize("version", [1, 2])
def test_an_index_that_lacks_an_array_is_refused(version, tmp_path):
    hn.Index(ROWS, reduction="csls").save(tmp_path / "index")
    whole = Path(__file__).parent / "stored/index-1-csls.npz" if version == 1 else tmp_path / "index"
    with zipfile.ZipFile(whole) as source:
        for lost in ("state_offset.npy" if version == 1 else "state0_offset.npy", "ids.npy", "gallery.npy"):
            with zipfile.ZipFile(tmp_path / "damaged", "w") as damaged:
                for name in set(source.namelist()) - {lost}:
                    damaged.writestr(name, source.read(name))
            with pytest.raises(ValueError, match="damaged"):
                hn.Index.load(tmp_path / "damaged")
