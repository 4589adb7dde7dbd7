"""The classifier beside SetFit and logistic regression: python benchmarks/few_labels.py

All get the default encoder, the same labels and the whole test set. The seconds are the processor's, on one thread,
for loading, fitting and predicting, with nothing cached. Rows that the result file has are not made again.
It needs `pip install setfit` for the rows that are missing.
"""

import tempfile
import time

import numpy as np
import pandas as pd
import torch
from common import RESULTS, report
from threadpoolctl import threadpool_limits

import hubnotes as hn
from hubnotes.experiments.classifiers import runs
from hubnotes.experiments.profiles import read_settings
from hubnotes.experiments.retrieval import draw
from hubnotes.retrieval.classifier import DEFAULT_ENCODER

# Its paper's 20 pairs a text are 1,540 steps on Banking77. On AG News they would be 4,000, and take five hours a draw.
SETFIT_STEPS = {"banking77": 1540, "ag_news": 120}
DRAWS = {"banking77": [0], "ag_news": [0, 1, 2]}
MOST_DOCUMENTS = {"banking77": 10_000, "ag_news": 4800}


def with_prefix(texts):
    return [f"query: {text}" for text in texts]


def ours(labelled, corpus, test, seed):
    classifier = hn.RetrievalClassifier(cache=False, random_state=seed, device="cpu", progress=False)
    return classifier.fit(labelled.items, labelled.classes, corpus=corpus).predict(test.items)


def logistic(labelled, _, test, seed):
    from sentence_transformers import SentenceTransformer
    from sklearn.linear_model import LogisticRegressionCV
    from sklearn.preprocessing import normalize

    model = SentenceTransformer(DEFAULT_ENCODER, device="cpu")
    known, asked = (model.encode(with_prefix(each.items)) for each in (labelled, test))
    known, asked = normalize(known - known.mean(axis=0)), normalize(asked - known.mean(axis=0))
    peer = LogisticRegressionCV(Cs=[1, 3, 10, 30, 100], cv=4, max_iter=300, random_state=seed)
    return peer.fit(known, labelled.classes).predict(asked)


def setfit(labelled, _, test, seed):
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    names, classes = np.unique(labelled.classes, return_inverse=True)
    model, rows = SetFitModel.from_pretrained(DEFAULT_ENCODER), {"text": with_prefix(labelled.items), "label": classes}
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"output_dir": folder, "save_strategy": "no", "report_to": "none", "show_progress_bar": False}
        settings = TrainingArguments(num_iterations=20, max_steps=SETFIT_STEPS[labelled.name], seed=seed, **quiet)
        Trainer(model=model, args=settings, train_dataset=Dataset.from_dict(rows)).train()
    return names[model.predict(with_prefix(test.items), as_numpy=True, use_labels=False)]


def rows():
    path = RESULTS / "few_labels.csv"
    done = pd.read_csv(path).drop(columns="machine").to_dict("records") if path.exists() else []
    yield from done
    for run in runs(read_settings("trust", "cpu", seeds=DRAWS), default=["all"]):
        name = run.dataset.name
        labelled, corpus = draw(run.pool, run.n_labelled, MOST_DOCUMENTS[name], run.seed)
        for method, work, documents in [
            (f"SetFit, {SETFIT_STEPS[name]} steps", setfit, []),
            ("logistic regression", logistic, []),
            ("hubnotes, no corpus", ours, []),
            (f"hubnotes, corpus of {len(corpus):,}", ours, corpus.items),
        ]:
            row = {"data": name, "draw": run.seed, "method": method}
            if not any(row.items() <= each.items() for each in done):
                started = time.process_time()
                right = work(labelled, documents, run.test, run.seed) == run.test.classes
                yield row | {"accuracy": right.mean(), "seconds": time.process_time() - started}


if __name__ == "__main__":
    torch.set_num_threads(1)
    with threadpool_limits(1):
        report("few_labels", rows())
