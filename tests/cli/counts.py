import numpy as np
import scipy.sparse


def lineage_counts(n_cells, n_genes, seed=0):
    """Counts of cells of very unequal depth, whose first tenth of genes pass in waves, and their times."""
    rng = np.random.default_rng(seed)
    time, n_waves = rng.uniform(size=n_cells), n_genes // 10
    logs = np.tile(rng.normal(size=n_genes), (n_cells, 1))
    logs[:, :n_waves] += 2.5 * np.exp(-((time[:, None] - rng.uniform(size=n_waves)) ** 2) / 0.06)
    shares = np.exp(logs) / np.exp(logs).sum(1, keepdims=True)
    return scipy.sparse.csr_array(rng.poisson(shares * n_genes * rng.lognormal(0, 0.6, (n_cells, 1)))), time
