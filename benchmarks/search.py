"""Exact search beside faiss-cpu flat, scikit-learn, torch and kiez: python benchmarks/search.py [GROUP]...

Each library runs in a process of its own, warmed up, and its best run counts. kiez needs an older numpy and
scikit-learn, so it is installed into .venv-kiez. With GROUPs, only those are run, and nothing is recorded.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
from common import report, timed
from numba import njit
from search_cases import GROUPS, SPREADS, cases
from search_worker import LIBRARIES, applies

from hubnotes.runtime.work import map_threads, thread_count
from hubnotes.search.int8 import GROUP, INSTRUCTIONS, PANEL, as_queries, multiply_panel, new_panels

PEERS = [library for library in LIBRARIES if not library.startswith("hubnotes")]


def python_for(library):
    if not library.startswith("kiez"):
        return sys.executable
    home = Path(__file__).parents[1] / ".venv-kiez"
    if not (home / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run(
            [home / "bin/pip", "install", "--quiet", "kiez==0.5.0", "scikit-learn<1.6", "faiss-cpu"], check=True
        )
        (home / "installed").touch()
    return home / "bin/python"


def run(library, folder):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    if library in ("faiss, BLAS kernel set", "kiez on faiss") and INSTRUCTIONS:
        # The OpenBLAS in faiss's wheel misjudges newer processors.
        environment["OPENBLAS_CORETYPE"] = "SkylakeX" if INSTRUCTIONS.lanes == 16 else "Haswell"
    command = [python_for(library), Path(__file__).with_name("search_worker.py"), library, folder]
    return json.loads(subprocess.check_output(command, env=environment | {"TQDM_DISABLE": "1"}))


def shared(ours, theirs):
    return float((ours[:, :, None] == theirs[:, None, :]).any(axis=2).mean())


def rows(folder, groups):
    described = {}
    for number, (case, gallery, queries) in enumerate(cases(groups)):
        sparse = scipy.sparse.issparse(gallery)
        for side, vectors in {"gallery": gallery, "queries": queries}.items():
            (scipy.sparse.save_npz if sparse else np.save)(folder / f"{number}-{side}", vectors)
        described[str(number)] = case | {"sparse": sparse}
    (folder / "cases.json").write_text(json.dumps(described))
    seconds = {each: run(each, folder) for each in LIBRARIES if any(applies(each, case) for case in described.values())}
    for number, case in described.items():
        times = {library: 1000 * seconds[library][number] for library in seconds if number in seconds[library]}
        fastest = min((peer for peer in PEERS if peer in times), key=times.get)
        ours, tiles, theirs = (np.load(folder / f"{number}-{each}.npy") for each in (*list(LIBRARIES)[:2], fastest))
        # The peers round to float32, which reorders the tight clusters; kiez only re-ranks the plain neighbours.
        may_differ = case["vectors"] in SPREADS or case["group"] == "reduction"
        if (ours != tiles).any() or (shared(ours, theirs) < 0.99 and not may_differ):
            raise RuntimeError(f"The answers disagree on {case}: {shared(ours, theirs):.4f} are shared with {fastest}.")
        ratios = {
            "ratio": times[fastest] / times["hubnotes"],
            "float32 ratio": times[fastest] / times["hubnotes, float32 tiles"],
        }
        yield (
            case
            | {f"{library} ms": times.get(library) for library in LIBRARIES}
            | ratios
            | {"shared": shared(ours, theirs)}
        )


@njit(nogil=True)
def multiply_often(words, starts, panels, out, repeats):
    for _ in range(repeats):
        for panel in range(len(panels)):
            multiply_panel(words, starts, panels[panel], out, panel * PANEL)


def product_rates(dim=768):
    """What the machine multiplies in a second with nothing else to do: the limit of any search by products."""
    square = np.ones((3000, 3000), dtype=np.float32)
    yield {"product": "float32, numpy", "GOP/s": 2 * 3000**3 / timed(lambda: square @ square, repeats=3)[0] / 1e9}
    if INSTRUCTIONS:
        panels, threads, repeats = new_panels(256, dim), thread_count(), 20_000
        words, starts = as_queries(panels, 0, GROUP, INSTRUCTIONS.vnni)

        def multiply(_):
            multiply_often(words[0], starts[0], panels, np.empty((GROUP, 256), dtype=np.float32), repeats)

        seconds = timed(lambda: map_threads(multiply, range(threads)), repeats=4)[0]
        yield {"product": "int8, our kernel", "GOP/s": 2 * GROUP * 256 * dim * repeats * threads / seconds / 1e9}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1:]:
            table = pd.DataFrame(rows(Path(scratch), sys.argv[1:]))
            print(table.dropna(axis=1, how="all").round(2).to_string())
        else:
            table = report("search", rows(Path(scratch), GROUPS))
            report("products", product_rates())
    print("Geometric means of the ratios to the fastest peer:")
    print(np.exp(np.log(table[["ratio", "float32 ratio"]]).groupby(table["group"], sort=False).mean()).round(2))
