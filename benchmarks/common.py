"""What the benchmarks share: the clock, synthetic vectors, and result files that name their machine."""

import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from llvmlite.binding import get_host_cpu_name

from hubnotes.data.safe_csv import to_safe_csv
from hubnotes.runtime.files import write_text
from hubnotes.runtime.work import thread_count

RESULTS = Path(__file__).parent / "results"


def timed(work, repeats=1):
    """The shortest time of `repeats` calls, and the last call's result."""
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - started)
    return min(seconds), result


def embeddings(count, dim=384):
    """Synthetic, and shaped like sentence embeddings: clusters, a decaying spectrum and a shared direction."""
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


def report(name, rows):
    """Print the rows as they come, and keep them in results/NAME.csv."""
    machine = f"{platform.machine()} {get_host_cpu_name()}, {thread_count()} threads"
    collected = []
    for row in rows:
        print({key: round(value, 3) if isinstance(value, float) else value for key, value in row.items()}, flush=True)
        collected.append(row | {"machine": machine})
        write_text(RESULTS / f"{name}.csv", to_safe_csv(pd.DataFrame(collected).round(4)))
    return pd.DataFrame(collected)
