"""Made-up search tasks whose true gains can be had from as many new queries as wanted."""

import numpy as np

DIM = 24


def asking_for(documents, wanted, rng, *, shift=0.6, skew=2.0):
    """Queries that are their document, plus a shared shift, plus noise that is `skew` in four directions."""
    spread = np.where(np.arange(documents.shape[1]) < 4, skew, 1.0)
    return documents[wanted] + shift + spread * rng.normal(size=(len(wanted), documents.shape[1]))


def paired(count, seed, **options):
    """Documents, and one query for each."""
    rng = np.random.default_rng(seed)
    documents = rng.normal(size=(count, DIM))
    return documents, asking_for(documents, np.arange(count), rng, **options)


def ndcg(indices, wanted):
    """For one relevant item a query."""
    return float(
        ((indices == np.asarray(wanted)[:, None]) / np.log2(np.arange(indices.shape[1]) + 2)).sum(axis=1).mean()
    )
