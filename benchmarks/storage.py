"""What a graph index and smaller number types cost an exported fix: python benchmarks/storage.py

The fixes are fitted on one half of a real task, and serve the other half.
"""

import faiss
import numpy as np
from common import report

import hubnotes as hn
from hubnotes.experiments.search_grid import halves
from hubnotes.experiments.search_spaces import load_space

SPACES = ("titles/minilm", "titles/glove", "tatoeba_jpn/mbert")
INNER, L2 = faiss.METRIC_INNER_PRODUCT, faiss.METRIC_L2
STORES = {  # faiss's name for the index, and its metric
    "HNSW, inner product": ("HNSW32", INNER),
    "HNSW, L2": ("HNSW32", L2),
    "float16": ("SQfp16", INNER),
    "int8, a range for each column": ("SQ8", INNER),
    "int8, a range for each column, L2": ("SQ8", L2),
    "int8, one range": (None, INNER),
}


def search(gallery, queries, name, metric):
    if name is None:
        name, gallery = "Flat", np.round(127 * gallery / np.abs(gallery).max())
    index = faiss.index_factory(gallery.shape[1], name, metric)
    index.train(gallery)
    index.add(gallery)
    if name.startswith("HNSW"):
        index.hnsw.efSearch = 64
    return hn.Neighbors(index.search(queries, 10)[1], n_gallery=len(gallery))


def costs():
    for space in SPACES:
        fitting, testing = halves(*load_space(space), seed=0)
        fixes = {
            "none": hn.fit_fix(fitting.documents),
            "nicdm": hn.fit_fix(fitting.documents, reduction="nicdm", bank=fitting.queries),
            "the audit's": hn.audit(fitting.documents, fitting.queries, relevant=fitting.relevant).fix,
        }
        for name, fix in fixes.items():
            gallery, queries = fix.gallery_vectors(testing.documents), fix.query_vectors(testing.queries)
            exact = hn.knn(testing.documents, testing.queries, reduction=fix)
            for store, settings in STORES.items():
                found = search(gallery, queries, *settings)
                shared = (found.indices[:, :, None] == exact.indices[:, None]).any(axis=2).mean()
                change = 100 * (testing.ndcg(found) - testing.ndcg(exact))
                yield {"space": space, "fix": name, "store": store, "top ten kept": shared, "nDCG points": change}


if __name__ == "__main__":
    report("storage", costs())
