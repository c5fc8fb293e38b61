"""The tables of docs/redundancy.md.

python -m benchmarks.redundancy_accuracy simulated|independent|real|time
"""

import os
import sys
import timeit
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.signal import lfilter
from sklearn.datasets import load_digits

import torchid
from torchid import datasets
from torchid.neighbors import find_neighborhood

SEED = 7000
DIMENSIONS = (2, 3, 5, 8, 12, 20)


def embedded(rng, latent):
    """Unit latent variables through a random tanh layer."""
    d = latent.shape[1]
    return np.tanh(
        0.7 * latent / latent.std() @ rng.normal(size=(d, 64)) / d**0.5 + 0.3 * rng.normal(size=64)
    )


def repeated(rng, X, times, noise):
    """Each row some times over, with noise that is a share of the spread."""
    rows = np.repeat(X, times, 0)
    return rows + noise * X.var(0).mean() ** 0.5 * rng.normal(size=rows.shape)


def dependent(rng):
    """Each problem's family, dimension and rows."""
    for d in DIMENSIONS:
        for noise in (0.03, 0.1, 0.25):
            for times in (2, 3, rng.integers(2, 11, 500), 1 + 2 * (rng.random(500) < 0.1)):
                X = repeated(rng, embedded(rng, rng.normal(size=(500, d))), times, noise)
                yield f"repeats, {noise:.0%} noise", d, rng.permutation(X) if rng.random() < 0.5 else X
        white = rng.normal(size=(8000, d))
        for family, latent in [
            ("autoregressive", lfilter([1], [1, -rng.uniform(0.7, 0.9)], white, axis=0)),
            ("smooth", gaussian_filter1d(white, rng.uniform(3, 7), axis=0)),
        ]:
            X = embedded(rng, latent)
            yield f"{family} series", d, X
            yield f"{family} series, shuffled", d, rng.permutation(X)


def simulated_table():
    rows = defaultdict(list)
    for family, d, X in dependent(np.random.default_rng(SEED)):
        found = torchid.estimate(X)
        two_nn = [torchid.TwoNN(merge_repeats=merge).fit(X).dimension_ for merge in (True, False)]
        errors = [abs(value / d - 1) for value in (found.dimension, *two_nn)]
        rows[family].append([found.interval[0] <= d <= found.interval[1], *errors])
    print("| Family | Sets | Coverage | `estimate` | `TwoNN` | not merged |")
    for family, values in rows.items():
        print(f"| {family} | {len(values)} |", *(f"{mean:.0%} |" for mean in np.mean(values, 0)))


def independent_table(n_seeds=10):
    shares = [
        float(find_neighborhood(datasets.benchmark(name, n, random_state=SEED + seed), 2).n_duplicates) / n
        for name in datasets.BENCHMARKS
        for n in (100, 500, 2500)
        for seed in range(n_seeds)
    ]
    print(
        f"{np.count_nonzero(shares)} of {len(shares)} samples lost a row; at most {max(shares):.1%} of them"
    )


def real_table():
    folder, rng = Path(os.environ["TORCHID_DATA"]), np.random.default_rng(SEED)
    names = "dinov2_layer1_cls", "distilgpt2_h0_mean", "minilm_sentences"
    sets = {"digits": load_digits().data} | {name: np.load(folder / f"{name}.npy") for name in names}
    print("| Data | Rows | Distinct | Kept | `TwoNN` | not merged | in triplicate | not merged |")
    for name, X in sets.items():
        X = X.astype(np.float32)
        triplicates = rng.permutation(repeated(rng, X, 3, 0.03)).astype(np.float32)
        fits = [
            torchid.TwoNN(merge_repeats=on).fit(rows) for rows in (X, triplicates) for on in (True, False)
        ]
        counts = f"{len(X):,} | {fits[1].n_points_:,} | {fits[0].n_points_:,}"
        print(f"| {name} | {counts} |", *(f"{fit.dimension_:.1f} |" for fit in fits))


def time_table():
    print("| Rows | `TwoNN` | not merged | Ratio |")
    for shape in (1000, 20), (5000, 3), (5000, 50), (20_000, 100), (64, 256, 128):
        X = datasets.random_manifold(np.prod(shape[:-1]), min(8, shape[-1]), shape[-1], random_state=SEED)
        fits = [partial(torchid.TwoNN(merge_repeats=merge).fit, X.view(shape)) for merge in (True, False)]
        on, off = (1000 * min(timeit.repeat(fit, number=1, repeat=7)) for fit in fits)
        print(f"| {' x '.join(f'{n:,}' for n in shape)} | {on:.1f} ms | {off:.1f} ms | {on / off:.2f} |")


if __name__ == "__main__":
    tables = simulated_table, independent_table, real_table, time_table
    {table.__name__: table for table in tables}[f"{sys.argv[1]}_table"]()
