"""Time one library on the cases in a folder. search.py starts one process for each, and kiez's has no hubnotes."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import scipy.sparse


def unit(rows):
    return rows / np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]


def with_hubnotes(gallery, case):
    import hubnotes as hn
    from hubnotes.search.exact import ExactSearch

    ExactSearch._kernels_loaded = True  # as after the first large search
    options = {"metric": case["metric"], "reduction": case.get("reduction"), "device": "cpu"}
    if case["group"] == "one query":
        index = hn.Index(gallery, **options)
        return lambda queries, k: index.search(queries, k=k).indices
    bank = case["group"] == "reduction"  # kiez fits its reductions on the queries
    return lambda queries, k: hn.knn(gallery, queries, k=k, bank=queries if bank else None, **options).indices


def with_float32_tiles(gallery, case):
    """hubnotes as it runs on a processor without fast int8."""
    from hubnotes.search import int8

    int8.INSTRUCTIONS = None
    return with_hubnotes(gallery, case)


def with_faiss(gallery, case):
    import faiss

    def prepared(rows):
        if case["metric"] == "cosine":
            faiss.normalize_L2(rows := rows.copy())
        return rows

    kind, rows = faiss.METRIC_L2 if case["metric"] == "euclidean" else faiss.METRIC_INNER_PRODUCT, prepared(gallery)
    if case["group"] == "one query":
        (index := faiss.IndexFlat(rows.shape[1], kind)).add(rows)
        return lambda queries, k: index.search(prepared(queries), k)[1]
    return lambda queries, k: faiss.knn(rows if queries is gallery else prepared(queries), rows, k, kind)[1]


def with_scikit_learn(gallery, case):
    from sklearn.neighbors import NearestNeighbors

    if scipy.sparse.issparse(gallery):
        prepared, model = lambda rows: rows, NearestNeighbors(algorithm="brute", metric=case["metric"], n_jobs=-1)
    else:  # its Euclidean code is the faster, and ranks unit vectors as the cosine does
        prepared, model = unit if case["metric"] == "cosine" else np.asarray, NearestNeighbors(algorithm="brute")
    model.fit(prepared(gallery))
    return lambda queries, k: model.kneighbors(prepared(queries), k, return_distance=False)


def with_torch(gallery, case):
    import torch

    rows = torch.from_numpy(unit(gallery) if case["metric"] == "cosine" else gallery)
    bias = -rows.norm(dim=1).square() / 2 if case["metric"] == "euclidean" else torch.zeros(len(rows))

    def search(queries, k):
        blocks = torch.from_numpy(queries).split(256)
        return torch.cat([torch.addmm(bias, block, rows.T).topk(k).indices for block in blocks]).numpy()

    return search


def with_kiez(gallery, case, algorithm="Faiss"):
    from kiez import Kiez

    method, settings = {
        "csls": ("CSLS", {}),
        "nicdm": ("LocalScaling", {"method": "nicdm"}),
        "dissim_local": ("DisSimLocal", {}),
    }[case["reduction"]]
    search = {"metric": "euclidean"} | ({"algorithm": "brute"} if algorithm == "SklearnNN" else {})
    return lambda queries, k: (
        Kiez(k, algorithm, dict(search), method, dict(settings)).fit(queries, gallery).kneighbors(k)[1]
    )


LIBRARIES = {
    "hubnotes": with_hubnotes,
    "hubnotes, float32 tiles": with_float32_tiles,
    "faiss": with_faiss,
    "faiss, BLAS kernel set": with_faiss,
    "scikit-learn": with_scikit_learn,
    "torch": with_torch,
    "kiez on faiss": with_kiez,
    "kiez on scikit-learn": lambda gallery, case: with_kiez(gallery, case, "SklearnNN"),
}


def applies(library, case):
    if library.startswith("hubnotes"):
        return True
    if library.startswith("kiez") or case["group"] == "reduction":
        return library.startswith("kiez") and case["group"] == "reduction"
    return case["metric"] != "dot" if library == "scikit-learn" else not case["sparse"]


def work(library, case, gallery, queries):
    """The function to time. It builds the index too, except for single queries."""
    build, k = LIBRARIES[library], case["k"]
    if case["group"] == "one query":
        search = build(gallery, case)
        return lambda: np.vstack([search(query[None], k) for query in queries])
    if case["group"] != "leave-one-out":
        return lambda: build(gallery, case)(queries, k)
    if library.startswith("hubnotes"):
        return lambda: build(gallery, case)(None, k)
    return lambda: build(gallery, case)(gallery, k + 1)[:, 1:]


def main(library, folder):
    seconds = {}
    for number, case in json.loads((folder / "cases.json").read_text()).items():
        if not applies(library, case):
            continue
        load, suffix = (scipy.sparse.load_npz, "npz") if case["sparse"] else (np.load, "npy")
        gallery, queries = (load(folder / f"{number}-{side}.{suffix}") for side in ("gallery", "queries"))
        work(library, case, gallery[:2000], queries[:200])()
        timed, runs = work(library, case, gallery, queries), []
        while len(runs) < 30 and sum(runs) < (1.5 if len(runs) < 3 else 0.3):
            started = time.perf_counter()
            found = timed()
            runs.append(time.perf_counter() - started)
        seconds[number] = min(runs) / (len(queries) if case["group"] == "one query" else 1)
        np.save(folder / f"{number}-{library}.npy", found)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
