"""Trends beside scFates, which needs R with mgcv; and the times of fates, maps and their quality table."""

import contextlib
import io
from functools import partial

import numpy as np
import scipy.sparse

from benchmarks.harness import Job
from benchmarks.trajectories_accuracy import counts, expression

PEER_GENES = 25


def cells(n_cells, n_genes):
    """Sparse logged counts along a fork, ten components of their means with noise, a tree, and its root."""
    import torchid

    rng = np.random.default_rng(0)
    time, _, means, _ = expression(rng, n_cells, 500)
    blocks = [scipy.sparse.csr_array(counts(rng, means).astype(np.float32)) for _ in range(n_genes // 500)]
    X = means @ np.linalg.svd(means[:500], full_matrices=False)[2][:10].T + rng.normal(size=(n_cells, 10))
    tree = torchid.PrincipalTree().fit(X)
    return X, scipy.sparse.hstack(blocks, format="csr"), tree, tree.roots(X, time < 0.1), time


def trends(data):
    X, values, tree, root, _ = data
    return tree.trends(X, values, root).table["effect"].to_numpy()[:PEER_GENES]


_PEER_TREES = {}


def scfates(data):
    """Only its test of association, in one process, on a tree that it fitted in the untimed first call."""
    import anndata
    import scFates

    X, values, *_, time = data
    n_genes = PEER_GENES if _PEER_TREES else 4
    with contextlib.redirect_stdout(io.StringIO()):
        if not _PEER_TREES:
            adata = _PEER_TREES["fork"] = anndata.AnnData(values[:, :PEER_GENES].toarray(), obsm={"X_pca": X})
            scFates.tl.tree(
                adata, Nodes=30, use_rep="X_pca", method="ppt", ppt_sigma=1, ppt_lambda=20, seed=0
            )
            scFates.tl.root(adata, int((np.exp(-20 * time) @ adata.obsm["X_R"]).argmax()))
            scFates.tl.pseudotime(adata, seed=0)
        adata = _PEER_TREES["fork"][:, :n_genes].copy()
        scFates.tl.test_association(adata)
    return adata.var["A"].to_numpy()


def fates(data):
    X, _, tree, root, _ = data
    return tree.fate_probabilities(X, root).mean(0)


def embeddings(n_rows=20_000):
    """A 12-dimensional cloud in 384 features, and a map of it."""
    import torchid

    X = torchid.datasets.random_manifold(n_rows, 12, 384, random_state=0).numpy()
    emap = torchid.ElasticMap().fit(X)
    return X, emap, emap.project(X)


def fit_map(data):
    import torchid

    return torchid.ElasticMap().fit(data[0]).energy_


def quality(data):
    import torchid

    X, _, P = data
    return torchid.metrics.quality_table(X, {"map": P}, X[:, 0] > 0).shape


def roll(n_rows):
    from sklearn.datasets import make_swiss_roll

    return make_swiss_roll(n_rows, noise=0.2, random_state=0)[:1]


SMALL = partial(cells, 500, 500)
WIDE = {"data": embeddings, "warm_up": partial(embeddings, 3000)}
JOBS = [
    Job(
        "Trends, 5,000 cells x 5,000 sparse genes",
        partial(cells, 5000, 5000),
        trends,
        {"scFates, test_association": scfates},
        lambda data, ours, theirs: f"effects correlate {np.corrcoef(ours, theirs)[0, 1]:.2f}",
        warm_up=partial(cells, 5000, 500),
        work={"scFates, test_association": PEER_GENES / 5000},
    ),
    Job("Trends, 10,000 cells x 20,000 sparse genes", partial(cells, 10_000, 20_000), trends, warm_up=SMALL),
    Job("Fate probabilities, 50,000 x 10", partial(cells, 50_000, 500), fates, warm_up=SMALL),
    Job("Map of a Swiss roll, 10,000 x 3", partial(roll, 10_000), fit_map, warm_up=partial(roll, 300)),
    Job("Map, 20,000 x 384", ours=fit_map, **WIDE),
    Job("Its transform", ours=lambda data: data[1].transform(data[0]).shape, **WIDE),
    Job("Its quality table", ours=quality, **WIDE),
]
