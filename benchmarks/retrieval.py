"""Embedding beside sentence-transformers, and the default classifier beside the paper's model, on AG News.

python benchmarks/retrieval.py [embedding] [classifiers]
"""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from common import report, timed

import hubnotes as hn
from hubnotes.encoders.quantised import Int8Encoder
from hubnotes.experiments.classifiers import runs
from hubnotes.experiments.profiles import read_settings
from hubnotes.experiments.retrieval import draw

ONNX_PEER = """
import json, sys, time
from sentence_transformers import SentenceTransformer
model, texts = SentenceTransformer(sys.argv[1], backend="onnx", model_kwargs={"export": True}), json.load(sys.stdin)
model.encode(texts[:32])
started = time.perf_counter()
model.encode(texts)
print(time.perf_counter() - started)
"""


def embedding():
    """`embed` gives the true vectors, and the classifier int8 ones. Loading is left out; building the int8 graph is
    not."""
    from sentence_transformers import SentenceTransformer

    news, posts, questions = (hn.load_dataset(name).items for name in ("ag_news", "20newsgroups", "banking77"))
    for name, source, texts in [
        ("sentence-transformers/all-MiniLM-L6-v2", "AG News", list(news[-1500:])),
        ("sentence-transformers/all-MiniLM-L6-v2", "20 Newsgroups", list(posts[::50])),
        ("intfloat/e5-small-v2", "AG News", list(news[-800:])),
        ("intfloat/e5-small-v2", "Banking77", list(questions[::4])),
    ]:
        encoder, peer = hn.PretrainedEncoder(name), SentenceTransformer(name)
        hn.embed(encoder, texts[:32]), peer.encode(texts[:32])
        theirs, expected = timed(partial(peer.encode, texts))
        row = {"model": name.partition("/")[2], "data": source, "texts": len(texts)}
        row |= {"sentence-transformers seconds": theirs}
        for kind, module in {"embed": encoder, "int8": Int8Encoder(encoder)}.items():
            ours, vectors = timed(partial(hn.embed, module, texts, progress=False))
            row |= {f"{kind} ratio": theirs / ours, f"{kind} lowest cosine": float(np.vecdot(vectors, expected).min())}
        yield row | {"its ONNX back end ratio": theirs / onnx_seconds(name, texts)}


def onnx_seconds(name, texts):
    """That back end needs older libraries, so it runs in .venv-onnx, if there is one: pip install 'sentence-
    transformers[onnx]'."""
    if not (python := Path(__file__).parents[1] / ".venv-onnx/bin/python").exists():
        return np.nan
    printed = subprocess.check_output([python, "-c", ONNX_PEER, name], input=json.dumps(texts), text=True)
    return float(printed.split()[-1])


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
