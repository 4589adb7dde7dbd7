"""Qrels, runs and BEIR folders, against pytrec_eval."""

import json

import numpy as np
import pandas as pd
import pytest
import pytrec_eval
from search_worlds import paired

import hubnotes as hn
from hubnotes.cli.main import main

TINY = "google/bert_uncased_L-2_H-128_A-2"
DOCUMENTS, QUERIES = paired(150, 0)
IDS, QUERY_IDS = [f"d{n}" for n in range(150)], [f"q{n}" for n in range(150)]


def random_qrels(seed):
    """With grades of 0 and below, missing items, unjudged queries, and more relevant items than k."""
    rng, qrels = np.random.default_rng(seed), {"unknown": {"d1": 1}}
    for query in range(140):
        items = [query, *rng.choice(170, rng.choice([0, 2, 30]), replace=False)]
        qrels[f"q{query}"] = {f"d{item}": int(rng.integers(-1, 4)) for item in items}
    return qrels


def trec_eval(qrels, path, k):
    with path.open() as file:
        scores = pytrec_eval.RelevanceEvaluator(qrels, {f"ndcg_cut.{k}", f"recall.{k}", "recip_rank"}).evaluate(
            pytrec_eval.parse_run(file)
        )
    return pd.DataFrame(scores).mean(axis=1)[[f"ndcg_cut_{k}", f"recall_{k}", "recip_rank"]].tolist()


@pytest.mark.parametrize(("seed", "k"), [(0, 10), (1, 3), (2, 20)])
def test_the_measures_and_the_runs_equal_pytrec_evals(seed, k, tmp_path):
    qrels = random_qrels(seed)
    report = hn.audit(DOCUMENTS, QUERIES, ids=IDS, query_ids=QUERY_IDS, relevant=qrels, k=k, reductions=["alignment"])
    for fixed in (False, True):
        report.save_run(tmp_path / "run", fixed=fixed)
        row = report.summary.iloc[report.summary["recommended"].argmax() if fixed else 0]
        assert row[["ndcg", "recall", "mrr"]].tolist() == pytest.approx(trec_eval(qrels, tmp_path / "run", k))
    missing = sum(grade > 0 and item not in IDS for grades in qrels.values() for item, grade in grades.items())
    assert f"{missing} of " in str(report.findings) and "1 judged queries are not among" in str(report.findings)


def test_every_form_of_qrels_reads_the_same(tmp_path):
    qrels = random_qrels(0)
    table = pd.DataFrame([(query, 0, item, grade) for query in qrels for item, grade in qrels[query].items()])
    named = table.drop(columns=1).set_axis(["query-id", "corpus-id", "score"], axis=1)
    table.to_csv(tmp_path / "qrels", sep=" ", header=False, index=False)
    table.to_csv(tmp_path / "trec.txt", sep="\t", header=False, index=False, lineterminator="\r\n")
    table.set_axis(["qid", "iter", "docno", "rel"], axis=1).to_csv(tmp_path / "terrier.tsv", sep="\t", index=False)
    named.to_csv(tmp_path / "beir.tsv", sep="\t", index=False)
    named.to_csv(tmp_path / "bare.tsv", sep="\t", index=False, header=False)
    named.rename(columns=str.upper).to_csv(tmp_path / "excel.csv", sep=";", encoding="utf-8-sig")
    named.to_excel(tmp_path / "a.xlsx", index=False)
    named.to_parquet(tmp_path / "a.parquet")
    named.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    (tmp_path / "a.json").write_text(json.dumps(qrels))
    for path in tmp_path.iterdir():
        assert hn.read_qrels(path) == qrels, path.name


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("q1 0 d1 1\nq1 0 d2\nq2 0 d1 1\n", "line 2 is not in TREC's form"),
        ("q1 0 d1 1\nq1 0 d1 2\n", "a second grade"),
        ("query,item,grade\nq1,d1,high\n", "needs a query, an item and a number"),
        ("query,item,stars\nq1,d1,0\n", "no column of grades"),
    ],
)
def test_bad_qrels_name_their_cause(text, message, tmp_path):
    (tmp_path / "qrels.txt").write_text(text)
    with pytest.raises(ValueError, match=message):
        hn.read_qrels(tmp_path / "qrels.txt")


