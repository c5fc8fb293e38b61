"""The neighbour search, alone and as a whole TwoNN fit, beside the exact searches of other libraries."""

from functools import partial

import numpy as np

from benchmarks.harness import Job

# FAISS's bundled OpenBLAS may otherwise pick a kernel several times slower.
FAISS_AT_ITS_BEST = {"FAISS flat": {"OPENBLAS_CORETYPE": "SkylakeX"}}


def manifold(n_points, n_features, dimension, dtype=np.float32):
    from torchid.datasets import random_manifold

    return random_manifold(n_points, dimension, n_features, random_state=0).numpy().astype(dtype)


def noise(n_points, n_features):
    return np.random.default_rng(0).standard_normal((n_points, n_features), np.float32)


def clusters(n_points, n_features):
    """Fifty blobs whose sizes and widths each span two decades."""
    rng = np.random.default_rng(0)
    sizes = np.geomspace(1, 100, 50)
    blob = rng.choice(50, n_points, p=sizes / sizes.sum())
    widths = rng.permutation(np.geomspace(0.01, 1, 50))[blob, None]
    return (rng.normal(size=(50, n_features))[blob] * 3 + widths * noise(n_points, n_features)).astype(
        np.float32
    )


def heavy_tails(n_points, n_features):
    return np.random.default_rng(0).standard_t(2, (n_points, n_features))


def repeated(n_points, n_features):
    return manifold(500, n_features, 8)[np.random.default_rng(0).zipf(1.5, n_points) % 500]


def one_hot(n_points, n_features):
    return np.eye(n_features, dtype=np.float32)[np.random.default_rng(0).integers(n_features, size=n_points)]


def bits(n_points, n_features):
    return (manifold(n_points, n_features, 12) > 0).astype(np.float32)


def our_search(X, k, metric="euclidean"):
    import torchid

    return torchid.knn(X, k, metric).distances


def sklearn_search(X, k, metric="euclidean"):
    from sklearn.neighbors import NearestNeighbors

    return NearestNeighbors(n_neighbors=k, metric=metric, n_jobs=-1).fit(X).kneighbors()[0]


def tree_search(X, k):
    from scipy.spatial import cKDTree

    return cKDTree(X).query(X, k + 1, workers=-1)[0][:, 1:]


def faiss_search(X, k):
    import faiss

    return np.sqrt(faiss.knn(X, X, k + 1)[0][:, 1:])


def our_twonn(X):
    import torchid

    return float(torchid.TwoNN().fit(X).dimension_)


def twonn_on(search, X):
    log_ratios = np.sort(np.diff(np.log(search(X, 2).astype(float)))[:, 0])[: int(0.9 * len(X))]
    return log_ratios @ -np.log1p(-np.arange(1, len(log_ratios) + 1) / len(X)) / (log_ratios @ log_ratios)


def skdim_twonn(X):
    from skdim.id import TwoNN

    return TwoNN().fit(X).dimension_


def same_distances(data, ours, theirs):
    # The peers expand the squared norm in the data's precision, which leaves this much error.
    return np.allclose(ours, theirs, rtol=1e-3, atol=1e-3 * np.abs(data).mean())


TWONN_PEERS = {
    "scikit-learn": partial(twonn_on, sklearn_search),
    "cKDTree": partial(twonn_on, tree_search),
    "FAISS flat": partial(twonn_on, faiss_search),
    "scikit-dimension": skdim_twonn,
}


def twonn(n_points, n_features, dimension, targets):
    return Job(
        f"TwoNN, {n_points:,} x {n_features}, d = {dimension}",
        partial(manifold, n_points, n_features, dimension),
        our_twonn,
        {peer: TWONN_PEERS[peer] for peer in targets},
        target=targets,
        environment=FAISS_AT_ITS_BEST,
    )


def search(kind, data, n_points, n_features, k, metric="euclidean"):
    tree = {"cKDTree": partial(tree_search, k=k)} if n_features <= 16 else {}
    return Job(
        f"`knn`, k = {k}, {n_points:,} x {n_features:,}, {kind}",
        partial(data, n_points, n_features),
        partial(our_search, k=k, metric=metric),
        {"scikit-learn": partial(sklearn_search, k=k, metric=metric)} | tree,
        same_distances,
    )


SMOOTH = partial(manifold, dimension=10)
JOBS = [
    twonn(20_000, 768, 16, {"scikit-learn": 3, "FAISS flat": None}),
    twonn(50_000, 64, 8, {"scikit-learn": 5, "cKDTree": 5, "FAISS flat": 2}),
    twonn(200_000, 64, 8, {"scikit-learn": 15}),
    twonn(100_000, 3, 2, {"scikit-dimension": 1}),
    twonn(500, 10, 4, {"scikit-dimension": 1}),
    twonn(100_000, 64, 8, {}),
    twonn(1_000_000, 64, 8, {}),
    search("full-rank noise", noise, 20_000, 256, 10),
    search("clusters", clusters, 30_000, 50, 15),
    search("heavy tails, float64", heavy_tails, 20_000, 20, 10),
    search("500 distinct rows", repeated, 30_000, 64, 10),
    search("a surface", partial(manifold, dimension=2), 100_000, 10, 10),
    search("d = 6", partial(manifold, dimension=6), 100_000, 10, 10),
    search("large k", SMOOTH, 10_000, 100, 250),
    search("wide", SMOOTH, 1000, 20_000, 10),
    search("cosine", SMOOTH, 20_000, 384, 10, "cosine"),
    search("Manhattan", SMOOTH, 10_000, 64, 10, "manhattan"),
    search("Hamming", bits, 5000, 256, 10, "hamming"),
    search("one-hot", one_hot, 10_000, 2000, 10),
    search("bits, Manhattan", bits, 10_000, 256, 10, "manhattan"),
]
