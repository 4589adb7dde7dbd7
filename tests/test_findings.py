"""The findings on hubs agree with the recorded rows."""

import pandas as pd

from hubnotes.data.download import shipped
from hubnotes.experiments.paper import paper_table

CELL = ["dataset", "loss", "metric"]
HUBS, EXPLANATIONS = (pd.read_csv(shipped(f"data/{name}.csv")) for name in ("hubs", "explanations"))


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