@pytest.mark.parametrize("noise", [0, 0.1])
def test_a_query_that_is_in_the_gallery_does_not_retrieve_itself(noise, tmp_path):
    own_rows = QUERIES + noise * np.random.default_rng(0).normal(size=QUERIES.shape)  # as under another prefix
    gallery = np.vstack([DOCUMENTS, own_rows])
    report = hn.audit(
        gallery, QUERIES, ids=IDS + QUERY_IDS, query_ids=QUERY_IDS, relevant=IDS, reductions=["nnn", "alignment"]
    )
    assert "150 queries are also in the gallery" in str(report.findings)
    for found in (report.neighbors, *report.tried.values()):
        assert not (found.indices == np.arange(150, 300)[:, None]).any()


def test_equal_ids_alone_hide_nothing():
    wanted = np.roll(np.arange(150), 1)
    for relevant, queries in ((range(150), DOCUMENTS), (wanted, QUERIES[wanted]), (None, DOCUMENTS + 0.01)):
        report = hn.audit(DOCUMENTS, queries, ids=range(150), query_ids=range(150), relevant=relevant, reductions=[])
        assert (report.neighbors.indices == hn.knn(DOCUMENTS, queries).indices).all()


@pytest.mark.model(TINY)
def test_a_beir_folder_is_embedded_once_and_its_fix_applies_to_texts(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "beir/qrels").mkdir(parents=True)
    words = [text.split() for text in hn.load_dataset("news_sample").items]
    titles, bodies = [" ".join(each[:3]) for each in words], [" ".join(each[3:]) for each in words]
    corpus = pd.DataFrame({"_id": IDS[:144], "title": titles, "text": ["", *bodies[1:]], "metadata": [{}] * 144})
    corpus.to_json("beir/corpus.jsonl", orient="records", lines=True)
    pd.DataFrame({"_id": QUERY_IDS[:144], "text": [" ".join(each[2:7]) for each in words]}).to_json(
        "beir/queries.jsonl", orient="records", lines=True
    )
    for split, rows in {"test": range(100), "train": range(100, 144)}.items():
        (tmp_path / f"beir/qrels/{split}.tsv").write_text(
            "query-id\tcorpus-id\tscore\n" + "".join(f"q{n}\td{n}\t1\n" for n in rows)
        )

    def audit(*words):
        assert main(["audit", *words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    first = audit("beir", "--model", TINY, "--save-vectors", "vectors", "--save-run", "run", "--save-fix", "fix.npz")
    assert (first["n_gallery"], first["n_judged"]) == (144, 100)
    assert first["summary"][0]["ndcg"] == pytest.approx(
        trec_eval({f"q{n}": {f"d{n}": 1} for n in range(100)}, tmp_path / "run", 10)[0], abs=1e-6
    )
    saved = np.stack(pd.read_parquet("vectors/gallery.parquet")["vector"])
    np.testing.assert_allclose(saved[1], hn.embed(TINY, [" ".join(words[1])])[0], atol=1e-4)

    monkeypatch.setattr("hubnotes.encoders.cache.embed", None)
    assert audit("beir", "--model", TINY)["summary"] == first["summary"]
    from_vectors = audit(
        "vectors/gallery.parquet", "--queries", "vectors/queries.parquet", "--qrels", "beir/qrels/test.tsv"
    )
    assert from_vectors["summary"] == first["summary"]
    assert main(["apply", "fix.npz", "beir/corpus.jsonl", "--embed", "--out", "fixed.npy"]) == 0
    np.testing.assert_allclose(np.load("fixed.npy"), hn.Fix.load("fix.npz").gallery_vectors(saved), atol=1e-6)
