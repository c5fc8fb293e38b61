"""How often the mixtures, at their defaults, find the true segments.

``python -m benchmarks.mixture_accuracy [pattern]`` prints the tables of docs/segments.md. Every run
draws new data, and rotates it into more features than it needs.
"""

import argparse
import re
import warnings

import numpy as np
from scipy.optimize import linear_sum_assignment
from sklearn.datasets import load_iris
from sklearn.metrics import adjusted_rand_score, confusion_matrix

from torchid import BNPHidalgo, Hidalgo, datasets

FIRST_SEED = 1000


def gaussians(sizes, dimensions, offset):
    return lambda rng: (
        *datasets.gaussian_mixture(sizes, dimensions, offset=offset, random_state=rng),
        dimensions,
    )


def curved(sizes, dimensions, n_features):
    return lambda rng: (
        *datasets.manifold_mixture(sizes, dimensions, n_features, random_state=rng),
        dimensions,
    )


def ball_on_sheet(rng):
    sheet = np.column_stack([rng.uniform(-3, 3, (2000, 2)), np.zeros(2000)])
    ball = rng.normal(size=(1000, 3))
    ball *= rng.random((1000, 1)) ** (1 / 3) / np.linalg.norm(ball, axis=1, keepdims=True)
    return np.vstack([sheet, ball + np.array([0, 0, 1])]), np.repeat([0, 1], [2000, 1000]), (2, 3)


def circle_through_cube(rng):
    angle = rng.uniform(0, 2 * np.pi, 500)
    circle = np.column_stack([np.cos(angle) + 1, np.sin(angle), np.zeros((500, 2))])
    return np.vstack([circle, rng.uniform(-0.5, 0.5, (2500, 4))]), np.repeat([0, 1], [500, 2500]), (1, 4)


def two_blobs(rng, n):
    d, share = rng.integers(2, 21), rng.uniform(0.1, 0.5)
    return rng.normal(size=(n, d)) + 10 * (np.arange(n) < share * n)[:, None]


def clusters(rng, n):
    d, shares = rng.integers(2, 13), np.geomspace(1, 100, 40)
    return rng.normal(size=(n, d)) + 20 * rng.normal(size=(40, d))[rng.choice(40, n, p=shares / shares.sum())]


def any_benchmark(rng, n):
    return datasets.benchmark(rng.choice(list(datasets.BENCHMARKS)), n, random_state=rng)


ONE = {
    "Gaussian, d = 1 to 20": lambda rng, n: rng.normal(size=(n, rng.integers(1, 21))),
    "Cube, d = 1 to 20": lambda rng, n: rng.random((n, rng.integers(1, 21))),
    "Swiss roll": lambda rng, n: datasets.swiss_roll(n, random_state=rng)[0],
    "Two blobs of one dimension, 10% to 50% in one": two_blobs,
    "Student's t, 3 degrees of freedom, d = 2 to 15": lambda rng, n: (
        rng.normal(size=(n, rng.integers(2, 16))) / np.sqrt(rng.chisquare(3, (n, 1)))
    ),
    "Curved, d = 2 to 12, noise to 10%": lambda rng, n: datasets.random_manifold(
        n, rng.integers(2, 13), 32, curvature=rng.uniform(0.5, 2), noise=rng.uniform(0, 0.1), random_state=rng
    ),
    "40 clusters of one dimension and unequal sizes": clusters,
    "One of the 24 benchmark manifolds": any_benchmark,
}
SEVERAL = {
    "4 against 5": gaussians(1000, (4, 5), 2.0),
    "Five Gaussians": gaussians(1000, (1, 2, 4, 5, 9), 1.0),
    "200 of d = 2 beside 1,800 of d = 8": gaussians([200, 1800], (2, 8), 3.0),
    "200 of d = 2 within 1,800 of d = 8": gaussians([200, 1800], (2, 8), 0.0),
    "Concentric 2 and 6": gaussians(1000, (2, 6), 0.0),
    "Curved 16 and 32 in 200 features": curved(1000, (16, 32), 200),
    "Curved 3, 6, 12 with 300, 3,000, 900 points": curved([300, 3000, 900], (3, 6, 12), 50),
    "600 of d = 5 beside 2,400 of d = 4": gaussians([2400, 600], (4, 5), 2.5),
    "A ball on a sheet": ball_on_sheet,
    "A circle through a 4-cube": circle_through_cube,
    "38 and 31 rows of d = 3 and 12 in 16,900 features": curved([38, 31], (3, 12), 16_900),
}


def embed(X, rng):
    X = np.asarray(X, dtype=np.float64)
    if X.shape[1] >= 50:
        return X
    return X @ np.linalg.qr(rng.normal(size=(X.shape[1] + rng.integers(0, 10), X.shape[1])))[0].T


def generators(n_runs):
    return [np.random.default_rng(FIRST_SEED + run) for run in range(n_runs)]


def one_manifold(make, estimator, sizes):
    fits = [
        estimator(random_state=rng).fit(embed(make(rng, n), rng))
        for rng, n in zip(generators(len(sizes)), sizes, strict=True)
    ]
    flat = sum(fit.dimension_pw_.max() <= 1.1 * fit.dimension_pw_.min() for fit in fits)
    return sum(fit.n_components_ == 1 for fit in fits), flat, sum(fit.converged_ for fit in fits)


def several(make, estimator, n_runs):
    right, shares, least, errors, converged = 0, [], [], [], 0
    for rng in generators(n_runs):
        X, truth, dimensions = make(rng)
        fit = estimator(random_state=rng).fit(embed(X, rng))
        table = confusion_matrix(truth, fit.labels_)
        shares.append(table[linear_sum_assignment(-table)].sum() / table.sum())
        converged += fit.converged_
        if fit.n_components_ == len(dimensions):
            right += 1
            least.append((table.diagonal() / np.maximum(table.sum(0), table.sum(1))).min())
            errors.append(np.abs(fit.dimensions_ / dimensions - 1).max())
    worst = (f"{min(least):.3f}", f"{max(errors):.0%}") if right else ("", "")
    return right, f"{np.mean(shares):.2%}", *worst, converged


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of the rows to run, as 'Estimator: data'")
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--largest", type=int, default=100_000, help="points of one manifold")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    sizes = np.geomspace(500, args.largest, args.runs).round().astype(int).tolist()

    def wanted(cases):
        pairs = [(estimator, name) for estimator in (Hidalgo, BNPHidalgo) for name in cases]
        return [pair for pair in pairs if re.search(args.pattern, f"{pair[0].__name__}: {pair[1]}")]

    row("Estimator", "One manifold", "One segment", "Flat to 10%", "Converged")
    for estimator, name in wanted(ONE):
        row(estimator.__name__, name, *one_manifold(ONE[name], estimator, sizes))
    row(
        "Estimator",
        "Data",
        "Right number",
        "Labels right",
        "Least precision or recall",
        "Largest error in d",
        "Converged",
    )
    for estimator, name in wanted(SEVERAL):
        row(estimator.__name__, name, *several(SEVERAL[name], estimator, args.runs))
    if re.search(args.pattern, "BNPHidalgo: Iris"):
        X, species = load_iris(return_X_y=True)
        fits = [BNPHidalgo(random_state=rng).fit(X) for rng in generators(args.runs)]
        print("Iris groups:", [int(fit.partition_.max()) + 1 for fit in fits])
        print(
            "Adjusted Rand index:", [round(adjusted_rand_score(species, fit.partition_), 2) for fit in fits]
        )
        print("Largest dimension:", max(fit.group_dimension_pw_.max() for fit in fits))


if __name__ == "__main__":
    main()
