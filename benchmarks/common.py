"""What the benchmarks share: the clock, and result files that name their machine."""

import platform
import time
from pathlib import Path

import pandas as pd
from llvmlite.binding import get_host_cpu_name

from hubnotes.data.tables import to_safe_csv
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


def report(name, rows):
    """Print the rows as they come, and keep them in results/NAME.csv."""
    machine = f"{platform.machine()} {get_host_cpu_name()}, {thread_count()} threads"
    collected = []
    for row in rows:
        print({key: round(value, 3) if isinstance(value, float) else value for key, value in row.items()}, flush=True)
        collected.append(row | {"machine": machine})
    table = pd.DataFrame(collected)
    write_text(RESULTS / f"{name}.csv", to_safe_csv(table.round(4)))
    return table
