"""`hubnotes classify`, rating sheets, and the experiments on retrieval."""

import csv
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from test_files import read_texts

import hubnotes as hn
from hubnotes.cli.main import main
from hubnotes.experiments.classifiers import ALONE, runs
from hubnotes.experiments.profiles import read_settings
from hubnotes.experiments.retrieval import draw
from hubnotes.retrieval.ratings import analyse_ratings, krippendorff_alpha, rating_pairs, read_sheets, write_sheet

TINY = "google/bert_uncased_L-2_H-128_A-2"
pytestmark = pytest.mark.model(TINY)
NEWS = hn.load_dataset("news_sample")
TABLE = pd.DataFrame({"text": NEWS.items, "label": NEWS.classes})


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE[::4].to_csv("labelled.csv", index=False)
    TABLE[1::2].to_csv("corpus.csv", index=False)
    TABLE[2::4].to_csv("new.csv", index=False)
    return tmp_path


def classify(*arguments):
    assert main(["classify", *arguments, "--model", TINY]) == 0
    return pd.read_csv("predictions.csv", dtype=str, na_filter=False)


def without_sources(table):
    return table.drop(columns=table.filter(like="source").columns)


def test_the_corpus_labels_are_never_read_and_a_saved_classifier_agrees(files):
    first = classify("labelled.csv", "new.csv", "--corpus", "corpus.csv", "--save", "saved")
    assert (first["prediction"] == first["label"]).mean() > 0.7 and set(first["evidence_3"]) <= set(NEWS.items)
    TABLE[1::2].assign(label="nonsense").to_csv("corpus.csv", index=False)
    assert classify("labelled.csv", "new.csv", "--corpus", "corpus.csv").equals(first)
    assert without_sources(classify("saved", "new.csv")).equals(without_sources(first))


def test_files_as_people_save_them(files):
    clean = classify("labelled.csv", "new.csv", "--corpus", "corpus.csv").iloc[:, 2:]
    mixed = pd.concat([TABLE[::4], TABLE[1::2].assign(label="")]).set_axis(["TEXT ", "Label"], axis=1)
    (files / "mixed.csv").write_text("My export\n\n" + mixed.to_csv(sep=";", index=False) + ";\n", encoding="utf-16")
    (files / "new.txt").write_text("\r\n\r\n".join(NEWS.items[2::4]), encoding="utf-8-sig")
    assert without_sources(classify("mixed.csv", "new.txt").iloc[:, 1:]).equals(without_sources(clean))


@pytest.mark.parametrize("name", ["one.csv", "one.tsv", "one.txt"])
@pytest.mark.parametrize("above", ["", "My texts\n\n"])
def test_one_column_of_texts_keeps_its_commas(tmp_path, name, above):
    (tmp_path / name).write_text(f'{above}Text\nFirst, with a comma\n"Second, quoted"\nNA\n007\n')
    assert read_texts(tmp_path / name) == ["First, with a comma", "Second, quoted", "NA", "007"]


def test_no_cell_runs_as_a_formula_and_no_column_is_lost(files):
    pd.DataFrame({"text": ["=1+1 goal", "@SUM(A1) bank", "+cmd|' /C calc'!A0"], "label": ["=a", "-1", "=a"]}).to_csv(
        "labelled.csv", index=False
    )
    pd.DataFrame({"=id": ["007"], "prediction": ["mine"], "text": ["-2+3 a\r=goal"]}).to_csv(
        "new.csv", index=False, lineterminator="\r\n"
    )
    table = classify("labelled.csv", "new.csv")
    with (files / "predictions.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@")) and cell != "-1"]
    assert table.loc[0, ["'=id", "prediction"]].tolist() == ["007", "mine"] and "new_prediction" in table


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        ("text,label\na,x\nb,y\n", ["--to-label", "5"], "a --corpus to choose them from"),
        ("text,label\na,x\nb,y\n", ["--corrections", "new.csv"], "has no corrections"),
        ("body,content,label\na,b,x\nb,c,y\n", [], "each could be the text"),
        ("text,label\na,x\nb,y\n", ["--out", "new.csv/inside.csv"], "Cannot write in the folder"),
        ("text,label\na,x\nb,X\n", [], "one class"),
        ("text,topic\na,x\nb,y\n", [], "no column called 'label'"),
        ("text,label\na,\nb,\n", [], "Label some rows"),
        ("text,label\na,x\nb,y\n", ["--out", "new.csv"], "would overwrite the input"),
        ("text,label\na,x\nb,y\n", ["--corpus", "absent.csv"], "absent.csv"),
    ],
)
def test_bad_input_ends_with_one_message(files, capsys, content, arguments, message):
    (files / "labelled.csv").write_text(content)
    assert main(["classify", "labelled.csv", "new.csv", *arguments]) == 2
    assert message in capsys.readouterr().err and not (files / "predictions.csv").exists()


