"""The audit beside faiss, and each reduction beside a plain search: python benchmarks/audit.py [audit] [reductions]

The vectors are synthetic, and shaped like sentence embeddings: clusters, a decaying spectrum and a shared direction.
The audits run through the command, start-up and the HTML page included. Peak memory needs Linux.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import report, timed

import hubnotes as hn
from hubnotes.hubs.catalogue import REDUCTIONS


def embeddings(count, dim=384):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(200, dim))[rng.integers(200, size=count)] + 1.5 * rng.normal(size=(count, dim))
    rows = (rows / np.arange(1, dim + 1) ** 0.3 + 0.2) @ np.linalg.qr(rng.normal(size=(dim, dim)))[0]
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)


def in_new_process(*command):
    """Seconds and peak memory in MB."""
    peak = "import resource, subprocess, sys; subprocess.check_output(sys.argv[1:]); "
    peak += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    seconds, printed = timed(lambda: subprocess.check_output([sys.executable, "-c", peak, *command], env=environment))
    return seconds, int(printed) // 1024


def audits(folder):
    hn.audit(embeddings(12_000), reductions=["csls"])  # compiles, once for each installation
    for count in (2000, 100_000):
        np.save(path := folder / "vectors.npy", embeddings(count))
        command = Path(sys.executable).with_name("hubnotes")
        seconds, memory = in_new_process(command, "audit", path, "--out", folder / "page.html")
        search = (
            "import faiss, numpy, sys; x = numpy.load(sys.argv[1]); faiss.knn(x, x, 11, faiss.METRIC_INNER_PRODUCT)"
        )
        peer, _ = in_new_process(sys.executable, "-c", search, path)
        yield {"vectors": count, "audit seconds": seconds, "audit peak MB": memory, "faiss leave-one-out seconds": peer}


def reductions():
    gallery, queries = np.split(embeddings(54_000), [50_000])
    plain = hn.Index(gallery)
    for name in REDUCTIONS:
        fitting, index = timed(lambda name=name: hn.Index(gallery, reduction=name))
        for each in (plain, index):
            each.search(queries[:600])
        with_it, without = (timed(lambda each=each: each.search(queries), repeats=3)[0] for each in (index, plain))
        yield {"reduction": name, "fit seconds": fitting, "search seconds": with_it, "times plain": with_it / without}


if __name__ == "__main__":
    chosen = sys.argv[1:] or ["reductions", "audit"]
    if "reductions" in chosen:
        report("reductions", reductions())
    if "audit" in chosen:
        with tempfile.TemporaryDirectory() as scratch:
            report("audit", audits(Path(scratch)))
