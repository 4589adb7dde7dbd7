"""Reading a table of 30,000 x 384 vectors, beside what one would write with pandas."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import report, timed

from hubnotes.data.reader import read_items

VECTORS = np.random.default_rng(0).standard_normal((30_000, 384), dtype=np.float32)
LISTS = pd.DataFrame({"id": range(len(VECTORS)), "embedding": VECTORS.tolist()})
# For each layout: a file's name, how it is written, and how pandas reads it.
LAYOUTS = {
    "CSV, a column a dimension": (
        "wide.csv",
        lambda path: pd.DataFrame(VECTORS).to_csv(path, index=False),
        lambda path: pd.read_csv(path).to_numpy(),
    ),
    "CSV, a column of lists": (
        "lists.csv",
        LISTS.to_csv,
        lambda path: np.array(pd.read_csv(path)["embedding"].map(json.loads).tolist()),
    ),
    "JSON Lines": (
        "lists.jsonl",
        lambda path: LISTS.to_json(path, orient="records", lines=True),
        lambda path: np.array(pd.read_json(path, lines=True)["embedding"].tolist()),
    ),
    "Parquet": ("lists.parquet", LISTS.to_parquet, lambda path: np.stack(pd.read_parquet(path)["embedding"])),
}


def compare(layout, path):
    _, write, with_pandas = LAYOUTS[layout]
    write(path)
    ours, vectors = timed(lambda: read_items(path).items.vectors, repeats=2)
    theirs, expected = timed(lambda: with_pandas(path), repeats=2)
    np.testing.assert_allclose(vectors, expected, atol=1e-9)
    return {"file": layout, "hubnotes seconds": ours, "pandas seconds": theirs, "ratio": theirs / ours}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        report("reading", (compare(layout, Path(folder, name)) for layout, (name, _, _) in LAYOUTS.items()))
