"""The audit's choice, and what it promises."""

import numpy as np
import pandas as pd
import pytest
from search_worlds import DIM, asking_for, ndcg, paired

import hubnotes as hn
from hubnotes.data.download import shipped
from hubnotes.data.items import Items
from hubnotes.diagnosis.candidates import Candidate
from hubnotes.diagnosis.decision import MARGIN, decide
from hubnotes.diagnosis.trial import Trial
from hubnotes.hubs.alignment import Aligner

FEW = ["centering", "csls", "alignment"]


def promised_and_true(seed, **world):
    rng = np.random.default_rng(seed)
    documents = rng.normal(size=(150, DIM))
    wanted, later = rng.integers(150, size=200), rng.integers(150, size=4000)
    report = hn.audit(documents, asking_for(documents, wanted, rng, **world), relevant=wanted, reductions=FEW)
    new = asking_for(documents, later, rng, **world)
    before, after = (ndcg(hn.knn(documents, new, reduction=each).indices, later) for each in (None, report.fix))
    return report.gain, after - before, report.recommendation is not None


@pytest.mark.parametrize("world", [{"shift": 0.6, "skew": 2.0}, {"shift": 0.3, "skew": 1.3}])
def test_the_interval_covers_and_the_mean_is_within_a_point(world):
    runs = [run for seed in range(40) if (run := promised_and_true(seed, **world))[2]]
    covered = [gain.low <= true <= gain.high for gain, true, _ in runs]
    assert len(runs) >= 10 and np.mean(covered) >= 0.85
    assert abs(np.mean([gain.estimate - true for gain, true, _ in runs])) < 0.01


def test_a_bank_of_relevant_queries_inflates_no_gain():
    """Each item has one query."""
    trapped, promised, on_new_documents = [], [], []
    for seed in range(6):
        (documents, queries), new = paired(400, seed, shift=0, skew=3), paired(400, seed + 6, shift=0, skew=3)
        summary = hn.audit(documents, queries, relevant=range(400), reductions=[nnn := hn.NNN(k=1, alpha=0.5)]).summary
        assert summary["fix"].iloc[-1].endswith("(query bank)")
        promised.append(summary["gain"].iloc[-1])
        for gains, (gallery, asked) in ((trapped, (documents, queries)), (on_new_documents, new)):
            after, before = (
                hn.knn(gallery, asked[:200], reduction=each, bank=queries[200:]).indices for each in (nnn, None)
            )
            gains.append(ndcg(after, range(200)) - ndcg(before, range(200)))
    assert np.mean(trapped) > np.mean(on_new_documents) + 0.02
    assert abs(np.mean(promised) - np.mean(on_new_documents)) < 0.01


def test_the_tuned_fix_gains_on_new_documents_and_no_fit_sees_the_queries_that_judge_it(monkeypatch):
    (documents, queries), (new_documents, new_queries) = paired(300, 0), paired(300, 1)
    banks, searched, learn, search = {}, [], Aligner.maps, Trial.search

    def noting_bank(aligner, settings):
        maps = learn(aligner, settings)
        banks[maps["query_mean"].tobytes()] = set(aligner.space.bank[:, 0])
        return maps

    def noting_search(trial, index, asked, **options):
        if isinstance(index.reduction, hn.Alignment):
            searched.append(banks[index.fitted.states[0]["query_mean"].tobytes()] & set(queries[asked, 0]))
        return search(trial, index, asked, **options)

    monkeypatch.setattr(Aligner, "maps", noting_bank)
    monkeypatch.setattr(Trial, "search", noting_search)
    report = hn.audit(documents, queries, relevant=range(300), reductions=FEW)
    assert searched == [set()] * 5 and report.gain.measure == "ndcg" and report.gain.low > 0.05
    products = report.fix.query_vectors(new_queries) @ report.fix.gallery_vectors(new_documents).T
    assert (
        ndcg(np.argsort(-products)[:, :10], range(300))
        > ndcg(hn.knn(new_documents, new_queries).indices, range(300)) + 0.05
    )


@pytest.mark.parametrize("fit_on_relevant", [True, False])
def test_the_line_of_code_the_arguments_the_explorer_and_the_fix_are_one_search(fit_on_relevant):
    documents, queries = paired(300, 0, skew=4)
    report = hn.audit(documents, queries, relevant=range(300), reductions=FEW, fit_on_relevant=fit_on_relevant)
    chosen, explorer = report.recommendation, report.explore()
    assert fit_on_relevant or "known_pairs" not in str(chosen)
    exec(chosen.code, names := {"hn": hn, "gallery": documents, "queries": queries, "report": report})
    expected = hn.knn(documents, queries, metric=chosen.metric, reduction=chosen.reduction, bank=queries).indices
    assert (names["index"].search(queries).indices == expected).all()
    assert (hn.knn(documents, queries, reduction=report.fix).indices == expected).all()
    explorer.query.value = 299
    assert (explorer.neighbors(chosen) == expected[299]).all()


def test_random_labels_pick_no_fix():
    cloud = np.random.default_rng(0).normal(size=(600, 50))
    reports = [
        hn.audit(cloud, metric="euclidean", labels=np.random.default_rng(seed).integers(4, size=600))
        for seed in range(12)
    ]
    assert sum(report.recommendation is None for report in reports) >= 10
    assert all("Cannot tell" in report.advice for report in reports if report.recommendation is None)


