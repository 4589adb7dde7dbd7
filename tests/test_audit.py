import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from PIL import Image

import hubnotes as hn
from hubnotes.cli.main import main
from hubnotes.hubs.space import Space
from hubnotes.report.files import audit_files

FEW = ["centering", "csls", "nicdm"]


def wild_norms(count=900, seed=0):
    rng = np.random.default_rng(seed)
    subclasses = rng.integers(8, size=count)
    vectors = (rng.normal(size=(8, 24))[subclasses] + 1.5 * rng.normal(size=(count, 24)) + 1) * rng.lognormal(
        0, 0.6, (count, 1)
    )
    return vectors, subclasses // 4, subclasses


def test_it_finds_the_cause_and_its_line_of_code_works_on_new_queries():
    vectors, labels, subclasses = wild_norms(1500)
    gallery, queries, new = vectors[:700], vectors[700:1200], vectors[1200:]
    report = hn.audit(
        gallery,
        queries,
        metric="dot",
        labels=labels[:700],
        query_labels=labels[700:1200],
        subclasses=subclasses[:700],
        query_subclasses=subclasses[700:1200],
    )
    assert report.severity == "severe" and report.causes.index[0] == "large norm"
    assert "Real queries" not in str(report)
    top = report.hubs.iloc[0]
    assert (
        report.captured(top["id"])["id"].tolist()
        == np.flatnonzero((hn.knn(gallery, queries, metric="dot").indices == top["id"]).any(axis=1)).tolist()
    )
    exec(report.recommendation.code, names := {"hn": hn, "gallery": gallery, "queries": queries})
    before, after = hn.knn(gallery, new, metric="dot"), names["index"].search(new)
    ist = [hn.identical_subclass_test(found, subclasses[:700], subclasses[1200:]) for found in (before, after)]
    assert ist[1] > ist[0] + 0.2


@pytest.mark.parametrize("seed", range(5))
def test_it_recommends_nothing_where_there_is_only_noise(seed):
    rng = np.random.default_rng(seed)
    report = hn.audit(rng.normal(size=(600, 3)), labels=rng.integers(3, size=600))
    assert report.recommendation is None and report.severity == "none"
    assert "Real queries may find other hubs" in " ".join(report.findings)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "dot"])
def test_a_fix_that_lowers_quality_is_never_recommended(metric):
    vectors, labels, subclasses = wild_norms()
    summary = hn.audit(vectors, metric=metric, labels=labels, subclasses=subclasses).summary
    lowers = (summary[["accuracy", "explained"]] < summary[["accuracy", "explained"]].iloc[0] - 0.02).any(axis=1)
    assert (lowers.any() or metric == "dot") and not (lowers & summary["recommended"]).any()


@pytest.mark.parametrize("with_queries", [True, False])
def test_no_judged_query_is_in_a_bank(with_queries, monkeypatch):
    vectors, banks, judged = wild_norms()[0], [], []
    sample, search = Space.bank_sample, hn.CSLS.search
    monkeypatch.setattr(Space, "bank_sample", lambda *args: banks.append(sample(*args)) or banks[-1])
    monkeypatch.setattr(hn.CSLS, "search", lambda *args: judged.append(args[3]) or search(*args))
    hn.audit(*(np.split(vectors, 2) if with_queries else [vectors]), reductions=["csls"])
    assert len(banks) == (3 if with_queries else 1)
    for (bank, _), asked in zip(banks, judged, strict=True):
        assert not set(bank.vectors[:, 0]) & set(asked.vectors[:, 0])


def test_recall_and_mrr_by_the_users_ids():
    gallery = np.arange(10.0)[:, None]
    options = {"metric": "euclidean", "k": 3, "ids": list("abcdefghij"), "reductions": []}
    for relevant in ([["b", "j"], "j", []], {0: {"b", "j"}, 1: "j"}):
        row = hn.audit(gallery, [[0.0], [9], [5]], relevant=relevant, **options).summary.iloc[0]
        assert (row["recall"], row["mrr"]) == (0.75, 0.75)


def test_copies_and_zero_vectors_are_reported():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(400, 4))
    vectors[100:200], vectors[:3] = vectors[100], 0
    for form in (vectors, sp.csr_array(vectors)):
        report = hn.audit(form, reductions=FEW)
        assert report.hubs.empty  # the copies share their slots
        assert "largest group has 100" in str(report.findings) and "Zero vectors among the gallery rows: 3" in str(
            report.findings
        )
    report = hn.audit(vectors, vectors[100] + 0.01 * rng.normal(size=(400, 4)), reductions=[])
    assert report.causes.index[0] == "copies" and set(report.hubs["id"]) <= set(range(100, 200))
    vectors = np.vstack([np.zeros((1, 80)), rng.normal(size=(300, 80))])
    report = hn.audit(vectors, metric="euclidean", reductions=FEW)
    assert report.hubs[["id", "cause"]].iloc[0].tolist() == [0, "zero vector"] and "cosine" in report.skipped


