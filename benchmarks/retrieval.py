"""Embedding beside sentence-transformers, and the default classifier beside the paper's model, on AG News.

python benchmarks/retrieval.py [embedding] [classifiers]
"""

import sys

import numpy as np
from common import report, timed

import hubnotes as hn
from hubnotes.experiments.classifiers import runs
from hubnotes.experiments.profiles import read_settings
from hubnotes.experiments.retrieval import draw


def embedding():
    from sentence_transformers import SentenceTransformer

    news, posts = hn.load_dataset("ag_news").items, hn.load_dataset("20newsgroups").items
    for name, source, texts in [
        ("sentence-transformers/all-MiniLM-L6-v2", "AG News", list(news[:2000])),
        ("sentence-transformers/all-MiniLM-L6-v2", "20 Newsgroups", list(posts[::40])),
        ("intfloat/e5-small-v2", "AG News", list(news[:1000])),
    ]:
        encoder, peer = hn.PretrainedEncoder(name), SentenceTransformer(name)
        hn.embed(encoder, texts[:32]), peer.encode(texts[:32])
        ours, vectors = timed(lambda encoder=encoder, texts=texts: hn.embed(encoder, texts, progress=False))
        theirs, expected = timed(lambda peer=peer, texts=texts: peer.encode(texts))
        row = {"model": name.partition("/")[2], "data": source, "texts": len(texts)}
        row |= {"hubnotes seconds": ours, "sentence-transformers seconds": theirs, "ratio": theirs / ours}
        yield row | {"lowest cosine": float(np.vecdot(vectors, expected).min())}


def fit_and_predict(model):
    """On the `cpu` profile's small BERT and the whole corpus, with no cached vectors."""
    settings = read_settings("retrieval", "cpu")
    run = runs(settings, **{model: ["all"]})[0]
    classifier = hn.RetrievalClassifier(**run.parameters | {"encoder": settings.retriever}, cache=False)
    labelled, corpus = draw(run.pool, run.n_labelled, run.n_corpus, run.seed)
    fitting, _ = timed(lambda: classifier.fit(labelled.items, labelled.classes, corpus=corpus.items))
    predicting, accuracy = timed(lambda: classifier.score(run.test.items, run.test.classes))
    return {"model": model, "fit seconds": fitting, "predict seconds": predicting, "accuracy": accuracy}


def classifiers():
    hn.Index(np.random.default_rng(0).standard_normal((20_000, 64), dtype="f"), reduction="csls")  # compiles
    return map(fit_and_predict, ("default", "paper"))


if __name__ == "__main__":
    for part in sys.argv[1:] or ["embedding", "classifiers"]:
        report(part, {"embedding": embedding, "classifiers": classifiers}[part]())
