"""The figures of the page on trajectories: ``python -m benchmarks.trajectories_accuracy [PART...]``.

The parts are ``nulls``, ``worm`` and ``fates``. The second reads TORCHID_DATA.
"""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
from scipy.stats import f as fisher, false_discovery_control
from sklearn.decomposition import PCA

import torchid

LEVEL = 0.05


def expression(rng, n_cells=1000, n_genes=600, changing=0.3, strength=1.0, forked=True):
    """The cells' times and lineages; the genes' means, and kinds: 0 constant, 1 timed, 2 on one branch."""
    time, lineage = rng.random((n_cells, 1)), rng.integers(1 + forked, size=(n_cells, 1))
    kind = (rng.random(n_genes) < changing) * rng.integers(1, 2 + forked, size=n_genes)
    centre, side = rng.random(n_genes), rng.integers(2, size=n_genes)
    timed = np.where(side, np.tanh(4 * (time - centre)), 2 * np.exp(-(((time - centre) / 0.3) ** 2)) - 1)
    branched = (4 * time - 1.6).clip(0) * (lineage == side)
    sizes = strength * rng.uniform(0.3, 1, n_genes) * rng.choice([-1, 1], n_genes)
    return time[:, 0], lineage[:, 0], sizes * np.choose(kind, [0.0, timed, branched]), kind


def gaussian(rng, means):
    return means + rng.normal(size=means.shape)


def uneven(rng, means):
    return means + rng.standard_t(4, means.shape) * rng.lognormal(-0.4, 0.4, means.shape[1])


def modules(rng, means):
    """Five programmes, unrelated to time, each shared by a twentieth of the genes."""
    loadings = (rng.integers(20, size=means.shape[1]) == np.arange(5)[:, None]) * 0.5
    return gaussian(rng, means) + rng.normal(size=(len(means), 5)) @ loadings


def counts(rng, means):
    """The logarithm of negative binomial counts, half of the genes with a mean below 0.2."""
    rates = np.exp(means + rng.normal(-1.6, 1.8, means.shape[1]))
    return np.log1p(rng.poisson(rng.gamma(3, rates / 3)))


SCENES = {
    "fork, Gaussian noise": (gaussian, {}),
    "fork, weak signal": (gaussian, {"strength": 0.4}),
    "fork, uneven heavy-tailed noise": (uneven, {}),
    "fork, correlated noise": (modules, {}),
    "fork, sparse counts": (counts, {"n_genes": 2000}),
    "line, 3% of genes change": (gaussian, {"forked": False, "changing": 0.03}),
    "no trajectory, Gaussian": (gaussian, {"changing": 0}),
    "no trajectory, sparse counts": (counts, {"changing": 0}),
}


def plain_q_values(values, times):
    """The usual test, for comparison: F for a polynomial of degree 5 in pseudotime."""
    basis = np.linalg.qr(np.vander((times - times.mean()) / times.std(), 6, increasing=True))[0][:, 1:]
    share = ((basis.T @ values) ** 2).sum(0) / (len(values) * values.var(0)).clip(1e-12)
    return false_discovery_control(fisher.sf(share / (1 - share) * (len(values) - 6) / 5, 5, len(values) - 6))


def outcome(q_values, real):
    found = np.asarray(q_values) <= LEVEL
    return (found & ~real).sum() / max(1, found.sum()), found[real].mean() if real.any() else np.nan


def nulls(seeds=range(100, 110)):
    table = {}
    for name, (noise, settings) in SCENES.items():
        rows = []
        for seed in seeds:
            rng = np.random.default_rng(seed)
            time, _, means, kind = expression(rng, **settings)
            values = noise(rng, means)
            # Odd seeds fit the genes themselves, and even ones their principal components.
            X = values if seed % 2 and noise is not counts else PCA(20, random_state=0).fit_transform(values)
            tree = torchid.PrincipalTree().fit(X)
            root = tree.roots(X, time < 0.1)
            found = tree.trends(X, values, root).table
            plain = outcome(plain_q_values(values, tree.pseudotime(X, root)), kind > 0)
            rows.append([*outcome(found.q_value, kind > 0), *outcome(found.branch_q_value, kind > 1), *plain])
        table[name] = pd.DataFrame(rows).mean().to_numpy()
    names = pd.MultiIndex.from_product([["changes", "branches", "plain F test"], ["false share", "power"]])
    print(pd.DataFrame(table, names).T.round(3).to_string())


def worm(n_seeds=3):
    """Real genes, every other one shuffled over the cells before the principal components and the fit."""
    import anndata

    raw = anndata.read_h5ad(Path(os.environ["TORCHID_DATA"], "worm_counts.h5ad")).X
    real, rows = np.arange(raw.shape[1]) % 2 == 0, []
    logs = np.log1p(raw.multiply(np.median(raw.sum(1).A) / raw.sum(1).A).toarray(), dtype=np.float32)
    for seed in range(n_seeds):
        values = np.where(real, logs, np.random.default_rng(seed).permuted(logs, axis=0))
        X = PCA(30, random_state=0).fit_transform(values[:, np.argsort(-values.var(0))[:2000]])
        tree = torchid.PrincipalTree().fit(X)
        found = tree.trends(X, scipy.sparse.csr_array(values), tree.leaves_[0]).table
        plain = plain_q_values(values, tree.pseudotime(X, tree.leaves_[0]))
        rows.append([x for q in (found.q_value, found.branch_q_value, plain) for x in outcome(q, real)])
    names = pd.MultiIndex.from_product(
        [["changes", "branches", "plain F test"], ["false share", "real found"]]
    )
    print(pd.DataFrame(rows, columns=names).mean().round(3).to_string())


def fates(n_seeds=10):
    rows = []
    for seed in range(n_seeds):
        rng = np.random.default_rng(seed)
        time, lineage, means, _ = expression(rng, n_cells=2000, n_genes=200)
        kept = (lineage == 0) | (rng.random(len(time)) < 0.4)
        X, time, lineage = PCA(10).fit_transform(gaussian(rng, means)[kept]), time[kept], lineage[kept]
        tree = torchid.PrincipalTree().fit(X)
        root = tree.roots(X, time < 0.1)
        if len(tree.lineages(root)) != 2:
            print(f"seed {seed} is left out: its tree has {len(tree.leaves_)} leaves")
            continue
        first = [name[0] == "0" for name in tree.lineages(root, X, lineage)]
        rows.append(
            pd.DataFrame({"stated": tree.fate_probabilities(X, root)[:, first].sum(1), "true": lineage == 0})
        )
    rows = pd.concat(rows)
    print(
        rows.groupby(pd.cut(rows.stated, [-1, 0.05, 0.3, 0.6, 0.8, 0.95, 2]), observed=True).agg(
            ["mean", "size"]
        )
    )


if __name__ == "__main__":
    for part in (nulls, worm, fates):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