def test_empty_texts_are_named_and_stop_nothing(files, capsys):
    for name in ("labelled.csv", "corpus.csv", "new.csv"):
        table = pd.read_csv(name)
        table.assign(text=table["text"].where(table.index != 3)).to_csv(name, index=False)
    table = classify("labelled.csv", "new.csv", "--corpus", "corpus.csv")
    printed = capsys.readouterr().out
    assert printed.count("left out row 5 (empty text)") == 3 and f"Model: {TINY}, with no prefix" in printed
    assert (table["prediction"] == "").tolist() == [row == 3 for row in range(36)]
    assert (table["prediction"] == table["label"]).mean() > 0.6


def test_the_columns_of_the_new_file_arrive_whole(files):
    columns = {"text": ["a goal", "a loan"], "reply_to": [1234567890123456789, None], "long": [list(range(2000)), None]}
    pa.parquet.write_table(pa.table(columns), "new.parquet")
    table = classify("labelled.csv", "new.parquet")
    assert (
        table["reply_to"].tolist() == ["1234567890123456789", ""] and json.loads(table["long"][0]) == columns["long"][0]
    )
    rows = [{"text": "a goal"}] * 4500 + [{"text": "a loan", "late": 2**70}]
    (files / "new.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert classify("labelled.csv", "new.jsonl")["late"].tolist() == [""] * 4500 + [str(2**70)]


@pytest.fixture(scope="module")
def pairs():
    classifier = hn.RetrievalClassifier(encoder=TINY, cache=False).fit(NEWS.items[::2], NEWS.classes[::2])
    with pytest.raises(ValueError, match="Rank 1,000 needs more documents"):
        rating_pairs(classifier, NEWS.items[1::2])
    return rating_pairs(classifier, NEWS.items[1::2], ranks=[1, 10, 60])


def test_a_sheet_is_blind_and_comes_back_however_it_was_saved(pairs, tmp_path):
    sheet = pd.read_csv(write_sheet(pairs, tmp_path))
    assert list(sheet) == ["pair", "text", "document", "rating"] and pairs["rank"].tolist() != [1, 10, 60] * 10
    assert pairs.groupby("rank")["score"].mean().is_monotonic_decreasing
    filled = sheet.assign(rating=pairs["rank"].map({1: 4.5, 10: 2, 60: 0}))
    filled[::-1].to_csv(tmp_path / "first.csv", sep=";", decimal=",", index=False)
    filled.assign(rating=filled["rating"].where(filled.index > 2)).rename(columns=str.upper).to_excel(
        tmp_path / "second.xlsx", index=False
    )
    key, ratings = read_sheets(tmp_path / "key.csv", [tmp_path / "first.csv", tmp_path / "second.xlsx"])
    analysis = analyse_ratings(key["score"], ratings)
    assert analysis.correlation == pytest.approx(np.corrcoef(pairs["score"], filled["rating"])[0, 1], abs=1e-4)
    assert analysis.agreement == 1 and ratings.count().tolist() == [30, 27]
    filled.to_csv(tmp_path / "sheet.csv", index=False)
    with pytest.raises(ValueError, match="is filled in"):
        write_sheet(pairs, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rating": 7}, "row 2 has the rating '7'"),
        ({"rating": "good"}, "from 0 to 5"),
        ({}, "no ratings"),
        ({"pair": "x"}, "key does not have"),
    ],
)
def test_a_bad_sheet_is_named(pairs, tmp_path, change, message):
    pd.read_csv(write_sheet(pairs, tmp_path)).assign(**change).to_csv(tmp_path / "filled.csv", index=False)
    with pytest.raises(ValueError, match=message):
        read_sheets(tmp_path / "key.csv", [tmp_path / "filled.csv"])


