"""The neighbour search, alone and as a whole TwoNN fit, beside the exact searches of other libraries.

The first jobs need the folder in ``TORCHID_DATA``, or download a model.
"""

import os
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Job


def _best_faiss_kernel():
    """FAISS's bundled OpenBLAS does not know the newest CPUs, and picks a kernel several times slower."""
    import torch

    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return {"FAISS flat": {"OPENBLAS_CORETYPE": "SkylakeX"} if wide else {}}


def public(name, key=None):
    values = np.load(Path(os.environ["TORCHID_DATA"]) / name)
    return (values if key is None else values[key]).astype(np.float32)


def token_embeddings():
    from transformers import AutoModel

    return AutoModel.from_pretrained("distilbert/distilgpt2").get_input_embeddings().weight.detach().numpy()


def image_patches(n_points):
    """Patches of 16 x 16 pixels from scikit-learn's two photographs."""
    from sklearn.datasets import load_sample_images
    from sklearn.feature_extraction.image import extract_patches_2d

    cut = partial(extract_patches_2d, patch_size=(16, 16), max_patches=n_points // 2, random_state=0)
    return np.concatenate(list(map(cut, load_sample_images().images))).reshape(n_points, -1) / np.float32(255)


def words(n_points, n_features, n_words):
    """Tf-idf of texts whose words follow Zipf's law."""
    from scipy.sparse import csr_matrix
    from sklearn.feature_extraction.text import TfidfTransformer

    columns = (n_features ** np.random.default_rng(0).random(n_points * n_words) - 1).astype(int)
    entries = np.ones(len(columns), np.float32), (np.arange(len(columns)) // n_words, columns)
    return TfidfTransformer().fit_transform(csr_matrix(entries, (n_points, n_features)))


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


def sklearn_search(X, k, metric="euclidean", n_queries=None):
    from sklearn.neighbors import NearestNeighbors

    return (
        NearestNeighbors(n_neighbors=k + 1, metric=metric, n_jobs=-1)
        .fit(X)
        .kneighbors(X[:n_queries])[0][:, 1:]
    )


def tree_search(X, k):
    from scipy.spatial import cKDTree

    return cKDTree(X).query(X, k + 1, workers=-1)[0][:, 1:]


def pykdtree_search(X, k):
    from pykdtree.kdtree import KDTree

    return KDTree(X).query(X, k + 1)[0][:, 1:]


def faiss_search(X, k, n_queries=None):
    import faiss

    return np.sqrt(faiss.knn(X[:n_queries], X, k + 1)[0][:, 1:])


def products(X, n_queries):
    """The float32 products of some rows with all, in tiles that stay in the cache, and nothing else."""
    import torch

    points = torch.from_numpy(X)
    tile = torch.empty(1024 * 1024)
    for rows in points[:n_queries].split(1024):
        for columns in points.split(1024):
            torch.mm(rows, columns.T, out=tile[: len(rows) * len(columns)].view(len(rows), -1))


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
    if theirs is None:
        return "no search"
    # The peers expand the squared norm in the data's precision, which leaves this much error.
    largest = 2 if hasattr(data, "nnz") else np.square(data).sum(1).max()
    return np.allclose(ours[: len(theirs)] ** 2, theirs**2, rtol=2e-3, atol=1e-5 * largest)


TWONN_PEERS = {
    "scikit-learn": partial(twonn_on, sklearn_search),
    "cKDTree": partial(twonn_on, tree_search),
    "FAISS flat": partial(twonn_on, faiss_search),
    "scikit-dimension": skdim_twonn,
}


def twonn(n_points, n_features, dimension, *peers):
    return Job(
        f"TwoNN, {n_points:,} x {n_features}, d = {dimension}",
        partial(manifold, n_points, n_features, dimension),
        our_twonn,
        {peer: TWONN_PEERS[peer] for peer in peers},
        environment=_best_faiss_kernel(),
        warm_up=partial(manifold, min(n_points, 12_000), n_features, dimension),
    )


def flat(kind, data, n_points, n_features, k=10):
    """Beside FAISS, and the floor of a float32 search. On large data both take only some of the queries."""
    n_queries = min(n_points, 4096 * max(1, 2**24 // (n_points * n_features)))
    return Job(
        f"`knn`, k = {k}, {n_points:,} x {n_features:,}, {kind}",
        data,
        partial(our_search, k=k),
        {
            "FAISS flat": partial(faiss_search, k=k, n_queries=n_queries),
            "half the products": partial(products, n_queries=n_queries),
        },
        same_distances,
        warm_up=partial(noise, 10_000, 50),
        environment=_best_faiss_kernel(),
        work={"FAISS flat": n_queries / n_points, "half the products": 2 * n_queries / n_points},
    )


def with_queries(n_points, n_queries):
    """Of the sentence embeddings, the first are searched for the last."""

    def ours(X):
        import torchid

        return torchid.knn(X[:n_points], 10, queries=X[-n_queries:]).distances

    def theirs(X):
        import faiss

        return np.sqrt(faiss.knn(X[-n_queries:], X[:n_points], 10)[0])

    return Job(
        f"`knn`, k = 10, {n_queries:,} queries of {n_points:,} x 384, sentence embeddings",
        partial(public, "minilm_sentences.npy"),
        ours,
        {"FAISS flat": theirs},
        same_distances,
        environment=_best_faiss_kernel(),
    )


def few_features(kind, data, n_points, k):
    peers = {"pykdtree": partial(pykdtree_search, k=k), "cKDTree": partial(tree_search, k=k)}
    name = f"`knn`, k = {k}, {n_points:,} x 3, {kind}"
    return Job(
        name,
        partial(data, n_points, 3),
        partial(our_search, k=k),
        peers,
        same_distances,
        warm_up=partial(noise, 12_000, 3),
    )


def text(n_points, n_features, n_words):
    n_queries = min(n_points, 10**8 // n_points)
    return Job(
        f"`knn`, k = 10, {n_points:,} x {n_features:,}, sparse, {n_words} words a row, cosine",
        partial(words, n_points, n_features, n_words),
        partial(our_search, k=10, metric="cosine"),
        {"scikit-learn": partial(sklearn_search, k=10, metric="cosine", n_queries=n_queries)},
        same_distances,
        warm_up=partial(words, min(n_points, 4000), n_features, 5),
        work={"scikit-learn": n_queries / n_points},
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
PUBLIC = [
    flat("sentence embeddings", partial(public, "minilm_sentences.npy"), 10_000, 384),
    flat("activations of distilgpt2", partial(public, "distilgpt2_h0_mean.npy"), 4000, 768),
    flat("image features of DINOv2", partial(public, "dinov2_layer1_cls.npy"), 2000, 384),
    flat("principal components of cells", partial(public, "trajectories.npz", "worm/X"), 1805, 30),
    with_queries(8000, 2000),
    with_queries(9900, 100),
]
JOBS = [
    *(PUBLIC if "TORCHID_DATA" in os.environ else []),
    flat("token embeddings of distilgpt2", token_embeddings, 50_257, 768),
    flat("image patches", partial(image_patches, 100_000), 100_000, 768),
    flat("noise", partial(noise, 30_000, 50), 30_000, 50),
    flat("noise", partial(noise, 40_000, 128), 40_000, 128),
    flat("noise", partial(noise, 20_000, 384), 20_000, 384),
    few_features("noise", noise, 200_000, 10),
    few_features("a surface", partial(manifold, dimension=2), 200_000, 10),
    few_features("noise", noise, 200_000, 2),
    text(1000, 30_000, 50),
    text(10_000, 30_000, 50),
    text(100_000, 100_000, 50),
    twonn(20_000, 768, 16, "scikit-learn", "FAISS flat"),
    twonn(50_000, 64, 8, "scikit-learn", "cKDTree", "FAISS flat"),
    twonn(200_000, 64, 8, "scikit-learn"),
    twonn(100_000, 3, 2, "scikit-dimension"),
    twonn(500, 10, 4, "scikit-dimension"),
    twonn(1_000_000, 64, 8),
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