def test_the_page_is_self_contained_and_text_stays_text(tmp_path):
    vectors, labels, _ = wild_norms(300)
    markup = "<script>alert(1)</script> $x^$ {{ 7 * 7 }}"
    names = [f"{markup}{row}" for row in range(300)]
    hn.audit(
        vectors, metric="dot", items=names, ids=names, labels=[f"<i>{each}" for each in labels], reductions=FEW
    ).save(tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text()
    assert "&lt;script&gt;alert(1)&lt;/script&gt; $x^$ {{ 7 * 7 }}" in page
    assert "<script" not in page and "<i>" not in page and "://" not in page
    assert page.count('src="data:image/png') == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [1, 2]}, "labels has 2 entries.*30"),
        ({"items": ["a"]}, "each of the 30 rows"),
        ({"ids": [1] * 30}, "more than once"),
        ({"query_labels": [1] * 30}, "no use without queries"),
        ({"queries": np.eye(30), "labels": [1] * 30}, "needs both labels and query_labels"),
        ({"relevant": [99] * 30}, "names 99"),
        ({"k": 30}, "k is 30"),
        ({"reductions": ["cls"]}, "Did you mean"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        hn.audit(np.eye(30), **options)


def test_the_command_prints_only_json_the_same_each_time_and_can_fail_a_build(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("vectors.npy", wild_norms(300)[0])
    runs = [
        (main(["audit", "vectors.npy", "--metric", "dot", "--json", "--max-hub-share", limit]), capsys.readouterr())
        for limit in ("1", "0.1")
    ]
    assert [status for status, _ in runs] == [0, 1] and runs[0][1].out == runs[1][1].out
    assert json.loads(runs[0][1].out)["hubness"]["hub_share"] > 0.1 and "is above 0.1" in runs[1][1].err
    assert main(["audit", "vectors.npy", "--out", "vectors.npy"]) == main(["audit", "missing.npy"]) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["vectors.npy"]


def test_the_queries_columns_may_come_in_another_order(tmp_path):
    table = pd.DataFrame(wild_norms(60)[0][:, :3], columns=["height", "width", "depth"])
    table.to_csv(tmp_path / "gallery.csv")
    table[["depth", "height", "width"]].to_parquet(tmp_path / "queries.parquet")
    report = audit_files(tmp_path / "gallery.csv", tmp_path / "queries.parquet", k=1)
    assert report.neighbors.indices.ravel().tolist() == list(range(60))


def test_repeated_ids_are_an_error_only_if_they_were_asked_for(tmp_path):
    pd.DataFrame(wild_norms(60)[0]).assign(doc_id=np.arange(60) // 3).to_csv(tmp_path / "chunks.csv")
    assert audit_files(tmp_path / "chunks.csv").gallery.vectors.shape == (60, 24)
    with pytest.raises(ValueError, match="more than once"):
        audit_files(tmp_path / "chunks.csv", id_column="doc_id")


def test_a_missing_label_in_an_npz_is_named_and_not_made_a_class(tmp_path):
    np.savez(tmp_path / "a.npz", vectors=wild_norms(30)[0], labels=[0, np.nan, *[1] * 28])
    with pytest.raises(ValueError, match="label row 1 is missing"):
        audit_files(tmp_path / "a.npz")


def test_labels_saved_as_floats_match_the_same_integers(tmp_path):
    vectors, labels, _ = wild_norms(30)
    np.savez(tmp_path / "gallery.npz", vectors=vectors, labels=labels)
    np.savez(tmp_path / "queries.npz", vectors=vectors, labels=labels.astype(float))
    assert audit_files(tmp_path / "gallery.npz", tmp_path / "queries.npz", k=1).summary["accuracy"][0] == 1


def test_a_large_sparse_gallery_is_never_made_dense():
    report = hn.audit(sp.random_array((200, 100_000), density=0.002, rng=0), reductions=["whitening", "csls"])
    assert list(report.skipped) == ["cosine + whitening"] and "cosine + csls" in report.summary["fix"].tolist()


@pytest.mark.model("sentence-transformers/all-MiniLM-L6-v2")
def test_the_command_embeds_texts_and_reads_the_queries_relevant_ids(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    news = hn.load_dataset("news_sample")
    pd.DataFrame({"id": range(100, 244), "story": news.items, "topic": news.classes}).to_csv("news.csv", index=False)
    pd.DataFrame({"story": news.items[:30], "topic": "SPORT", "relevant": range(100, 130)}).to_parquet(
        "queries.parquet"
    )
    model = ["--text-column", "story", "--model", "sentence-transformers/all-MiniLM-L6-v2"]
    assert main(["audit", "news.csv", "--queries", "queries.parquet", "--label-column", "topic", *model, "--json"]) == 0
    as_it_is = json.loads(capsys.readouterr().out)["summary"][0]
    assert as_it_is["mrr"] == 1 and as_it_is["accuracy"] > 0.9


@pytest.mark.model("timm/resnet18.tv_in1k")
def test_the_command_embeds_a_folder_of_pictures(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(12):
        (folder := tmp_path / "photos" / ("red", "blue")[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (30 + number, 30), folder.name).save(folder / f"{number}.png")
    assert main(["audit", "photos", "-k", "2"]) == 0
    assert "12 gallery rows have exact copies" in capsys.readouterr().out and (tmp_path / "photos-audit.html").exists()
