"""Exact search beside faiss-cpu flat, scikit-learn and torch: python benchmarks/search.py

Each library runs in a process of its own, warmed up, with the best of up to three runs. The real vectors come from the
`cpu` profile's data sets and trainings, which are downloaded and run if they are not in HUBNOTES_DATA.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import report
from search_worker import LIBRARIES

import hubnotes as hn
from hubnotes.data.public import load_glove
from hubnotes.experiments.profiles import read_settings
from hubnotes.experiments.trainings import trainings
from hubnotes.search.int8 import INSTRUCTIONS

PEERS = [library for library in LIBRARIES if not library.startswith("hubnotes")]


def trained(dataset, loss, metric):
    training = next(trainings(read_settings("hubs", "cpu", datasets=dataset, losses=loss, metrics=metric, seeds=0)))
    vectors = training.vectors()
    return vectors[training.gallery], vectors[training.queries]


def split(rows, n_queries):
    rows = np.random.default_rng(0).permutation(rows.reshape(len(rows), -1)).astype(np.float32)
    return rows[n_queries:], rows[:n_queries]


def normal(count, dim, n_queries):
    return split(np.random.default_rng(0).standard_normal((count + n_queries, dim), dtype=np.float32), n_queries)


def cases():
    yield "ResNet-18, Fashion-MNIST", "euclidean", trained("fashion_mnist", "cross_entropy", "dot")
    yield "ResNet-18, CIFAR-10", "dot", trained("cifar10", "cross_entropy", "dot")
    yield "ResNet-18, triplet loss", "cosine", trained("fashion_mnist", "triplet", "cosine")
    yield "MNIST pixels", "euclidean", split(hn.load_dataset("mnist").items, 6000)
    yield "GloVe", "cosine", split(load_glove(50, max_words=50_000).to_numpy(), 8000)
    yield "normal", "euclidean", normal(100_000, 768, 4000)
    yield "normal", "cosine", normal(100_000, 384, 4000)
    yield "normal", "euclidean", normal(100_000, 64, 8000)


def run(library, folder):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    if library == "faiss, BLAS kernel set" and INSTRUCTIONS:  # the OpenBLAS in its wheel misjudges newer processors
        environment["OPENBLAS_CORETYPE"] = "SkylakeX" if INSTRUCTIONS.lanes == 16 else "Haswell"
    command = [sys.executable, Path(__file__).with_name("search_worker.py"), library, folder]
    return json.loads(subprocess.check_output(command, env=environment))


def rows(folder, k=10):
    described = {}
    for number, (name, metric, (gallery, queries)) in enumerate(cases()):
        np.save(folder / f"{number}-gallery.npy", gallery)
        np.save(folder / f"{number}-queries.npy", queries)
        sizes = {"gallery": len(gallery), "dim": gallery.shape[1], "queries": len(queries)}
        described[str(number)] = {"vectors": name, "metric": metric, **sizes, "k": k}
    (folder / "cases.json").write_text(json.dumps({number: (k, row["metric"]) for number, row in described.items()}))
    seconds = {library: run(library, folder) for library in LIBRARIES}
    for number, row in described.items():
        times = {library: seconds[library].get(number, np.nan) for library in LIBRARIES}
        fastest = min((peer for peer in PEERS if number in seconds[peer]), key=times.get)
        ours, theirs = (np.load(folder / f"{number}-{library}.npy") for library in ("hubnotes", fastest))
        shared = (ours[:, :, None] == theirs[:, None, :]).any(axis=2).mean()
        yield row | times | {"ratio": times[fastest] / times["hubnotes"], "shared neighbours": float(shared)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        table = report("search", rows(Path(scratch)))
    print(f"Geometric mean of the ratios to the fastest peer: {np.exp(np.log(table['ratio']).mean()):.2f}")
