"""An elastic map of an expression matrix: its quality beside PCA's, and the coloured map.

The matrix is an .npz file with X and optionally labels, or a delimited file with a header, one row per sample
and the samples' labels in its first column. Without one, scikit-learn's breast cancer data stand in.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer

import torchid


def read(path):
    if path is None:
        data = load_breast_cancer()
        return data.data, data.target_names[data.target]
    if path.suffix == ".npz":
        with np.load(path) as file:
            return file["X"].astype(float), file.get("labels")
    table = pd.read_csv(path, sep=None, engine="python", index_col=0)
    return table.to_numpy(float), table.index.to_numpy() if table.index.has_duplicates else None


def most_variable(X, n_genes=3000):
    """The most variable columns, z-scored. Gaps stay NaN."""
    X = X[:, np.isfinite(X).any(0)]
    spreads = np.nanstd(X, 0)
    kept = np.argsort(-spreads)[: min(n_genes, np.count_nonzero(spreads))]
    return (X[:, kept] - np.nanmean(X[:, kept], 0)) / spreads[kept]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("matrix", nargs="?", type=Path)
    parser.add_argument("--figure", default="expression_map.png")
    arguments = parser.parse_args()

    X, labels = read(arguments.matrix)
    X = most_variable(X)
    emap = torchid.ElasticMap().fit(X)
    print(torchid.metrics.quality_table(X, {"elastic map": emap.project(X)}, labels).round(2).to_string())
    emap.plot(X, labels, color="density" if labels is None else "classes").figure.savefig(
        arguments.figure, dpi=150
    )
