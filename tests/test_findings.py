"""The findings agree with the recorded rows."""

import pandas as pd

from hubnotes.data.download import shipped
from hubnotes.experiments.paper import paper_table


def recorded(name):
    return pd.read_csv(shipped(f"data/{name}.csv"))


CELL = ["dataset", "loss", "metric"]
HUBS, EXPLANATIONS, GROWTH = map(recorded, ["hubs", "explanations", "hub_growth"])


def test_one_cell_falls_short_of_the_papers_accuracy():
    gap = HUBS.groupby(CELL)["accuracy"].mean() - paper_table().set_index(CELL)["accuracy"]
    assert gap.count() == 24 and gap.index[gap < -0.02].tolist() == [("cifar10", "cross_entropy", "dot")]


def test_the_dot_product_has_hubs_and_the_worst_explanations():
    means = HUBS.groupby(CELL)[["skewness", "ist"]].mean().unstack()
    assert (means["skewness", "dot"] > 20).all() and (means["ist"].idxmin(axis=1) == "dot").all()
    assert (means["skewness", "cosine"] > 20).sum() == 2


def test_joined_layers_explain_best_at_no_cost_in_accuracy():
    means = EXPLANATIONS.groupby(["dataset", "method"])[["accuracy", "ist"]].mean().unstack()
    assert (means["ist"].idxmax(axis=1) == "joined").all()
    assert (means["ist", "joined"] > paper_table().groupby("dataset")["ist"].max()).all()
    assert (means["accuracy", "joined"].round(3) >= means["accuracy", "cosine"].round(3)).all()


def test_a_small_gallery_lowers_skewness_without_merged_classes():
    skewness = recorded("unmerged").pivot(index=["dataset", "seed"], columns="gallery_share", values="skewness")
    assert len(skewness) == 6 and (skewness[0.1] < skewness[1]).all() and (skewness[1] > 20).sum() == 1


def test_dot_product_hubs_come_at_once_and_only_unit_vectors_prevent_them():
    runs = GROWTH.query("metric == 'dot'")
    by_epoch = runs.query("loss == 'cross_entropy'").groupby("epoch")["skewness"].mean()
    assert by_epoch[0] > 20 and round(by_epoch[1] / by_epoch[0]) == 3
    last = runs.query("epoch == epochs")
    assert ((last["skewness"] < 20) == (last["loss"] == "unit_vectors")).all()
    assert last.groupby("loss")["accuracy"].mean().idxmax() == "unit_vectors"


def test_euclidean_hubs_are_ties_under_the_triplet_loss_only():
    runs = dict(list(GROWTH.query("metric == 'euclidean'").groupby("loss")))
    triplet, without_relu, cross_entropy = runs["triplet"], runs["triplet, no last ReLU"], runs["cross_entropy"]
    assert triplet["skewness"].max() > 20 and triplet["skewness"].corr(triplet["zero_share"]) > 0.9
    assert triplet["skewness_shared"].max() < 4 and without_relu["skewness"].max() < 4
    assert not cross_entropy["zero_share"].any() and cross_entropy["skewness"].equals(cross_entropy["skewness_shared"])
    assert cross_entropy.query("epoch == epochs")["skewness"].between(4, 20).all()


def test_the_anchor_cures_the_hubs_of_the_papers_model_at_equal_accuracy():
    runs = recorded("retrieval").query("size == '3'").set_index("seed")
    plain, anchored = runs.query("anchor == 0"), runs.query("anchor > 0")
    assert (plain["hub_share_0"] < 0.01).all() and (plain["hub_share_1"] > 0.1).all()
    assert (plain["hub_share"] > 0.25).all()
    assert len(anchored) == len(plain) == 5 and (anchored["hub_share"] < 0.1).all()
    assert ((anchored[["accuracy", "ist"]] - plain[["accuracy", "ist"]]).mean() > 0).all()
    assert (runs["random_change"] < -0.13).all()


def test_hubs_take_the_evidence_of_the_small_bert_and_not_of_the_default():
    shares = recorded("corpus_size").groupby("model")["hub_share"]
    assert shares.min()["paper"] > 0.8 and shares.max()["default"] < 0.1


def test_evidence_costs_the_papers_model_no_accuracy():
    means = recorded("retrieval").query("model == 'paper' and anchor == 0").groupby("size")["accuracy"].mean()
    assert means["alone"] < means["0"] < means["3"]


def test_the_default_gains_with_every_corpus_and_most_with_few_labels():
    sweep = recorded("corpus_size").query("model == 'default' and size != 'alone'")
    assert (sweep.groupby("n_corpus")["accuracy"].mean().diff().dropna() > 0).all()
    means = recorded("few_labels").groupby(["dataset", "n_labelled", "size"])["accuracy"].mean().unstack()
    gains = 100 * (means["all"] - means["alone"])
    assert (gains.groupby("dataset").diff().dropna() < 0).all()
    assert gains[:, 50].round().to_dict() == {"ag_news": 6, "20newsgroups": 12}


def test_random_documents_cost_the_default_little():
    cost = -100 * recorded("few_labels").groupby(["dataset", "n_labelled"])["random_change"].mean()
    assert cost["ag_news"].max() < 6 and cost["20newsgroups"].loc[200:].max() < 1
