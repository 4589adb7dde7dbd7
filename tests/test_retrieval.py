"""Both retrieval classifiers: the marginal, the evidence, and what users do with them."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import approx_fprime
from scipy.sparse import csr_array
from scipy.special import softmax
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score
from transformers import AutoModel, AutoTokenizer

import hubnotes as hn
from hubnotes.data.download import data_home
from hubnotes.data.public import PUBLIC_TEST_SETS, load_sts
from hubnotes.encoders import cache
from hubnotes.retrieval import kernel_reader, mixing
from hubnotes.retrieval.classifier import default_encoder
from hubnotes.retrieval.pair_model import PairModel, PairReader, _Marginal

TINY = "google/bert_uncased_L-2_H-128_A-2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
pytestmark = pytest.mark.model(TINY)

NEWS = hn.load_dataset("news_sample")
TEXTS, LABELS, CORPUS, NEW = list(NEWS.items[::4]), NEWS.classes[::4], list(NEWS.items[1::2]), list(NEWS.items[2::4])
MODELS = {"default": {}, "paper": {"reader": TINY, "n_documents": 3, "epochs": 8, "learning_rate": 5e-4}}


def new(model="default", **changes):
    return hn.RetrievalClassifier(**{"encoder": TINY, "cache": False, **MODELS[model], **changes})


@pytest.fixture(scope="module", params=MODELS)
def fitted(request):
    return new(request.param).fit(TEXTS, LABELS, corpus=CORPUS)


@pytest.fixture(scope="module")
def paper():
    return new("paper").fit(TEXTS, LABELS, corpus=CORPUS)


def contriever_pooling(model, texts):
    """As published: the mean of the last hidden states, without the padding."""
    tokens = AutoTokenizer.from_pretrained(TINY)(texts, padding=True, return_tensors="pt")
    mask = tokens["attention_mask"][..., None]
    with torch.no_grad():
        return torch.nn.functional.normalize((model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1)).numpy()


def test_the_papers_marginal_equals_a_dense_computation(paper):
    model, documents = paper.model_, TEXTS + CORPUS
    cosines = contriever_pooling(model.query_encoder.model, NEW[:4])
    cosines = cosines @ contriever_pooling(AutoModel.from_pretrained(TINY), documents).T
    expected = np.zeros((4, 3))
    for text, row, total in zip(NEW, cosines, expected, strict=False):
        top = np.argsort(-row)[:3]
        for document, weight in zip(top, softmax(row[top] / 0.1), strict=True):
            with torch.no_grad():
                tokens = model.reader.tokenizer(text, documents[document], return_tensors="pt")
                scores = model.reader.head(model.reader.model(**tokens).last_hidden_state[0, 0])
            total += weight * softmax(scores.numpy())
    np.testing.assert_allclose(paper.predict_proba(NEW[:4]), expected, atol=1e-4)
    np.testing.assert_allclose(_Marginal(model, NEW)(torch.arange(4))[:, :-1].exp().detach(), expected, atol=1e-4)


def test_training_moves_the_query_encoder_and_never_the_documents(paper):
    start = AutoModel.from_pretrained(TINY)
    name = "encoder.layer.0.output.dense.weight"
    assert not torch.equal(paper.model_.query_encoder.model.state_dict()[name], start.state_dict()[name])
    assert torch.equal(paper.vectors_of_.encoder.model.state_dict()[name], start.state_dict()[name])
    assert not {id(each) for each in paper.vectors_of_.encoder.parameters()} & set(map(id, paper.model_.parameters()))
    indexed = paper.model_.index.reconstruct_n(0, len(TEXTS + CORPUS))
    np.testing.assert_allclose(indexed, contriever_pooling(start, TEXTS + CORPUS), atol=1e-5)


def test_no_text_retrieves_itself_or_a_copy_while_training(monkeypatch):
    pairs, read = [], PairReader.forward

    def noting(self, texts, documents, *options):
        pairs.extend(zip(texts, documents, strict=True))
        return read(self, texts, documents, *options)

    monkeypatch.setattr(PairReader, "forward", noting)
    copies = [f" {text.upper()}" for text in TEXTS] + TEXTS
    new("paper", epochs=8).fit(TEXTS, LABELS, corpus=copies)
    assert len(pairs) > 100 and all(text.lower() != document.strip().lower() for text, document in pairs)


def test_the_default_retrieves_no_copy_either():
    table = new().fit(TEXTS * 2, np.tile(LABELS, 2), corpus=[text.upper() for text in TEXTS]).explain(TEXTS)
    assert (table["row"] != table["query"]).all() and set(table["source"]) == {"labelled"}


@pytest.mark.parametrize("long_side", [(400, 3), (3, 400), (400, 400)])
def test_neither_side_of_a_long_pair_vanishes(long_side):
    tokens = PairReader(TINY, 2, max_tokens=32).tokens(["one " * long_side[0]], ["two " * long_side[1]])
    words = AutoTokenizer.from_pretrained(TINY).decode(tokens["input_ids"][0]).split()
    assert (
        len(words) == 32 and words.count("one") >= min(long_side[0], 14) and words.count("two") >= min(long_side[1], 14)
    )


def test_the_evidence_adds_up_to_the_prediction(fitted):
    table, probabilities = fitted.explain(NEW), fitted.predict_proba(NEW)
    weighted = table[[f"p({name})" for name in fitted.classes_]].mul(table["weight"], axis=0)
    np.testing.assert_allclose(weighted.groupby(table["query"]).sum(), probabilities, atol=1e-12)
    np.testing.assert_allclose(table.groupby("query")["contribution"].sum(), probabilities.max(axis=1))
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert (table.loc[table["rank"] == 1, "prediction"] == fitted.predict(NEW)).all()
    assert table.groupby("query")["similarity"].diff().max() < 1e-6
    given_as = {"labelled": TEXTS, "corpus": CORPUS}
    assert all(given_as[row.source][row.row] == row.document for row in table.itertuples())
    assert fitted.score(NEW, NEWS.classes[2::4]) > 0.7


def test_other_documents_give_another_prediction(fitted):
    retrieved = next(fitted.evidence(NEW))
    np.testing.assert_allclose(next(fitted.evidence(NEW, retrieved.documents)).marginal, retrieved.marginal, atol=1e-6)
    assert np.abs(next(fitted.evidence(NEW, retrieved.documents[::-1])).marginal - retrieved.marginal).max() > 0.01


def test_a_text_is_classified_alike_alone_and_in_a_batch(fitted):
    np.testing.assert_allclose(fitted.predict_proba(NEW[5:6])[0], fitted.predict_proba(NEW)[5], atol=1e-4)


@pytest.mark.parametrize("model", MODELS)
def test_without_evidence(model):
    classifier = new(model, n_documents=0).fit(TEXTS, LABELS, corpus=CORPUS)
    table = classifier.explain(NEW)
    assert len(table) == len(NEW) and set(table["source"]) == {"none"} and (table["weight"] == 1).all()
    assert classifier.score(NEW, NEWS.classes[2::4]) > 0.7


def test_saving_adding_and_loading(fitted, tmp_path):
    fitted.save(tmp_path / "saved")
    loaded = hn.RetrievalClassifier.load(tmp_path / "saved")
    pd.testing.assert_frame_equal(loaded.explain(NEW), fitted.explain(NEW))
    learned = {
        name: array.copy()
        for name, array in loaded.model_.arrays().items()
        if not name.startswith(("votes", "state", "familiar_coverage"))
    }
    loaded.add_documents([CORPUS[0], f"{NEW[0]} Yes."]).add_documents(CORPUS[:1])
    nearest = loaded.explain(NEW[:1]).iloc[0]
    assert (nearest["source"], nearest["row"]) == ("corpus", len(CORPUS) + 1)
    assert all((loaded.model_.arrays()[name] == array).all() for name, array in learned.items())
    loaded.set_params(encoder="changed after fitting").save(tmp_path / "saved")
    pd.testing.assert_frame_equal(hn.RetrievalClassifier.load(tmp_path / "saved").explain(NEW), loaded.explain(NEW))


def test_a_classifier_saved_by_the_first_release_still_predicts_the_same():
    stored = Path(__file__).parent / "stored" / "classifier-1"
    expected = json.loads((stored / "expected.json").read_text(encoding="utf-8"))
    loaded = hn.RetrievalClassifier.load(stored)
    np.testing.assert_allclose(loaded.predict_proba(expected["texts"]), expected["probabilities"], atol=1e-3)
    assert loaded.explain(expected["texts"], top=1)["document"].tolist() == expected["documents"]


def test_loading_refuses_another_encoder_and_a_damaged_file(tmp_path):
    new().fit(TEXTS, LABELS).save(tmp_path)
    other = AutoModel.from_pretrained(TINY)
    other.embeddings.word_embeddings.weight.data.mul_(2)
    other.save_pretrained(tmp_path / "other")
    AutoTokenizer.from_pretrained(TINY).save_pretrained(tmp_path / "other")
    with pytest.raises(ValueError, match="is not the encoder"):
        hn.RetrievalClassifier.load(tmp_path, encoder=tmp_path / "other")
    (tmp_path / "classifier.npz").write_bytes(b"\x80\x04N.")
    with pytest.raises(ValueError, match="damaged"):
        hn.RetrievalClassifier.load(tmp_path)


def test_the_corpus_is_embedded_once_and_predicting_stores_nothing(monkeypatch):
    embedded, embed = [], cache.embed
    monkeypatch.setattr(
        cache, "embed", lambda encoder, texts, **options: embedded.extend(texts) or embed(encoder, texts, **options)
    )
    new().fit(TEXTS, LABELS)
    assert not data_home().exists()
    first = new(cache=True).fit(TEXTS, LABELS, corpus=CORPUS).predict_proba(NEW)
    embedded.clear()
    assert (new(cache=True).fit(TEXTS, LABELS, corpus=CORPUS).predict_proba(NEW) == first).all()
    assert sorted(embedded) == sorted(NEW)
    new(cache=True, max_tokens=8).fit(TEXTS, LABELS)
    assert set(TEXTS) <= set(embedded)


def test_scikit_learn_conventions():
    assert clone(new(n_documents=7)).n_documents == 7
    with pytest.raises(NotFittedError):
        new().predict(NEW)
    frame = pd.DataFrame({"text": TEXTS, "label": pd.Categorical(LABELS)}, index=np.arange(len(TEXTS))[::-1] * 3)
    assert cross_val_score(new(), frame["text"], frame["label"], cv=3, params={"corpus": CORPUS}).mean() > 0.6


@settings(max_examples=12)
@given(
    labels=st.lists(st.sampled_from([-1, 3, 70]), min_size=2, max_size=9).filter(lambda each: len(set(each)) > 1),
    extra=st.integers(0, 3),
)
def test_any_few_labels_give_probabilities_in_the_users_labels(labels, extra):
    classifier = new().fit(TEXTS[: len(labels)], labels, corpus=CORPUS[:extra])
    np.testing.assert_allclose(classifier.predict_proba(["🙂", *NEW[:2]]).sum(axis=1), 1)
    assert set(classifier.predict(NEW[:2])) <= set(labels)


def test_more_labels_than_one_kernel_takes(monkeypatch):
    whole = new().fit(NEWS.items[::2], NEWS.classes[::2]).predict(CORPUS)
    monkeypatch.setattr(kernel_reader, "_PART", 20)
    assert (new().fit(NEWS.items[::2], NEWS.classes[::2]).predict(CORPUS) == whole).mean() > 0.85


def test_a_rare_class_is_still_predicted():
    rng, classes = np.random.default_rng(0), (np.arange(3000) % 25 == 0).astype(int)
    points = kernel_reader.unit(rng.normal(size=(3000, 60)) + 4 * np.eye(60)[classes]).astype(np.float32)
    nothing = csr_array((3000, 1), dtype=np.float32), csr_array((3000, 3000), dtype=np.float32)
    features = kernel_reader.Features(points, nothing[0], points, nothing[1])
    reader = mixing.fit_reader(features, np.arange(200), classes[:200], seed=0, uncovered=np.arange(0)).reader
    assert reader.text_scores(points, features.words).argmax(axis=1)[classes == 1].mean() > 0.7


def test_the_teacher_and_the_students_equal_their_dense_formulas():
    rng, classes, rows = np.random.default_rng(0), np.array([0, 0, 0, 0, 0, 1, 1, 2]), np.arange(8)
    vectors, profiles = (kernel_reader.unit(rng.normal(size=(40, 4))) for _ in range(2))
    words, retrieved = rng.random((40, 6)) * (rng.random((40, 6)) < 0.5), softmax(rng.normal(size=(40, 40)), axis=1)
    features = kernel_reader.Features(vectors, csr_array(words), profiles, csr_array(retrieved))
    labelled, gains = kernel_reader.gather_labels(features, rows, classes, seed=0)
    teacher = kernel_reader.fit_teacher(labelled, kernel_reader.Kernel(1, 0.3, 2, 0.1), gains)

    targets, evidence = np.eye(3)[classes], kernel_reader.unit(retrieved @ profiles)[rows]
    prior, gain = targets.mean(axis=0), np.sqrt(8 / 3 / np.bincount(classes))
    on_text = np.exp(vectors @ vectors[rows].T - 1) + 0.3 * words @ words[rows].T
    alpha = (
        np.linalg.solve(on_text[rows] + 2 * np.exp(evidence @ evidence.T - 1) + 0.1 * np.eye(8), targets - prior) * gain
    )
    g, h = prior + on_text @ alpha, 2 * np.exp(profiles @ evidence.T - 1) @ alpha
    np.testing.assert_allclose(teacher.text_scores(vectors, features.words), g, atol=1e-5)
    np.testing.assert_allclose(teacher.document_scores(profiles), h, atol=1e-5)

    links = (retrieved + retrieved.T) / np.sqrt(np.outer(*[(retrieved + retrieved.T).sum(axis=1)] * 2))
    flowed = sum(np.linalg.matrix_power(0.9 * links, step) for step in range(21))[:, rows] @ targets
    flowed /= flowed.sum(axis=0)
    scores = 10 * (g + retrieved @ h) + np.log(flowed / flowed.sum(axis=1, keepdims=True) + 0.01)
    guessed, weights = np.eye(3)[scores.argmax(axis=1)], np.full(40, 0.3)
    guessed[rows], weights[rows], weights[[20, 21]] = targets, 1, 0
    mean = np.average(guessed, axis=0, weights=weights)
    students = kernel_reader.fit_students(
        features, labelled, *kernel_reader.guess_labels([teacher], features, labelled, [20, 21]), gains
    )
    for student, inputs, penalty in zip(
        students, (np.hstack([vectors, retrieved @ profiles]) / 2**0.5, words), (1, 0.5), strict=True
    ):
        ridge = Ridge(penalty, fit_intercept=False).fit(inputs, (guessed - mean) * gain, sample_weight=weights)
        found = student.text_scores(vectors, features.words) + retrieved @ student.document_scores(profiles)
        np.testing.assert_allclose(found, ridge.predict(inputs) + mean + (mean - prior) * (gain - 1), atol=1e-5)


def test_the_mix_follows_the_true_gradient(monkeypatch):
    rng, minimize = np.random.default_rng(0), mixing.minimize

    def checking(loss, start, **options):
        np.testing.assert_allclose(
            loss(start / 2)[1], approx_fprime(start / 2, lambda at: loss(at)[0], 1e-3), rtol=0.02
        )
        return minimize(loss, start, **options)

    monkeypatch.setattr(mixing, "minimize", checking)
    targets, scores = np.eye(4)[rng.integers(4, size=200)], rng.normal(size=(3, 200, 5, 4))
    scores[1] += targets[:, None]
    assert mixing._best_mix(scores, softmax(rng.normal(size=(200, 5)), axis=1), targets).argmax() == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"texts": ["a", " "]}, "texts row 1 is empty"),
        ({"texts": ["a", None]}, "texts row 1 must be a text"),
        ({"texts": []}, "texts is empty"),
        ({"texts": "ab"}, r"pass \[text\]"),
        ({"texts": ["a", "A"]}, "copies of one text"),
        ({"labels": ["x", "x"]}, "one class, 'x'"),
        ({"labels": ["x", "y", "z"]}, "3 entries, but there are 2 texts"),
        ({"labels": [1, np.nan]}, "labels row 1 is missing"),
        ({"labels": [[], ["x", "y"]]}, "labels row 0 is an empty list"),
        ({"corpus": pd.DataFrame({"text": ["c"], "label": ["x"]})}, "corpus must be a list or one column"),
        ({"corpus": [("c", "x")]}, "corpus row 0 must be a text"),
        ({"texts": list(map(str, range(2001))), "labels": range(2001)}, "2,001 classes"),
    ],
)
def test_bad_input_is_named_before_any_model_loads(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        new(encoder="never loaded").fit(**{"texts": ["a", "b"], "labels": ["x", "y"], **arguments})


def test_empty_documents_are_left_out_and_the_others_keep_their_rows():
    with pytest.warns(UserWarning, match="left out: rows 0, 2"):
        table = new().fit(TEXTS, LABELS, corpus=["", CORPUS[0], " ", *CORPUS[1:]]).explain([f"{CORPUS[1]} Yes."])
    assert table["row"][0] == 3 and table["document"].str.strip().all()


@pytest.mark.parametrize("settings", [{"epochs": 9}, {"learning_rate": 0.1}, {"reader": TINY, "reduction": "nicdm"}])
def test_a_setting_that_the_model_would_not_use_is_refused(settings):
    with pytest.raises(ValueError, match=f"{list(settings)[-1]} has no use"):
        new(**settings).fit(TEXTS, LABELS)


def test_an_interrupted_fit_keeps_the_earlier_one(monkeypatch):
    classifier = new().fit(TEXTS, LABELS)
    before = classifier.predict_proba(NEW)

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(PairModel, "fit", interrupt)
    with pytest.raises(KeyboardInterrupt):
        classifier.set_params(reader=TINY).fit(NEW[:2], [1, 2])
    assert (classifier.predict_proba(NEW) == before).all()


def test_the_default_never_loads_faiss():
    script = f"""
