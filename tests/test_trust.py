"""What the classifier says of itself, and the loop of labelling."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer

import hubnotes as hn
from hubnotes.cli.main import main

MINILM, TINY = "sentence-transformers/all-MiniLM-L6-v2", "google/bert_uncased_L-2_H-128_A-2"
pytestmark = [pytest.mark.model(MINILM), pytest.mark.model(TINY)]
NEWS = hn.load_dataset("news_sample")
TEXTS, CLASSES = np.array(NEWS.items, dtype=object), NEWS.classes
TABLE = pd.DataFrame({"text": TEXTS, "label": CLASSES})


def new(**changes):
    return hn.RetrievalClassifier(**{"encoder": MINILM, "cache": False, "progress": False, **changes})


@pytest.fixture(scope="module")
def fitted():
    return new().fit(TEXTS[::4], CLASSES[::4], corpus=TEXTS[1::2])


def test_banking_topics_without_labels_are_doubted_and_found(real_data):
    real_data("banking77")
    pool = hn.load_dataset("banking77")
    names = np.unique(pool.subclasses)[:20]
    pool = pool.take(np.random.default_rng(0).permutation(np.flatnonzero(np.isin(pool.subclasses, names))))
    texts, labels, hidden = np.array(pool.items, dtype=object), pool.subclasses, np.isin(pool.subclasses, names[::5])
    test = np.arange(len(pool)) >= len(pool) - 600
    known = (pd.Series(labels).groupby(labels).cumcount() < 8).to_numpy() & ~hidden
    classifier = new().fit(texts[known], labels[known], corpus=texts[~known & ~test])
    review, unknown = classifier.review(texts[test]), hidden[test]
    assert (classifier.predict_proba(texts[test & hidden]).max(axis=1) >= 0.9).mean() < 0.1
    assert review["needs_review"][unknown].mean() > 0.8 and review["needs_review"][~unknown].mean() < 0.25
    assert classifier.review(TEXTS)["needs_review"].mean() > 0.9
    assert classifier.quality_.low < (review["prediction"] == labels[test])[~unknown].mean() < classifier.quality_.high
    assert hidden[~known & ~test][classifier.unknown_topics()["rows"][0]].mean() > 0.8


def test_the_evidence_names_its_classes_and_adds_up_under_the_ceiling(fitted):
    texts = [*TEXTS[2:10:4], "Stir the sauce until it thickens."]
    table, review = fitted.explain(texts), fitted.review(texts)
    np.testing.assert_allclose(
        table.filter(like="p(").mul(table["weight"], axis=0).groupby(table["query"]).sum(), fitted.predict_proba(texts)
    )
    np.testing.assert_allclose(table.groupby("query")["share"].sum(), 1)
    given, inferred = (table[table["source"] == each] for each in ("labelled", "corpus"))
    assert given["document_class"].tolist() == CLASSES[::4][given["row"]].tolist()
    assert inferred["document_class"].tolist() == fitted.predict(inferred["document"]).tolist()
    assert review["nearest_labelled"].tolist() == TEXTS[::4][review["nearest_row"]].tolist()
    assert review["runner_up"].tolist() == fitted.classes_[np.argsort(fitted.predict_proba(texts))[:, -2]].tolist()
    assert review["needs_review"][2] and review["confidence"][2] < 0.9


def test_the_tables_of_quality_equal_scikit_learns():
    classifier = new(encoder=TINY).fit(TEXTS[::12], CLASSES[::12])
    quality, predicted = classifier.measure(TEXTS[1::2], CLASSES[1::2]), classifier.predict(TEXTS[1::2])
    precision, recall, *_ = precision_recall_fscore_support(CLASSES[1::2], predicted)
    np.testing.assert_allclose(quality.by_class.sort_values("label")[["precision", "recall"]].T, [precision, recall])
    matrix = confusion_matrix(CLASSES[1::2], predicted)
    assert sorted(quality.confusions["texts"]) == sorted(matrix[(matrix > 0) & ~np.eye(3, dtype=bool)])
    assert quality.accuracy == classifier.score(TEXTS[1::2], CLASSES[1::2]) == np.trace(matrix) / 72 < 1


def test_a_saved_classifier_keeps_its_reports_and_an_old_one_says_to_refit(fitted, tmp_path):
    fitted.save(tmp_path)
    loaded = hn.RetrievalClassifier.load(tmp_path)
    pd.testing.assert_frame_equal(loaded.review(TEXTS[2::4]), fitted.review(TEXTS[2::4]))
    assert repr(loaded.quality_) == repr(fitted.quality_) and loaded.to_label(5).equals(fitted.to_label(5))
    old = hn.RetrievalClassifier.load(Path(__file__).parent / "stored/classifier-1")
    for report in (lambda: old.quality_, lambda: old.review(["A goal."]), old.suspect_labels, old.to_label):
        with pytest.raises(ValueError, match="refit it"):
            report()
    assert not hasattr(old, "quality_") and len(old.explain(["A goal."]))


@pytest.mark.parametrize(
    ("name", "tolerance"), [("2", 1e-3), ("2-several", 1e-3), ("3", 0.05), ("4", 1e-3)]
)  # 3 is in int8
def test_a_stored_classifier_opens_and_says_the_same(name, tolerance):
    stored = Path(__file__).parent / f"stored/classifier-{name}"
    expected, loaded = json.loads((stored / "results.json").read_text()), hn.RetrievalClassifier.load(stored)
    np.testing.assert_allclose(loaded.predict_proba(expected["texts"]), expected["probabilities"], atol=tolerance)
    np.testing.assert_allclose(
        loaded.review(expected["texts"])["novelty"], expected["novelty"], atol=0.02 + 2 * tolerance
    )
    assert loaded.quality_.accuracy == pytest.approx(expected["accuracy"])


def test_joined_encoders_and_their_precision_are_saved(tmp_path):
    names = [MINILM, TINY]
    for int8 in (True, False):
        fitted = hn.RetrievalClassifier(encoder=names, int8=int8, device="cpu").fit(TEXTS[::4], CLASSES[::4])
        fitted.save(tmp_path)
        loaded = hn.RetrievalClassifier.load(tmp_path)
        assert loaded.vectors_of_.int8 == [int8, int8] and loaded.model_.corpus.vectors.shape[1] == 384 + 128
        np.testing.assert_allclose(loaded.predict_proba(TEXTS[1::4]), fitted.predict_proba(TEXTS[1::4]), atol=1e-5)
        assert loaded.score(TEXTS[1::4], CLASSES[1::4]) > 0.8
    with pytest.raises(ValueError, match="is not the encoder"):
        hn.RetrievalClassifier.load(tmp_path, encoder=names[::-1])


def test_wrong_and_conflicting_labels_are_listed():
    labels, names = CLASSES.copy(), np.unique(CLASSES).tolist()
    for row in (3, 60, 130):
        labels[row] = names[names.index(labels[row]) - 1]
    suspects = new().fit([*TEXTS, TEXTS[20].upper()], [*labels, names[names.index(labels[20]) - 1]]).suspect_labels()
    assert sorted(suspects.query("reason == 'conflict'")["row"]) == [20, 144]
    assert sorted(suspects.query("reason == 'suspect'")["row"][:3]) == [3, 60, 130]


def test_a_class_with_one_label_is_still_predicted():
    recalls = []
    for name in np.unique(CLASSES):
        rows = np.r_[np.flatnonzero(name != CLASSES)[::4], np.flatnonzero(name == CLASSES)[0]]
        recalls.append((new().fit(TEXTS[rows], CLASSES[rows]).predict(TEXTS[name == CLASSES]) == name).mean())
    assert np.mean(recalls) > 0.3


def with_several_labels(half):
    """Single texts and joined pairs, from one half of the sample, with none used twice."""
    rows = np.random.default_rng(0).permutation(np.arange(half, 144, 2))
    chosen = [*rows[:24, None], *rows[24:].reshape(-1, 2)]
    return [" ".join(TEXTS[rows]) for rows in chosen], [
        sorted({str(each) for each in CLASSES[rows]}) for rows in chosen
    ]


def test_several_labels_as_lists_or_joined(tmp_path, monkeypatch, capsys):
    (texts, labels), (new_texts, truth) = with_several_labels(0), with_several_labels(1)
    classifier = new().fit(texts, labels)
    predicted = classifier.predict(new_texts).tolist()
    known, wanted = (MultiLabelBinarizer().fit_transform(each) for each in (labels, truth))
    peer = OneVsRestClassifier(LogisticRegression(C=10)).fit(hn.embed(MINILM, texts), known)
    assert len(classifier.classes_) == 3
    assert classifier.score(new_texts, truth) > peer.score(hn.embed(MINILM, new_texts), wanted) - 0.05
    assert classifier.score(new_texts, truth, sample_weight=wanted.sum(axis=1) == 2) > 0.4
    assert new().fit(texts, [" ; ".join(each[::-1]) for each in labels]).predict(new_texts).tolist() == predicted
    table = classifier.explain(new_texts[:3])
    np.testing.assert_allclose(
        table.filter(like="p(").mul(table["weight"], axis=0).groupby(table["query"]).sum(),
        classifier.predict_proba(new_texts[:3]),
    )
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"text": new_texts, "label": map(";".join, truth)}).to_csv("new.csv", index=False)
    pd.DataFrame({"text": texts, "labels": labels}).to_json("a.jsonl", orient="records", lines=True)
    pd.DataFrame({"text": texts, "labels": labels}).to_csv("a.csv")
    for name in ("a.jsonl", "a.csv"):
        assert main(["classify", name, "new.csv", "--model", MINILM]) == 0
        assert pd.read_csv("predictions.csv")["prediction"].tolist() == [*map(";".join, predicted)]
        assert f"Accuracy {classifier.score(new_texts, truth):.1%}" in capsys.readouterr().out


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_the_loop_of_corrections(suffix, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    TABLE[::4].to_csv("labelled.csv", index=False)
    TABLE[1::2].to_csv("corpus.csv", index=False)
    pd.DataFrame({"id": [2**60, 7], "text": ["=1+1, stir the sauce", TEXTS[2]]}).to_parquet("new.parquet")
    command = ["classify", "labelled.csv", "new.parquet", "--corpus", "corpus.csv", "--model", TINY, "--out"]
    out = f"first{suffix}"
    assert main([*command, out, "--to-label", "4"]) == main([*command, out]) == 0
    read, write = (pd.read_csv, "to_csv") if suffix == ".csv" else (pd.read_excel, "to_excel")
    table, chosen = read(out, dtype=str), read(f"first-to-label{suffix}")
    assert table["id"][0] == str(2**60) and len(chosen) == 4 and set(chosen["text"]) <= set(TEXTS[1::2])
    name, _, row = table["source_1"][1].split()
    assert pd.read_csv(name)["text"][int(row) - 2] == table["evidence_1"][1]
    if suffix == ".xlsx":
        book = openpyxl.load_workbook(out)
        assert (book.active["B2"].value, book.active["B2"].data_type) == ("=1+1, stir the sauce", "s")
        book.active["E2"] = "cooking"
        book.save(out)
    else:
        getattr(table.assign(correction=["cooking", ""]), write)(out, index=False, sep=";")
    before = Path(out).read_bytes()
    assert (
        main([*command, out]) == 2
        and "holds corrections" in capsys.readouterr().err
        and Path(out).read_bytes() == before
    )
    assert main([*command, "second.csv", "--corrections", out]) == 0
    assert pd.read_csv("second.csv")["prediction"][0] == "cooking" and "37 labels" in capsys.readouterr().out


def test_a_title_is_read_with_its_body_and_the_page_keeps_text_as_text(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame({"title": TEXTS, "body": "See above.", "label": [f"<i>{each}" for each in CLASSES]})
    table[::2].to_csv("labelled.csv", index=False)
    table[1::2].to_csv("new.csv", index=False)
    for options in ([], ["--text-column", "title,body"]):
        assert main(["classify", "labelled.csv", "new.csv", "--model", MINILM, *options]) == 0
        written, printed = pd.read_csv("predictions.csv"), capsys.readouterr().out
        assert (
            right := (written["prediction"] == written["label"]).mean()
        ) > 0.9 and "text from 'title', 'body'" in printed
        assert f"Accuracy {right:.1%}" in printed and "expected from 72 labelled texts" in printed
    page = Path("predictions-quality.html").read_text()
    assert "&lt;i&gt;" in page and "<i>" not in page and page.count("data:image/png") == 2


def test_an_old_classifier_reads_no_titles_and_rows_to_label_come_back_under_any_column(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame({"title": "News", "body": TEXTS, "label": CLASSES})
    table[::4].to_csv("labelled.csv", index=False)
    table[1::4].to_csv("new.csv", index=False)
    assert main(["classify", str(Path(__file__).parent / "stored/classifier-1"), "new.csv"]) == 0
    printed = capsys.readouterr().out
    assert "text from 'body'" in printed and "refit it" in printed
    command = ["classify", "labelled.csv", "new.csv", "--corpus", "new.csv", "--text-column", "body", "--model", TINY]
    assert main([*command, "--to-label", "3"]) == 0
    pd.read_csv("predictions-to-label.csv").assign(correction="Sport").to_csv("done.csv", index=False)
    assert main([*command, "--corrections", "done.csv"]) == 0
    assert "39 labels" in capsys.readouterr().out and "Sport" not in set(pd.read_csv("predictions.csv")["prediction"])


def test_without_progress_nothing_is_printed():
    script = f"""import hubnotes as hn
news = hn.load_dataset("news_sample")
hn.RetrievalClassifier(encoder={TINY!r}, progress=False).fit(news.items[::4], news.classes[::4],
corpus=news.items).review(news.items)"""
    environment = {
        name: value for name, value in os.environ.items() if name not in ("TQDM_DISABLE", "TRANSFORMERS_VERBOSITY")
    }
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("", "")
