"""Time one library on the vectors in a folder, index building included. search.py starts one process for each."""

import json
import sys
import time
from pathlib import Path

import numpy as np


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def with_hubnotes(gallery, queries, k, metric):
    import hubnotes as hn

    return hn.knn(gallery, queries, k=k, metric=metric).indices


def with_float32_tiles(gallery, queries, k, metric):
    """hubnotes as it runs on a processor without fast int8."""
    from hubnotes.search import int8

    int8.INSTRUCTIONS = None
    return with_hubnotes(gallery, queries, k, metric)


def with_faiss(gallery, queries, k, metric):
    import faiss

    if metric == "cosine":
        gallery, queries = gallery.copy(), queries.copy()
        faiss.normalize_L2(gallery)
        faiss.normalize_L2(queries)
    return faiss.knn(queries, gallery, k, faiss.METRIC_L2 if metric == "euclidean" else faiss.METRIC_INNER_PRODUCT)[1]


def with_scikit_learn(gallery, queries, k, metric):
    from sklearn.neighbors import NearestNeighbors

    if metric == "cosine":  # its Euclidean code is the faster, and ranks unit vectors alike
        gallery, queries = unit(gallery), unit(queries)
    return NearestNeighbors(n_neighbors=k, algorithm="brute").fit(gallery).kneighbors(queries, return_distance=False)


def with_torch(gallery, queries, k, metric):
    import torch

    gallery, queries = torch.from_numpy(unit(gallery) if metric == "cosine" else gallery), torch.from_numpy(queries)
    bias = -gallery.square().sum(dim=1) / 2 if metric == "euclidean" else torch.zeros(len(gallery))
    return torch.cat([torch.addmm(bias, block, gallery.T).topk(k).indices for block in queries.split(256)]).numpy()


LIBRARIES = {
    "hubnotes": with_hubnotes,
    "hubnotes, float32 tiles": with_float32_tiles,
    "faiss": with_faiss,
    "faiss, BLAS kernel set": with_faiss,
    "scikit-learn": with_scikit_learn,
    "torch": with_torch,
}

if __name__ == "__main__":
    library, folder = sys.argv[1], Path(sys.argv[2])
    search, seconds = LIBRARIES[library], {}
    if library.startswith("hubnotes"):
        import hubnotes.search.tiled  # noqa: F401  (so that the warm-up compiles the tuned path)
    for number, (k, metric) in json.loads((folder / "cases.json").read_text()).items():
        if (library, metric) == ("scikit-learn", "dot"):  # it has no such metric
            continue
        gallery, queries = (np.load(folder / f"{number}-{side}.npy") for side in ("gallery", "queries"))
        search(gallery[:5000], queries[:500], k, metric)
        runs = []
        while len(runs) < 3 and sum(runs) < 2.5:
            started = time.perf_counter()
            found = search(gallery, queries, k, metric)
            runs.append(time.perf_counter() - started)
        seconds[number] = min(runs)
        np.save(folder / f"{number}-{library}.npy", found)
    print(json.dumps(seconds))