import sys, hubnotes as hn
hn.RetrievalClassifier(encoder={TINY!r}).fit(["a goal", "a loan"], [0, 1]).predict(["a cup"])
print("faiss" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


@pytest.mark.model(MULTILINGUAL)
def test_japanese_gets_a_multilingual_model():
    """The sentences are model-written."""
    texts = ["後半に決勝点を挙げた。", "投手が完封勝利を収めた。", "株価が大きく下落した。", "銀行が金利を引き上げた。"]
    corpus = ["監督が試合後に選手を称えた。", "円安で輸出企業の利益が増えた。"]
    classifier = new(encoder=None).fit(texts, ["スポーツ", "スポーツ", "経済", "経済"], corpus=corpus)
    assert (
        classifier.vectors_of_.encoder.name == MULTILINGUAL
        and default_encoder(["café", "Ångström", "🙂"]) != MULTILINGUAL
    )
    assert classifier.predict(["チームが大会で優勝した。", "物価の上昇が続いている。"]).tolist() == ["スポーツ", "経済"]


@pytest.mark.model(MINILM)
def test_the_corpus_helps_few_labels_on_ag_news(real_data):
    real_data("ag_news_csv/train.csv")
    news = hn.load_dataset("ag_news")
    labelled, held_out, corpus = np.split(np.random.default_rng(0).permutation(len(news))[:2000], [32, 532])
    alone, with_corpus = (
        new(encoder=MINILM, max_tokens=32, n_documents=k)
        .fit(news.items[labelled], news.subclasses[labelled], corpus=news.items[corpus])
        .score(news.items[held_out], news.subclasses[held_out])
        for k in (0, None)
    )
    assert with_corpus > alone + 0.03
    assert len(PUBLIC_TEST_SETS["ag_news"]()) == 7600


def test_the_sts_benchmark_is_read_whole(real_data):
    real_data("stsbenchmark/sts-test.csv")
    pairs = load_sts()
    assert len(pairs) == 1379 and pairs["rating"].between(0, 5).all()


def test_the_anchor_holds_the_query_encoder_and_an_older_file_has_none(tmp_path):
    anchored, fitted = (new("paper", **changes).fit(TEXTS, LABELS) for changes in ({}, {"anchor": 0}))
    held, free = (1 - each.model_.similarity(TEXTS, TEXTS).mean() for each in (anchored, fitted))
    assert held < free / 2
    del fitted._fitted_with["anchor"]  # as format 3 wrote it
    fitted.save(tmp_path)
    assert hn.RetrievalClassifier.load(tmp_path).anchor == 0
    for changes, cause in [({"anchor": 2}, "anchor has no use"), ({"anchor": -1, "reader": TINY}, "anchor must be")]:
        with pytest.raises(ValueError, match=cause):
            hn.RetrievalClassifier(**changes).fit(TEXTS, LABELS)


def test_on_epoch_gets_the_classifier_so_far_and_changes_nothing(paper):
    seen = {}

    def watch(epoch, so_far):
        seen[epoch] = so_far.predict_proba(NEW)

    watched = new("paper").fit(TEXTS, LABELS, corpus=CORPUS, on_epoch=watch)
    assert list(seen) == list(range(1, 9)) and np.abs(seen[1] - seen[8]).max() > 0.05
    for probabilities in (seen[8], watched.predict_proba(NEW)):
        np.testing.assert_allclose(probabilities, paper.predict_proba(NEW), atol=1e-5)
    with pytest.raises(ValueError, match="on_epoch has no use"):
        new().fit(TEXTS, LABELS, on_epoch=watch)


def test_the_papers_model_learns_in_bfloat16_and_is_saved_so(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    fitted = new("paper", bfloat16=True, device="cpu").fit(TEXTS, LABELS)
    assert fitted.score(TEXTS, LABELS) > 0.8
    fitted.save(tmp_path)
    loaded, rough = hn.RetrievalClassifier.load(tmp_path, device="cpu"), fitted.predict_proba(NEW)
    np.testing.assert_allclose(loaded.predict_proba(NEW), rough, atol=1e-6)
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    assert 0 < np.median(np.abs(loaded.predict_proba(NEW) - rough)) < 0.01


@pytest.mark.parametrize(("native", "attention"), [(True, "eager"), (False, "sdpa")])
def test_bfloat16_gives_up_the_fused_attention_only_where_it_is_used(native, attention, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    classifier = new("paper", bfloat16=True, epochs=1, device="cpu")
    with warnings.catch_warnings(action="ignore", category=hn.CollapseWarning):
        classifier.fit(TEXTS[::6], LABELS[::6])
    assert classifier.model_.reader.model.config._attn_implementation == attention
