"""Dense float64 formulas, written without the package, to test it against."""

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from scipy.stats import norm, rankdata

METRICS = ["euclidean", "cosine", "dot"]


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def distances(queries, gallery, metric):
    queries, gallery = np.asarray(queries, dtype=np.float64), np.asarray(gallery, dtype=np.float64)
    if metric == "dot":
        return -queries @ gallery.T
    if metric == "cosine":
        return cdist(unit(queries), unit(gallery), "sqeuclidean") / 2
    return cdist(queries, gallery)


def assert_nearest(indices, scores, matrix, *, rtol=1e-9, atol=0.0):
    """The neighbours are the smallest entries of `matrix` in order, and carry those entries as their scores."""
    k = indices.shape[1]
    np.testing.assert_allclose(scores, np.sort(matrix, axis=1)[:, :k], rtol=rtol, atol=atol)
    np.testing.assert_allclose(scores, np.take_along_axis(matrix, indices, axis=1), rtol=rtol, atol=atol)
    assert all(len(set(row)) == k for row in indices.tolist())


def reduced(reduction, gallery, queries, metric, bank=None):
    """The matrix of reduced scores; NaN on the diagonal if `queries` is None."""
    name, leave_one_out = reduction.name, queries is None
    queries = gallery if leave_one_out else queries
    if name in ("centering", "whitening", "fnorm"):
        gallery, queries = (transformed(reduction, gallery, rows) for rows in (gallery, queries))
    metric = "cosine" if name == "localized_centering" else metric
    d = distances(queries, gallery, metric)
    to_bank = distances(gallery, gallery if bank is None else bank, metric)
    if leave_one_out:
        np.fill_diagonal(d, np.nan)
    if bank is None:
        np.fill_diagonal(to_bank, np.nan)
    s, s_bank = ({"euclidean": -(m**2), "cosine": 1 - m, "dot": -m}[metric] for m in (d, to_bank))
    k = getattr(reduction, "k", 1)
    near_q, near_x = np.sort(d, axis=1)[:, :k], np.sort(to_bank, axis=1)[:, :k]
    m_q, m_x = (-np.sort(-m, axis=1)[:, :k].mean(axis=1) for m in (s, s_bank))
    match name:
        case "csls":
            return -(2 * s - m_q[:, None] - m_x)
        case "nnn":
            return -(s - reduction.alpha * m_x)
        case "localized_centering":
            return -(s - m_x**reduction.gamma)
        case "inverted_softmax":
            return -(reduction.beta * s - logsumexp(np.nan_to_num(reduction.beta * s_bank, nan=-np.inf), axis=1))
        case "sinkhorn":
            kernel = np.nan_to_num(np.exp(s_bank.T / reduction.tau))
            v = np.ones(len(kernel))
            for _ in range(reduction.iterations):
                u = 1 / (v @ kernel)
                v = len(u) / len(v) / (kernel @ u)
            return -(s + reduction.tau * np.log(u))
        case "local_scaling":
            return 1 - np.exp(-(d**2) / (near_q[:, -1:] * near_x[:, -1]))
        case "nicdm":
            return d / np.sqrt(near_q.mean(axis=1)[:, None] * near_x.mean(axis=1))
        case "mutual_proximity" if reduction.empirical:
            within = distances(gallery, gallery, metric)
            farther = (d[:, None, :] > d[:, :, None] + 1e-12) & (within[None] > d[:, :, None] + 1e-12)
            return np.where(np.isnan(d), np.nan, 1 - farther.mean(axis=2))
        case "mutual_proximity":
            of_query = norm.sf(d, np.nanmean(d, axis=1)[:, None], np.nanstd(d, axis=1)[:, None])
            return 1 - of_query * norm.sf(d, np.nanmean(to_bank, axis=1), np.nanstd(to_bank, axis=1))
        case "dissim_local":
            rows = queries, gallery, gallery if bank is None else bank
            q, x, b = map(unit, rows) if metric == "cosine" else rows
            own_q = ((q - x[np.argsort(d, axis=1)[:, :k]].mean(axis=1)) ** 2).sum(axis=1)
            own_x = ((x - b[np.argsort(to_bank, axis=1)[:, :k]].mean(axis=1)) ** 2).sum(axis=1)
            return (2 * d if metric == "cosine" else d**2) - own_q[:, None] - own_x
    return d


def transformed(reduction, gallery, rows):
    if reduction.name == "centering":
        return rows - gallery.mean(axis=0)
    if reduction.name == "whitening":
        variances, axes = np.linalg.eigh(np.cov(gallery.T, bias=True))
        floor = reduction.regularization * variances.mean()
        return (rows - gallery.mean(axis=0)) @ axes / np.sqrt(variances + floor)
    normal = norm.ppf(rankdata(gallery, axis=0) / (len(gallery) + 1))
    columns = zip(rows.T, np.sort(gallery.T), np.sort(normal.T), strict=True)
    return unit(np.column_stack([np.interp(*column) for column in columns]))