def test_agreement_on_krippendorffs_own_example():
    """From "Computing Krippendorff's Alpha-Reliability" (2011): four observers, with gaps, interval data."""
    observers = ["123321412...", "1233224125.3", ".3332342251.", "12332441251."]
    ratings = pd.DataFrame([[np.nan if cell == "." else int(cell) for cell in row] for row in observers]).T
    assert krippendorff_alpha(ratings) == pytest.approx(0.849, abs=5e-4)


def test_the_conditions_of_a_seed_share_their_labels_and_never_see_the_test_texts():
    alone, some, whole, other_seed, *_ = runs(read_settings("retrieval"), default=[ALONE, 3, "all"])

    def rows(run):
        return [row for part in draw(run.pool, run.n_labelled, run.n_corpus, run.seed) for row in part.rows]

    assert sorted([*rows(whole), *whole.test.rows]) == list(range(len(NEWS)))
    assert [rows(alone), rows(some)] == [rows(whole)[:18], rows(whole)[:72]]
    assert set(rows(alone)) != set(rows(other_seed))


def test_the_papers_profile_has_the_papers_models():
    settings = read_settings("corpus_size", "paper")
    assert (settings.retriever, settings.reader, len(settings.paper_seeds)) == (
        "facebook/contriever",
        "google-bert/bert-base-uncased",
        10,
    )


@pytest.mark.parametrize("name", ["retrieval", "corpus_size", "few_labels"])
def test_the_experiments_run(name, files):
    paper = ["-p", "paper_seeds", "0", "-p", "epochs", "1", "-p", "documents", "1"] * (name != "few_labels")
    assert main(["run", name, "-p", "seeds", "0", "-p", "default_encoder", TINY, *paper]) == 0
    results = pd.read_csv(f"runs/{name}/results.csv")
    assert results["accuracy"].between(0, 1).all() and len(results) >= 6
    if name == "retrieval":
        assert results.dropna(subset=["hub_share_0", "hub_share_1"])["anchor"].tolist() == [0, 0, 0.3]
    assert (files / f"runs/{name}/table.tex").exists() and (files / f"runs/{name}/{name}-figure-1.pdf").exists()
    assert "image/png" in (files / f"runs/{name}/{name}.ipynb").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "settings"),
    [("trust", ["default_encoder", TINY]), ("retrieval_fixes", ["datasets", "news_sample/tiny_bert"])],
)
def test_the_experiments_beyond_the_papers_run(name, settings, files):
    assert main(["run", name, "-p", "seeds", "0", "-p", *settings]) == 0
    results = pd.read_csv(f"runs/{name}/results.csv")
    assert results["chosen" if name == "trust" else "ndcg"].between(0.01, 1).all()
    assert (files / f"runs/{name}/{name}-figure-1.pdf").exists()


def test_a_round_of_ratings_through_the_experiment(files, capsys):
    command = ["run", "evidence", "-p", "seeds", "0", "-p", "default_encoder", TINY]
    assert main(command) == 0
    key = pd.read_csv("runs/evidence/key.csv")
    pd.read_csv("runs/evidence/sheet.csv").assign(rating=5 * key["score"].clip(0)).to_csv(
        "runs/evidence/sheet.csv", index=False
    )
    assert main([*command, "-p", "sheets", "[runs/evidence/sheet.csv]"]) == 0
    assert "your raters" in capsys.readouterr().out
