"""A frozen fix: any rows, a file, drift, and the command."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from search_worlds import paired

import hubnotes as hn
from hubnotes.cli.main import main
from hubnotes.hubs.catalogue import BUILT_IN

OLD, BANK = paired(300, 0)
NEW, QUERIES = paired(100, 1)
WAYS = [
    (metric, name)
    for metric in ("cosine", "euclidean", "dot")
    for name in [None, *BUILT_IN, "whitening+nicdm"]
    if name != "mutual_proximity" and not (metric == "dot" and name and BUILT_IN[name.split("+")[-1]].needs_distance)
]


@pytest.mark.parametrize("bank", [None, BANK], ids=["gallery", "queries"])
@pytest.mark.parametrize(("metric", "reduction"), WAYS)
def test_a_fix_ranks_as_its_reduction_and_maps_each_row_alone(metric, reduction, bank, tmp_path):
    hn.fit_fix(OLD, metric=metric, reduction=reduction, bank=bank).save(tmp_path / "fix.npz")
    fix = hn.Fix.load(tmp_path / "fix.npz")
    expected = hn.knn(OLD, QUERIES, metric=metric, reduction=reduction, bank=bank).indices
    exported, asked = fix.gallery_vectors(OLD), fix.query_vectors(QUERIES)
    for by in ("dot", "cosine", "euclidean"):
        assert (hn.knn(exported, asked, metric=by).indices == expected).mean() > 0.99
    together = fix.gallery_vectors(np.vstack([NEW, OLD]))
    np.testing.assert_allclose(np.linalg.norm(together, axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(together[100:], exported, atol=1e-6)
    np.testing.assert_allclose(together[7:8], fix.gallery_vectors(NEW[7:8]), atol=1e-6)
    np.testing.assert_allclose(asked[3:4], fix.query_vectors(QUERIES[3:4]), atol=1e-6)


def test_the_alignment_is_its_formula():
    from scipy.linalg import fractional_matrix_power
    from sklearn.linear_model import Ridge
    from sklearn.preprocessing import normalize

    for count in (15, 300):  # fewer pairs than dimensions, and more
        old, bank = normalize(OLD[:count]), normalize(BANK[:count])
        settings = hn.Alignment(power=0.5, pull=2, charge=0.6, known_pairs=True, k=5)
        space = hn.audit(old, bank, relevant=range(count), reductions=[]).trial.space("cosine", query_bank=True)
        state = settings.fit(space)

        items, queries = normalize(old - old.mean(axis=0)), normalize(bank - bank.mean(axis=0))
        moment = (queries - items).T @ (queries - items)
        shrink = fractional_matrix_power(np.eye(24) + moment / np.trace(moment) * 24, -0.5)
        items, queries = normalize(items @ shrink), normalize(queries @ shrink)
        items = normalize(items + Ridge(count / 48, fit_intercept=False).fit(items, queries - items).predict(items))
        np.testing.assert_allclose(settings.transform(state, old), items, atol=1e-5)
        np.testing.assert_allclose(settings.transform_queries(state, bank), queries, atol=1e-5)
        np.testing.assert_allclose(state["offset"], 0.6 * np.sort(items @ queries.T)[:, -5:].mean(axis=1), atol=1e-5)


def test_the_file_does_not_grow_with_the_gallery(tmp_path):
    for count in (1000, 8000):
        hn.fit_fix(paired(count, 2)[0], reduction="alignment", bank=BANK).save(tmp_path / str(count))
    assert abs((tmp_path / "8000").stat().st_size - (tmp_path / "1000").stat().st_size) < 100


def test_an_index_on_a_fix_leaves_its_old_rows_and_can_be_saved(tmp_path):
    index = hn.Index(OLD, reduction=hn.fit_fix(OLD, reduction="alignment", bank=BANK))
    before = index.search(QUERIES, k=300).to_frame()
    index.add(NEW)
    index.save(tmp_path / "index.npz")
    after = hn.Index.load(tmp_path / "index.npz").search(QUERIES, k=400).to_frame()
    np.testing.assert_allclose(after[after["neighbor"] < 300]["distance"], before["distance"])


def test_a_fix_of_format_1_opens_and_maps_the_same():
    stored = Path(__file__).parent / "stored"
    fix, expected = hn.Fix.load(stored / "fix-1.npz"), np.load(stored / "fix-1-results.npz")
    np.testing.assert_allclose(fix.gallery_vectors(expected["documents"]), expected["gallery_vectors"], atol=1e-5)
    np.testing.assert_allclose(fix.query_vectors(expected["documents"]), expected["query_vectors"], atol=1e-5)
    assert fix.drift(expected["documents"]).needs_refit is False


def test_sparse_rows_give_the_vectors_of_dense_ones(tmp_path):
    old = np.where(OLD > 0, OLD, 0)
    hn.fit_fix(sp.csr_array(old), reduction="csls").save(tmp_path / "fix.npz")
    exported = hn.Fix.load(tmp_path / "fix.npz").gallery_vectors(sp.csr_array(old))
    np.testing.assert_allclose(exported, hn.fit_fix(old, reduction="csls").gallery_vectors(old), atol=1e-6)


@dataclass
class FarFromTheMean(hn.Reduction):
    def fit(self, space):
        return {"offset": -0.1 * np.linalg.norm(space.vectors - space.vectors.mean(axis=0), axis=1)}


class WithItsMean(FarFromTheMean):
    def fit(self, space):
        return super().fit(space) | {"mean": space.vectors.mean(axis=0)}

    def rate(self, state, space):
        return {"offset": -0.1 * np.linalg.norm(space.vectors - state["mean"], axis=1)}


def test_what_cannot_be_frozen_or_mapped_is_refused():
    with pytest.raises(ValueError, match="rates an item by the other items"):
        hn.fit_fix(OLD, reduction=FarFromTheMean())
    frozen = hn.fit_fix(OLD, reduction=WithItsMean())
    assert (
        hn.knn(OLD, QUERIES, reduction=frozen).indices == hn.knn(OLD, QUERIES, reduction=WithItsMean()).indices
    ).all()
    with pytest.raises(ValueError, match="cannot be exported"):
        hn.fit_fix(OLD, reduction="mutual_proximity")
    with pytest.raises(ValueError, match="Row 1 is far longer"):
        hn.fit_fix(OLD, metric="dot").gallery_vectors(NEW[:2] * [[1], [10]])
    with pytest.raises(ValueError, match="3 dimensions, but the fix takes 24"):
        frozen.query_vectors(np.eye(3))
    with pytest.raises(ValueError, match="needs relevant items"):
        hn.fit_fix(OLD, reduction=hn.Alignment(known_pairs=True), bank=BANK)


def test_drift_tells_new_rows_of_the_same_kind_from_others():
    fix = hn.fit_fix(OLD, reduction="alignment", bank=BANK)
    assert not any(fix.drift(paired(30, seed)[0]).needs_refit for seed in range(1, 50))
    assert fix.drift(QUERIES, queries=True).needs_refit is False and fix.drift(NEW[:5]).needs_refit is None
    squeezed = NEW * np.where(np.arange(24) < 6, 3, 0.3)
    assert (
        fix.drift(NEW + 0.6).needs_refit
        and fix.drift(squeezed).needs_refit
        and fix.drift(NEW, queries=True).needs_refit
    )


@pytest.mark.parametrize("suffix", [".parquet", ".npz", ".jsonl", ".npy"])
def test_the_commands_save_and_apply_the_fix_of_python(suffix, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"vector": list(OLD)}).to_parquet("old.parquet")
    pd.DataFrame({"vector": list(BANK), "relevant": range(300)}).to_parquet("queries.parquet")
    pd.DataFrame({"id": (ids := [f"d{n}" for n in range(100)]), "vector": list(NEW)}).to_parquet("new.parquet")
    assert main(["audit", "old.parquet", "--queries", "queries.parquet", "--save-fix", "fix.npz", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["gain"]["low"] > 0
    fix = hn.audit(OLD, BANK, relevant=range(300)).fix
    for flags, expected in (([], fix.gallery_vectors(NEW)), (["--queries"], fix.query_vectors(NEW))):
        assert main(["apply", "fix.npz", "new.parquet", "--out", f"out{suffix}", *flags]) == 0
        if suffix in (".npy", ".npz"):
            written = np.load(f"out{suffix}") if suffix == ".npy" else np.load("out.npz")["vectors"]
        else:
            table = pd.read_parquet("out.parquet") if suffix == ".parquet" else pd.read_json("out.jsonl", lines=True)
            assert table["id"].tolist() == ids
            written = np.stack(table["vector"])
        np.testing.assert_allclose(written, expected, atol=1e-6)
        assert ("Audit again" if flags else "still suits") in capsys.readouterr().out


def test_the_commands_overwrite_no_input_and_lose_no_row_in_silence(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("old.npy", np.vstack([OLD, np.zeros(24)]))
    hn.fit_fix(OLD).save("fix.npz")
    for words, message in [
        ("audit old.npy --save-fix old.npy", "overwrite the input"),
        ("audit old.npy --save-fix a --save-run a", "the same name"),
        ("apply fix.npz old.npy --out fix.npz", "overwrite the input"),
        ("apply fix.npz old.npy --out new.npy", "an .npy has no ids"),
        ("apply old.npy old.npy --out new.npz", "not a hubnotes fix"),
    ]:
        assert main(words.split()) == 2 and message in capsys.readouterr().err
    assert main(["apply", "fix.npz", "old.npy", "--out", "new.npz"]) == 0 and "id 300" in capsys.readouterr().out
