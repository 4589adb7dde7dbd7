"""The first call, growth with the size, and the approximate search: python benchmarks/scale.py [PART]...

The parts are first_call, growth, graph, corners and busy; gpu runs only where there is a CUDA device.
"""

import os
import subprocess
import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import filelock
import numpy as np
from common import in_new_process, report, timed

import hubnotes as hn

FIRST_CALL = """
import sys, time, numpy as np
rows = np.random.default_rng(0).standard_normal((int(sys.argv[1]), 384), dtype=np.float32)
for _ in range(2):
    started = time.perf_counter()
    {}
    print(time.perf_counter() - started)
"""


def first_call(folder):
    """Leave-one-out in a new process, with the import."""
    ours, theirs = "import hubnotes; hubnotes.knn(rows, metric='euclidean')", "import faiss; faiss.knn(rows, rows, 11)"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(folder)}
    for name, call, count in [
        ("hubnotes", ours, 1000),
        ("faiss", theirs, 1000),
        ("hubnotes, first ever", ours, 20_000),
        ("hubnotes", ours, 20_000),
        ("faiss", theirs, 20_000),
    ]:
        for lock in folder.rglob("compiling.lock"):
            with filelock.FileLock(lock):  # waits for the process that compiles
                pass
        printed = subprocess.check_output([sys.executable, "-c", FIRST_CALL.format(call), str(count)], env=environment)
        first, second = map(float, printed.split())
        yield {"library": name, "vectors": count, "first seconds": first, "second seconds": second}


def curved(path, count, dim=384):
    """A memory-mapped file of synthetic vectors that lie near a curved surface of 16 dimensions."""
    rng, rows = np.random.default_rng(0), np.lib.format.open_memmap(path, "w+", np.float32, (count, dim))
    first, second = rng.standard_normal((16, 128), dtype="f") / 3, rng.standard_normal((128, dim), dtype="f")
    for part in np.array_split(rows, count // 50_000):
        part[:] = np.tanh(rng.standard_normal((len(part), 16), dtype="f") @ first) @ second
    rows.flush()
    return np.load(path, mmap_mode="r")


def growth(folder):
    """The memory is all that the search allocates; the mapped file's pages are the system's to drop."""
    whole = curved(folder / "rows.npy", 10_001_000)
    queries = np.array(whole[-1000:])
    hn.knn(whole[:50_000], queries, device="cpu")
    for count in (100_000, 1_000_000, 10_000_000):
        whole[:count:2, 0].sum()  # into the page cache, as far as it has room
        tracemalloc.start()
        seconds, _ = timed(lambda count=count: hn.knn(whole[:count], queries, device="cpu"))
        extra = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        size = whole[:count].nbytes
        yield {
            "vectors": count,
            "file MB": size >> 20,
            "seconds": seconds,
            "extra MB": extra >> 20,
            "share": extra / size,
        }


def graph(_):
    for dataset, fewest in {"fashion_mnist": 12, "cifar10": 22}.items():
        yield from ({"data": dataset} | row for row in graph_beside_peer(dataset, fewest))


def graph_beside_peer(dataset, fewest):
    """Leave-one-out under the cosine, beside PyNNDescent with the fewest neighbours that reach the same target."""
    from pynndescent import NNDescent
    from search_cases import picture_places

    rows = picture_places(dataset, 20_000)
    hn.knn(rows[:40_000], approximate=0.99), NNDescent(rows[:3000], metric="cosine")  # both compile
    exact_seconds, exact = timed(lambda: hn.knn(rows, device="cpu"))
    row = {"vectors": len(rows), "exact seconds": exact_seconds, "exact skewness": hn.hubness(exact).skewness}

    def measures(indices, seconds):
        found = hn.Neighbors(indices, n_gallery=len(rows))
        recall = (indices[:, :, None] == exact.indices[:, None]).any(axis=2).mean()
        return row | {"seconds": seconds, "true recall": recall, "skewness": hn.hubness(found).skewness}

    seconds, found = timed(lambda: hn.knn(rows, approximate=0.95, device="cpu"))
    yield {"library": "hubnotes"} | measures(found.indices, seconds) | {"reported recall": found.recall}
    for count in range(fewest, 51, 2):
        seconds, peer = timed(lambda count=count: NNDescent(rows, metric="cosine", n_neighbors=count, random_state=0))
        lists = peer.neighbor_graph[0]
        others = np.argsort(lists == np.arange(len(rows))[:, None], axis=1, kind="stable")[:, :10]
        yield {"library": f"PyNNDescent, {count}"} | (last := measures(np.take_along_axis(lists, others, 1), seconds))
        if last["true recall"] >= 0.95:
            return


def corners(_):
    """Each as a multiple of the plain case."""
    rng = np.random.default_rng(0)
    for count, reduction in [(30_000, None), (8000, "mutual_proximity")]:
        rows = rng.standard_normal((count, 64), dtype="f")
        with_copies = np.where(rng.random((count, 1)) < 0.3, rows[0], rows)
        plain, copies = (
            timed(partial(hn.knn, each, reduction=reduction), repeats=2)[0] for each in (rows, with_copies)
        )
        yield {"case": f"30% copies of one row, {reduction or 'no reduction'}", "times": copies / plain}

    def add(count):
        index = hn.Index(rows[:1])
        for row in rows[1:count]:
            index.add([row])
        return index.search(rows[:1])

    yield {"case": "8,000 single adds, over 800", "times": timed(partial(add, 8000))[0] / timed(partial(add, 800))[0]}


def busy(folder):
    """`hubnotes run hubs` alone, and beside one process that spins."""
    command = [Path(sys.executable).with_name("hubnotes"), "run", "hubs", "--out", folder, "-p", "store"]
    alone, _ = in_new_process(*command, folder / "alone")
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinning:
        try:
            beside, _ = in_new_process(*command, folder / "beside")
        finally:
            spinning.kill()
    yield {"alone seconds": alone, "beside seconds": beside, "times": beside / alone}


def gpu(_):
    """Both sides start from arrays on the host."""
    import torch

    def with_torch(gallery, queries):
        rows, blocks = torch.from_numpy(gallery).cuda(), torch.from_numpy(queries).cuda().split(2**28 // len(gallery))
        return torch.cat([torch.cdist(block, rows).topk(10, largest=False).indices for block in blocks]).cpu().numpy()

    for count in (100_000, 1_000_000):
        pair = np.split(np.random.default_rng(0).standard_normal((count + 50_000, 384), dtype="f"), [count])
        ours, found = timed(lambda pair=pair: hn.knn(*pair, metric="euclidean", device="cuda"), repeats=3)
        theirs, indices = timed(lambda pair=pair: with_torch(*pair), repeats=3)
        row = {"gpu": torch.cuda.get_device_name(), "vectors": count, "hubnotes seconds": ours, "torch seconds": theirs}
        yield row | {"ratio": theirs / ours, "same": float((found.indices == indices).mean())}


if __name__ == "__main__":
    from torch.cuda import is_available

    parts = {part.__name__: part for part in (first_call, growth, graph, corners, busy, *[gpu] * is_available())}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            report(name, parts[name](Path(scratch)))
