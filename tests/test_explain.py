from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.utils.estimator_checks import parametrize_with_checks

import hubnotes as hn
from hubnotes.explain.vote import vote_shares, winning_class


@parametrize_with_checks([hn.ExampleClassifier(), hn.ExampleClassifier(3, metric="euclidean", reduction=hn.NICDM(k=3))])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=10))
def test_a_tied_vote_goes_to_the_nearest_and_the_shares_agree(classes):
    votes = Counter(classes)
    expected = next(each for each in classes if votes[each] == max(votes.values()))
    shares = vote_shares(np.array([classes]), 4)[0]
    assert winning_class(np.array([classes]))[0] == shares.argmax() == expected
    assert shares == pytest.approx([votes[each] / len(classes) for each in range(4)], abs=1e-8)


@pytest.mark.parametrize(
    "labels", [["x", "x", "NA", "y"], [10, 10, -3, 700], pd.Series(["x", "x", "z", "y"], dtype="category")]
)
def test_explanations_come_in_the_users_labels(labels):
    examples = torch.tensor([[0.0], [1], [5], [9]], requires_grad=True)
    classifier = hn.ExampleClassifier(2, metric="euclidean").fit(examples, labels)
    assert classifier.predict([[0.25], [6]]).tolist() == [labels[0], labels[2]]
    assert classifier.explain([[0.25], [4]]).to_dict("list") == {
        "query": [0, 0, 1, 1],
        "prediction": [labels[0], labels[0], labels[2], labels[2]],
        "rank": [1, 2, 1, 2],
        "example": [0, 1, 2, 1],
        "label": [labels[0], labels[1], labels[2], labels[1]],
        "distance": [0.25, 0.75, 1, 3],
        "times_retrieved": [1, 2, 1, 2],
    }


def test_zero_vectors_under_the_cosine_make_no_hub():
    classifier = hn.ExampleClassifier(1).fit([[0, 0], [1, 0], [0, 1], [0, 2]], list("bbaa"))
    assert classifier.explain([[0, 0], [-1, -5]])[["query", "example"]].to_numpy().tolist() == [[1, 1]]
    assert classifier.predict_proba([[0, 0]]).tolist() == [[0.5, 0.5]]
    assert classifier.explain([[0, 0]]).empty


def test_the_classifier_is_safe_from_later_changes_to_the_array():
    examples = np.eye(3)
    classifier = hn.ExampleClassifier(1).fit(examples, list("abc"))
    examples[:] = examples[::-1].copy()
    assert classifier.predict(np.eye(3)).tolist() == list("abc")


def test_subclass_and_class_tests():
    found = hn.Neighbors([[0, 1], [0, 2], [2, 3], [3, 2]], n_gallery=4)
    gallery, queries, correct = list("aabb"), list("aaab"), np.array([True, True, True, False])
    assert hn.identical_subclass_test(found, gallery, queries) == 3 / 4
    assert hn.identical_subclass_test(found, gallery, queries, correct) == 2 / 3
    assert hn.identical_subclass_test(found, gallery, queries, correct=correct, k=2) == 1 / 3
    assert hn.identical_class_test(found, gallery, list("abbb")) == 3 / 4
    matches = hn.subclass_matches(found, gallery, queries, correct)
    np.testing.assert_array_equal(matches.per_query, [1, 1, 0, np.nan])
    assert matches.interval == pytest.approx(tuple(binomtest(2, 3).proportion_ci(method="wilson")))


@given(st.integers(3, 21), st.integers(0, 100))
def test_merging_is_even_and_keeps_subclasses_whole(n_subclasses, seed):
    main = hn.merge_classes(np.tile(np.arange(n_subclasses) * 7, 2), seed=seed)
    assert (main[:n_subclasses] == main[n_subclasses:]).all()
    assert main[:n_subclasses].sum() == n_subclasses // 2


FOUND = hn.Neighbors([[0], [1]], n_gallery=3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hn.identical_subclass_test(FOUND, [1, 2], [1, 2]), "gallery_subclasses has 2 entries.*3 gallery"),
        (lambda: hn.identical_subclass_test(FOUND, [1, 2, 3], ["1", "2"]), "texts in both"),
        (lambda: hn.identical_subclass_test(FOUND, [1, 2, 3]), "query_subclasses is needed"),
        (lambda: hn.identical_subclass_test(FOUND, [1, 2, 3], [1, 2], [False, False]), "No query"),
        (lambda: hn.identical_subclass_test(FOUND, [1, 2, 3], [1, 2], [0, 1]), "True or False"),
        (lambda: hn.identical_subclass_test(FOUND, [1, 2, 3], [1, 2], k=2), "only 1 neighbours"),
        (lambda: hn.identical_subclass_test(FOUND.indices, [1, 2, 3], [1, 2]), "Neighbors"),
        (lambda: hn.merge_classes([0, 1, 0]), "needs more than 2 labels"),
        (lambda: hn.ExampleClassifier().fit(np.eye(3), ["a", None, "b"]), "y row 1 is missing"),
        (lambda: hn.ExampleClassifier().fit([[1, 0], [np.nan, 0]], [0, 1]), "X row 1 contains NaN"),
        (lambda: hn.ExampleClassifier(6).fit(np.eye(3), [0, 1, 0]).predict(np.eye(3)), "is 6.*only 3"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