def decided(lists, **known):
    """Query i is gallery item i, with its labels; `lists` are each fix's nearest items."""
    items = Items(np.arange(4000), np.arange(4000), np.arange(4000.0)[:, None], **known)
    trial = Trial(items, items, np.arange(len(next(iter(lists.values())))), k=1)
    return decide(
        trial, {fix: hn.Neighbors(each[:, None], n_gallery=4000) for fix, each in lists.items()}, has_hubs=True
    )


def test_a_fix_that_removes_the_hubs_may_cost_one_query_but_not_many():
    for lost, expected in ((1, Candidate("cosine")), (60, None)):
        labels = (np.arange(4000) >= 3000).astype(int)
        even = np.concatenate([np.arange(3000 - lost), 3000 + np.arange(lost)])
        assert (
            decided({Candidate("dot"): np.zeros(3000, int), Candidate("cosine"): even}, labels=labels).recommendation
            == expected
        )


def test_ists_moving_denominator_vetoes_nothing():
    rows = np.arange(400)
    labels, subclasses = np.arange(4000) % 2, np.arange(4000) % 4
    half_right, all_right = np.where(rows % 2, 0, rows), np.where(rows % 2, rows + 2, rows)
    decision = decided(
        {Candidate("dot"): half_right, Candidate("cosine"): all_right}, labels=labels, subclasses=subclasses
    )
    assert decision.summary[["accuracy", "ist"]].to_numpy().tolist() == [[0.5, 1], [1, 0.5]]
    assert decision.recommendation == Candidate("cosine") and decision.gains["accuracy"].estimate == 0.5


def test_among_tied_fixes_the_simplest_wins_and_then_the_one_with_fewer_hubs():
    rows, labels = np.arange(400), np.arange(4000) % 2
    nearly = np.where(rows == 0, 1, rows)
    lists = {
        Candidate("dot"): rows * 0,
        Candidate("cosine", "csls"): rows,
        Candidate("cosine"): nearly % 2,
        Candidate("euclidean"): nearly,
    }
    assert decided(lists, labels=labels).recommendation == Candidate("euclidean")


def test_too_few_queries_cannot_tell_and_enough_show_that_nothing_helps():
    documents, queries = paired(300, 0)
    few = hn.audit(documents, queries[:12], relevant=range(12))
    assert "Cannot tell from 12 judged queries" in few.advice and few.gain.estimate == few.gain.high == 0
    perfect = hn.audit(documents, documents + 0.01, relevant=range(300))
    assert perfect.recommendation is None and "nothing helps" in perfect.advice
    assert (hn.knn(documents, queries, reduction=perfect.fix).indices == hn.knn(documents, queries).indices).all()


def test_copies_of_one_query_are_no_bank_for_each_other():
    documents, queries = paired(100, 0)
    report = hn.audit(documents, queries[[0] * 120], reductions=["csls"])
    assert "copies of one" in report.skipped["cosine + csls (query bank)"]


def test_without_a_measurement_it_says_so_first_and_recommends_only_what_is_on_record_as_safe():
    documents, queries = paired(600, 0, shift=1.5)
    with_queries, alone = hn.audit(documents, queries), hn.audit(documents + 1)
    assert with_queries.recommendation == Candidate("cosine", hn.Alignment(), query_bank=True)
    assert alone.recommendation is None and len(alone.hubs) and alone.gain is None
    for report in (with_queries, alone):
        assert report.advice.startswith("Quality was not measured.") and "To measure it" in report.advice
    recorded = pd.read_csv(shipped("data/retrieval_fixes.csv")).pivot_table("ndcg", "task", "method")
    assert (recorded["default alignment"] - recorded["plain"]).min() > -MARGIN


def test_compare_pairs_the_queries_by_id():
    from scipy.stats import ttest_rel

    documents, queries = paired(200, 0)
    relevant, order = {f"q{row}": row for row in range(200)}, np.random.default_rng(0).permutation(200)
    ids = np.array(list(relevant))
    whole = hn.audit(documents, queries, query_ids=ids, relevant=relevant, reductions=FEW)
    part = hn.audit(documents[:, :16], queries[order, :16], query_ids=ids[order], relevant=relevant, reductions=[])
    table = hn.compare({"whole": whole, "part": part}).set_index(["measure", "search", "model"])
    hits = [
        (hn.knn(documents[:, :dim], queries[:, :dim]).indices == np.arange(200)[:, None]).any(axis=1) * 1.0
        for dim in (16, DIM)
    ]
    row = table.loc["recall", "as it is", "part"]
    assert row[["low", "high"]].tolist() == pytest.approx(list(ttest_rel(*hits).confidence_interval()), abs=1e-3)
    fixed, plain = (table.loc["ndcg", search, "whole"]["value"] for search in ("fixed", "as it is"))
    assert fixed - plain == pytest.approx(whole.gain.estimate)
    other = hn.audit(documents, queries, query_ids=ids, relevant=order, reductions=[])
    with pytest.raises(ValueError, match="judge the same queries differently"):
        hn.compare({"whole": whole, "other": other})
    with pytest.raises(ValueError, match="share no judged queries"):
        hn.compare({"whole": whole, "other": hn.audit(documents, queries, reductions=[])})
