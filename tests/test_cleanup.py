"""Rows to delete or merge, and hubs in logs."""

import json

import numpy as np
import pandas as pd
import pytest
from search_worlds import ndcg

import hubnotes as hn
from hubnotes.cli.main import main

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.model(MINILM)
def test_boilerplate_near_copies_and_a_stuffed_page_are_found_and_removing_them_brings_the_gain(tmp_path):
    texts = list(hn.load_dataset("news_sample").items)
    queries = [f"Latest news report on {' '.join(text.split()[:3])}" for text in texts]
    boilerplate = ["Latest news report. Read the latest news report on our site."] * 25
    near = [f"{texts[5]} ({number})" for number in range(6)]
    stuffed = [
        "report on "
        + " ".join(sorted({word for text in texts for word in text.lower().split()[:3]})[::6])
        + " latest news"
    ]
    documents = [*texts, *boilerplate, *near, *stuffed]
    gallery, asked = hn.embed(MINILM, documents), hn.embed(MINILM, queries)
    report = hn.audit(gallery, asked, items=documents, relevant=range(144), reductions=["csls"])
    listed = {tuple(row["ids"]): row for row in report.cleanup.to_dict("records")}
    assert listed[tuple(range(144, 169))]["action"] == listed[175,]["action"] == "delete"
    assert [listed[5, *range(169, 175)][name] for name in ("action", "kind", "keep")] == ["merge", "near-copies", [5]]
    assert (
        "Delete" in report.advice
        and "Merge" in report.advice
        and "A retrieved hub is not relevant" in str(report.findings)
    )

    def ndcg_without(rows):
        kept = np.setdiff1d(np.arange(len(gallery)), rows)
        return ndcg(kept[hn.knn(gallery[kept], asked).indices], range(144))

    for row in listed.values():
        assert row["gain"] == pytest.approx(ndcg_without(row["remove"]) - ndcg_without([]), abs=0.02)
    assert report.clutter.gain.estimate == pytest.approx(
        ndcg_without(report.cleanup["remove"].sum()) - ndcg_without([]), abs=0.02
    )
    report.save(tmp_path / "cleanup.csv")
    assert [json.loads(each) for each in pd.read_csv(tmp_path / "cleanup.csv")["ids"]] == report.cleanup["ids"].tolist()
    assert report.items["count"].sum() == 1440 and report.items["relevant_count"].sum() == round(
        144 * report.summary["recall"][0]
    )


@pytest.mark.parametrize("dim", [2, 3, 8, 50])
def test_a_cloud_has_next_to_no_near_copies(dim):
    report = hn.audit(np.random.default_rng(0).normal(size=(2000, dim)), metric="euclidean", reductions=[])
    assert len(report.cleanup) <= 10 and "Merge" not in report.advice


def test_a_hub_is_to_be_deleted_only_if_held_out_queries_gain_by_it():
    rng = np.random.default_rng(0)
    documents = rng.normal(size=(300, 24)) * np.where(np.arange(300) < 5, 3, 1)[:, None]
    report = hn.audit(
        documents, 3 * documents[10:] + rng.normal(size=(290, 24)), metric="dot", relevant=range(10, 300), reductions=[]
    )
    assert report.cleanup["action"][0] == "delete"
    harmless = hn.audit(
        np.vstack([documents[5:], np.ones(24)]), documents[10:] + 0.4, relevant=range(5, 295), reductions=[]
    )
    assert harmless.cleanup[["ids", "action"]].iloc[0].tolist() == [[295], "check"] and "Delete" not in harmless.advice


def week(seed, **shares):
    """1,000 queries' lists of up to five among 800 items. `shares` plants items."""
    rng = np.random.default_rng(seed)
    lists = [[f"doc-{n}" for n in rng.choice(800, rng.integers(1, 5), replace=False)] for _ in range(1000)]
    return [[*(item for item, share in shares.items() if rng.random() < share), *each] for each in lists]


def test_every_form_of_a_log_gives_the_same_counts(tmp_path):
    lists = week(0, spam=0.1)
    rows = [(f"q{number}", item) for number, each in enumerate(lists) for item in each]
    table = pd.DataFrame(rows, columns=["Query", "doc_id"])
    table["rank"] = table.groupby("Query").cumcount()
    table.sample(frac=1, random_state=0).to_csv(tmp_path / "log.csv", sep=";")
    pd.DataFrame({"query": range(1000), "results": lists}).to_parquet(tmp_path / "lists.parquet")
    pd.DataFrame({"query": range(1000), "results": lists}).to_csv(tmp_path / "lists.csv")
    (tmp_path / "run").write_text(
        "".join(f"{query} Q0 {item} {rank + 1} 0.5 x\n" for query, item, rank in table.to_numpy())
    )
    padded = np.array([each + ["-1"] * (5 - len(each)) for each in lists])
    for k in (None, 2):
        expected = pd.Series([item for each in lists for item in each[:k]]).value_counts().to_dict()
        for log in (lists, rows, dict(enumerate(lists)), table, padded, *tmp_path.iterdir()):
            report = hn.audit_log(log, k=k)
            assert report.items.set_index("id")["count"].to_dict() == expected and report.hubs["id"].tolist() == [
                "spam"
            ]


def test_a_padded_array_agrees_with_hubness_and_a_popular_query_makes_no_hub():
    found = hn.knn(np.random.default_rng(0).normal(size=(1000, 50)), metric="euclidean")
    report = hn.audit_log(np.column_stack([found.indices, np.full(1000, -1)]), n_items=1000)
    assert sorted(report.hubs["id"].astype(int)) == sorted(hn.hubness(found).hubs)
    assert report.hub_share == pytest.approx(hn.hubness(found).hub_share)
    repeated = hn.audit_log([*enumerate(week(0)), *[("popular", ["a", "b", "c"])] * 500])
    assert repeated.hubs.empty and repeated.items["traffic"].max() == 500
    large = hn.audit_log([(1, 2**63 + 1), (2, 2**63 + 2), (3, None)])
    assert large.items["id"].tolist() == [str(2**63 + 1), str(2**63 + 2)]


def test_the_command_shows_new_and_rising_hubs(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, lists in {
        "old": week(0, up=0.05, same=0.1, down=0.3),
        "new": week(1, up=0.2, same=0.1, down=0.05, fresh=0.05),
    }.items():
        pd.DataFrame({"query": range(1000), "item": lists}).to_json(f"{name}.jsonl", orient="records", lines=True)
    assert main(["audit-log", "new.jsonl", "--since", "old.jsonl", "--json"]) == 0
    trends = {hub["id"]: hub["trend"] for hub in json.loads(capsys.readouterr().out)["hubs"]}
    assert trends == {"up": "rising", "same": "steady", "down": "falling", "fresh": "new"}


@pytest.mark.parametrize(
    ("log", "message"),
    [([], "no results"), ([1, 2], "must hold rows"), (np.full((3, 3), 0.5), "distances"), ([(None, 1)], "no query")],
)
def test_a_bad_log_names_its_cause(log, message):
    with pytest.raises((ValueError, TypeError), match=message):
        hn.audit_log(log)
