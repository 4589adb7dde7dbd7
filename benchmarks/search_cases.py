"""The searches that are timed. Real vectors come from the `cpu` profile's data, and are computed if need be."""

from functools import cache

import numpy as np
import torch
from sklearn.feature_extraction.text import TfidfVectorizer

import hubnotes as hn
from hubnotes.data.download import data_home
from hubnotes.data.public import load_glove, split_words
from hubnotes.experiments.hubs import learn, split
from hubnotes.experiments.profiles import read_settings
from hubnotes.experiments.trainings import trainings
from hubnotes.retrieval.classifier import DEFAULT_ENCODER
from hubnotes.retrieval.vectors import TextVectors


def shuffled(rows):
    return np.random.default_rng(0).permutation(rows.reshape(len(rows), -1)).astype(np.float32)


def trained(loss, metric):
    settings = read_settings("hubs", "cpu", datasets="fashion_mnist", losses=loss, metrics=metric, seeds=0)
    return shuffled(next(trainings(settings, split, learn)).vectors())


SPREADS = {"clusters too tight for int8": 0.03, "clusters too tight for float32": 0.003}


def clusters(count, dim, spread):
    rng = np.random.default_rng(0)
    return shuffled(rng.normal(size=(4, dim))[np.arange(count) % 4] + spread * rng.normal(size=(count, dim)))


REAL = {
    "ResNet-18": lambda: trained("cross_entropy", "dot"),
    "ResNet-18, triplet loss": lambda: trained("triplet", "cosine"),
    "e5-small, AG News": lambda: shuffled(
        TextVectors(DEFAULT_ENCODER)(hn.load_dataset("ag_news").items[:28_000], keep=True)
    ),
    "MNIST pixels": lambda: shuffled(hn.load_dataset("mnist").items),
    "GloVe": lambda: shuffled(load_glove(50, max_words=50_000).to_numpy()),
    "TF-IDF, sparse": lambda: TfidfVectorizer(analyzer=split_words).fit_transform(
        hn.load_dataset("20newsgroups").items
    ),
}

# vectors, metric, gallery rows, dimensions (None for real vectors), queries, k, and perhaps a reduction
GROUPS = {
    "batch": [
        ("ResNet-18", "euclidean", 54_000, None, 4000, 10),
        ("ResNet-18", "dot", 54_000, None, 4000, 1),
        ("ResNet-18, triplet loss", "cosine", 54_000, None, 4000, 10),
        ("e5-small, AG News", "cosine", 22_000, None, 6000, 10),
        ("MNIST pixels", "euclidean", 54_000, None, 3000, 10),
        ("GloVe", "cosine", 42_000, None, 8000, 10),
        ("normal", "euclidean", 200_000, 16, 4000, 10),
        ("normal", "euclidean", 100_000, 64, 4000, 10),
        ("normal", "cosine", 20_000, 128, 8000, 20),
        ("normal", "euclidean", 100_000, 768, 2000, 10),
        ("normal", "dot", 20_000, 1536, 3000, 10),
        ("normal", "cosine", 1_000_000, 384, 1000, 10),
    ],
    "leave-one-out": [
        ("ResNet-18", "euclidean", 20_000, None, 0, 10),
        ("e5-small, AG News", "cosine", 28_000, None, 0, 10),
        ("GloVe", "cosine", 40_000, None, 0, 10),
        ("normal", "dot", 30_000, 128, 0, 10),
    ],
    "one query": [
        ("normal", "cosine", 1000, 128, 200, 10),
        ("e5-small, AG News", "cosine", 10_000, None, 200, 10),
        ("normal", "euclidean", 200_000, 384, 40, 10),
    ],
    "other": [
        ("normal", "euclidean", 1000, 16, 100, 10),
        ("normal", "cosine", 1000, 384, 1000, 10),
        ("e5-small, AG News", "cosine", 22_000, None, 4000, 100),
        ("normal", "cosine", 100_000, 384, 1, 10),
        *((name, "euclidean", 30_000, 128, 3000, 10) for name in SPREADS),
        ("TF-IDF, sparse", "cosine", 10_000, None, 1000, 10),
    ],
    "reduction": [
        ("e5-small, AG News", "euclidean", 22_000, None, 6000, 10, name) for name in ("csls", "nicdm", "dissim_local")
    ],
}


@cache
def real(name):
    return REAL[name]()


def cases(groups):
    """Each case's description, gallery and queries."""
    for group in groups:
        for name, metric, count, dim, n_queries, k, *reduction in GROUPS[group]:
            if name == "normal":
                rows = np.random.default_rng(0).standard_normal((count + n_queries, dim), dtype=np.float32)
            else:
                rows = real(name) if dim is None else clusters(count + n_queries, dim, SPREADS[name])
            case = {"group": group, "vectors": name, "metric": metric, "reduction": next(iter(reduction), None)}
            case |= {
                "gallery": count,
                "dim": rows.shape[1],
                "queries": 1 if group == "one query" else n_queries or count,
                "k": k,
            }
            yield case, rows[:count], rows[count : count + n_queries]


def picture_places(dataset, n_pictures):
    """ResNet-18's third stage at the 16 places of pictures enlarged to 64 pixels: 256 dimensions."""
    path = data_home() / f"places-{dataset}-{n_pictures}.npy"
    if not path.exists():
        net = hn.ResNet18(size=64).eval()
        stages = torch.nn.Sequential(*net.blocks[:6])
        stages.register_forward_pre_hook(lambda _, images: net.stem(*images))
        maps = hn.embed(stages, hn.load_dataset(dataset).items[:n_pictures])
        np.save(path, shuffled(maps.reshape(n_pictures, 256, -1).transpose(0, 2, 1).reshape(-1, 256)))
    return np.load(path)
