"""The first call, growth with the size, and the approximate search: python benchmarks/scale.py [PART]...

The parts are first_call, growth and approximate; gpu runs only where there is a CUDA device.
"""

import os
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
from common import report, timed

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
        ("hubnotes, first ever (compiles)", ours, 20_000),
        ("hubnotes", ours, 20_000),
        ("faiss", theirs, 20_000),
    ]:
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


def approximate(folder):
    """Leave-one-out. The recall is checked against the whole exact result."""
    rows = curved(folder / "rows.npy", 300_000)
    for count in (50_000, 300_000):
        hn.knn(rows[:10_000], approximate=0.5, device="cpu")
        exact_seconds, exact = timed(lambda count=count: hn.knn(rows[:count], device="cpu"))
        for target in (0.8, 0.95):
            seconds, found = timed(lambda count=count, target=target: hn.knn(rows[:count], approximate=target))
            yield {
                "vectors": count,
                "target": target,
                "reported recall": found.recall,
                "true recall": float((found.distances <= exact.distances[:, -1:]).mean()),
                "skewness": hn.hubness(found).skewness,
                "exact skewness": hn.hubness(exact).skewness,
                "seconds": seconds,
                "exact seconds": exact_seconds,
            }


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

    parts = {part.__name__: part for part in (first_call, growth, approximate, *[gpu] * is_available())}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            report(name, parts[name](Path(scratch)))
