"""Exported vectors in graph indexes: faiss, pgvector and Chroma."""

import faiss
import numpy as np
import pytest
from search_worlds import paired

import hubnotes as hn

DOCUMENTS, BANK = paired(3000, 0)
QUERIES = paired(50, 1)[1]


@pytest.fixture(
    scope="module", params=[("cosine", "alignment"), ("euclidean", "nicdm"), ("cosine", "local_scaling")], ids=str
)
def exported(request):
    """The gallery's vectors, the queries', and the neighbours that the reduction itself gives."""
    options = {"metric": request.param[0], "reduction": request.param[1], "bank": BANK}
    fix = hn.fit_fix(DOCUMENTS, **options)
    return fix.gallery_vectors(DOCUMENTS), fix.query_vectors(QUERIES), hn.knn(DOCUMENTS, QUERIES, **options).indices


def agreement(found, expected):
    return np.mean([len(set(each) & set(wanted)) for each, wanted in zip(found, expected, strict=True)]) / 10


@pytest.mark.parametrize("metric", [faiss.METRIC_INNER_PRODUCT, faiss.METRIC_L2])
def test_faiss_hnsw(exported, metric):
    gallery, queries, expected = exported
    index = faiss.IndexHNSWFlat(gallery.shape[1], 32, metric)
    index.add(gallery)
    index.hnsw.efSearch = 100
    assert agreement(index.search(queries, 10)[1], expected) > 0.98


@pytest.mark.parametrize("space", ["ip", "cosine", "l2"])
def test_chroma(exported, space, tmp_path):
    import chromadb

    gallery, queries, expected = exported
    client = chromadb.PersistentClient(tmp_path, chromadb.Settings(anonymized_telemetry=False))
    collection = client.create_collection(
        "documents", configuration={"hnsw": {"space": space}}, embedding_function=None
    )
    collection.add(ids=[*map(str, range(len(gallery)))], embeddings=gallery)
    assert agreement(np.array(collection.query(queries, n_results=10)["ids"], dtype=int), expected) > 0.97


@pytest.mark.parametrize(("operator", "operator_class"), [("<#>", "ip"), ("<=>", "cosine"), ("<->", "l2")])
def test_pgvector(exported, operator, operator_class, psql):
    if not psql("SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"):
        pytest.skip("needs pgvector")
    gallery, queries, expected = exported
    psql(f"""
        CREATE EXTENSION IF NOT EXISTS vector; DROP TABLE IF EXISTS documents;
        CREATE TABLE documents (id int, v vector({gallery.shape[1]}));
        INSERT INTO documents VALUES {", ".join(f"({number}, '{row.tolist()}')" for number, row in enumerate(gallery))};
        CREATE INDEX graph ON documents USING hnsw (v vector_{operator_class}_ops);
    """)
    searches = [f"SELECT id FROM documents ORDER BY v {operator} '{row.tolist()}' LIMIT 10;" for row in queries]
    setup = "SET enable_seqscan = off; SET hnsw.ef_search = 100;"
    assert b"Index Scan using graph" in psql(f"{setup} EXPLAIN {searches[0]}")
    assert agreement(np.array(psql(setup + "".join(searches)).split(), dtype=int).reshape(-1, 10), expected) > 0.97
