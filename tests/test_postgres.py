"""Files that a real PostgreSQL server writes."""

import numpy as np
import pytest

from hubnotes.data.reader import read_items
from hubnotes.data.tables import Reading

VECTORS = np.random.default_rng(0).normal(size=(30, 16)).round(4)
FIRST_ID = 2**62


@pytest.fixture(scope="module", autouse=True)
def items(psql):
    rows = (f"({FIRST_ID + n}, {1990 + n % 7}, {n / 7}, ARRAY{row.tolist()})" for n, row in enumerate(VECTORS))
    psql("CREATE TABLE items (id bigint, year int, score float8, v float8[])")
    psql(f"INSERT INTO items VALUES {', '.join(rows)}")


@pytest.mark.parametrize(
    ("name", "statement", "id_column"),
    [
        ("a.csv", "COPY items TO STDOUT CSV HEADER", "id"),
        ("a.csv", "COPY items TO STDOUT CSV", "0"),
        ("a.tsv", "COPY items TO STDOUT", "0"),
        ("a.csv", "COPY (SELECT gen_random_uuid(), to_json(v) FROM items) TO STDOUT CSV", None),
        ("a.jsonl", "SELECT row_to_json(items) FROM items", "id"),
        ("a.json", "SELECT json_agg(items) FROM items", "id"),
    ],
)
def test_every_export_gives_all_rows_with_their_ids(psql, name, statement, id_column, tmp_path):
    (tmp_path / name).write_bytes(psql(statement))
    np.testing.assert_array_equal(read_items(tmp_path / name).items.vectors, VECTORS)
    if id_column:
        ids = read_items(tmp_path / name, Reading({"id": id_column})).items.ids
        assert [int(each) for each in ids] == list(range(FIRST_ID, FIRST_ID + 30))
