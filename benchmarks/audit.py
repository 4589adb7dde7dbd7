"""The audit beside faiss, and each reduction beside a plain search: python benchmarks/audit.py [audit] [reductions]

Each audit runs in a new process, start-up included. Peak memory needs Linux. faiss's time is scaled up from 2,000
queries.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import embeddings, in_new_process, report, timed

import hubnotes as hn
from hubnotes.hubs.catalogue import REDUCTIONS


def judged_queries(gallery):
    """Up to 4,000 queries, each a document with a shared shift and uneven noise, so that the tuned fix is chosen."""
    rng = np.random.default_rng(0)
    wanted = rng.choice(len(gallery), min(4000, len(gallery) // 2), replace=False)
    noise = (0.5 + rng.normal(size=(len(wanted), gallery.shape[1]))) * rng.lognormal(0, 0.8, gallery.shape[1])
    return {"vectors": (gallery[wanted] + 2 * gallery.std() * noise).astype(np.float32), "relevant": wanted}


def audits(folder):
    hn.audit(embeddings(12_000), reductions=["csls"])  # compiles, once for each installation
    for count in (2000, 100_000, 1_000_000):
        np.save(path := folder / "vectors.npy", embeddings(count))
        command = Path(sys.executable).with_name("hubnotes")
        seconds, memory = in_new_process(command, "audit", path, "--out", folder / "page.html")
        search = "import faiss, numpy, sys, time; x = numpy.load(sys.argv[1]); started = time.perf_counter(); "
        search += "faiss.knn(x[:2000], x, 11, faiss.METRIC_INNER_PRODUCT); print(time.perf_counter() - started)"
        peer = float(subprocess.check_output([sys.executable, "-c", search, path])) * count / 2000
        row = {"vectors": count, "interface": "command", "seconds": seconds, "peak MB": memory}
        yield row | {"faiss leave-one-out seconds": peer}
        if count == 1_000_000:
            return
        np.savez(asking := folder / "queries.npz", **judged_queries(np.load(path)))
        seconds, memory = in_new_process(
            command, "audit", path, "--queries", asking, "--out", folder / "page.html", "--save-fix", folder / "fix.npz"
        )
        yield row | {
            "interface": "command, with judged queries",
            "seconds": seconds,
            "peak MB": memory,
            "faiss leave-one-out seconds": peer,
        }
        if count == 2000:
            in_python = "import hubnotes, numpy, sys; hubnotes.audit(numpy.load(sys.argv[1]))"
            for interface, words in {
                "Python, no page": (sys.executable, "-c", in_python, path),
                "papermill": (command, "run", "audit", "-p", "file", path, "--out", folder),
            }.items():
                yield row | {"interface": interface, "seconds": in_new_process(*words)[0], "peak MB": None}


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
