"""How maps unroll, and spread their rows: ``python -m benchmarks.maps_accuracy [unrolling] [spreading]``.

The second part reads TORCHID_DATA.
"""

import os
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import spearmanr
from sklearn import datasets

from examples.expression_map import most_variable
from torchid import ElasticMap, metrics


def agreement(U, truth):
    """The worse of the two axes' rank correlations with the true coordinates, in the better pairing."""
    matrix = np.abs(spearmanr(U, truth).statistic[:2, 2:])
    return max(matrix.diagonal().min(), matrix[::-1].diagonal().min())


def unrolling(seeds=range(4)):
    rows = []
    kinds = {"Swiss roll": (datasets.make_swiss_roll, 0.5), "S-curve": (datasets.make_s_curve, 0.1)}
    for (name, (make, noise)), size, noisy, seed in product(
        kinds.items(), (500, 1500, 10_000), (0, 1), seeds
    ):
        X, along = make(size, random_state=seed)
        points = X + noise * noisy * np.random.default_rng(seed).normal(size=X.shape)
        U = ElasticMap().fit_transform(points)
        rows.append([name, size, noise * noisy, agreement(U, np.c_[along, X[:, 1]])])
    table = pd.DataFrame(rows, columns=["data", "rows", "noise", "Spearman"])
    print(table.groupby(["data", "noise", "rows"]).Spearman.agg(["median", "min"]).unstack().round(3))


def spreading():
    folder = Path(os.environ["TORCHID_DATA"])
    sets = {
        "MiniLM sentences": np.unique(np.load(folder / "minilm_sentences.npy"), axis=0).astype(np.float32),
        "bladder": most_variable(np.load(folder / "bladder.npz")["X"].astype(float)),
        "digits": datasets.load_digits().data,
    }
    table = {}
    for name, X in sets.items():
        emap = ElasticMap().fit(X)
        for smooth in (False, True):
            U = emap.set_params(smooth=smooth).transform(X.astype(float))
            away, P = np.abs(U - U.round()), emap.inverse_transform(U)
            table[name, "smooth" if smooth else "facets"] = {
                "on a grid line": (away < 1e-6).any(1).mean(),
                "on a node": (away < 1e-6).all(1).mean(),
                "within 0.05 of a line": (away < 0.05).any(1).mean(),
                "outside the nodes": (np.abs(U - 4.5) > 4.5).any(1).mean(),
                "distinct places": len(np.unique(U.round(6), axis=0)) / len(U),
                "moved by a round trip": (np.abs(emap.transform(P) - U) > 1e-4).any(1).mean(),
                "RMS distance": metrics.rms_distance(X, P),
                "QNP of the coordinates": metrics.qnp(X, U),
            }
    print(pd.DataFrame(table).round(3).to_string())


if __name__ == "__main__":
    for part in (unrolling, spreading):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
