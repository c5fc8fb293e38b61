"""How often the mixtures, at their defaults, find the true segments.

``python -m benchmarks.mixture_accuracy [pattern]`` prints the tables of docs/segments.md. Every run
draws new data, and rotates it into more features than it needs.
"""

import argparse
import os
import re
import warnings
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.integrate import odeint
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import linear_sum_assignment
from scipy.signal import lfilter
from sklearn.datasets import load_digits, load_iris, load_sample_image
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


def autoregressive(rng, n):
    return lfilter([1], [1, -rng.uniform(0.5, 0.95)], rng.normal(size=(n, rng.integers(2, 31))), axis=0)


def smoothed(rng, n):
    return gaussian_filter1d(rng.normal(size=(n, rng.integers(2, 11))), rng.uniform(2, 10), axis=0)


def lorenz(rng, n):
    def flow(point, _):
        x, y, z = point
        return 10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z

    return odeint(
        flow, rng.normal(size=3), np.r_[0, 10 + rng.choice([0.002, 0.01]) * np.arange(n)], mxstep=10**5
    )[1:]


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
    "Autoregressive series, 2 to 30 channels": autoregressive,
    "Smoothed noise, 2 to 10 channels": smoothed,
    "The Lorenz system, steps of 0.002 or 0.01": lorenz,
}
SEVERAL = {
    "4 against 5": gaussians(1000, (4, 5), 2.0),
    "Five Gaussians": gaussians(1000, (1, 2, 4, 5, 9), 1.0),
    "200 of d = 2 beside 1,800 of d = 8": gaussians([200, 1800], (2, 8), 3.0),
    "200 of d = 2 within 1,800 of d = 8": gaussians([200, 1800], (2, 8), 0.0),
    "Concentric 2 and 6": gaussians(1000, (2, 6), 0.0),
    "Concentric 5 and 10": gaussians(1000, (5, 10), 0.0),
    "Concentric 10 and 15": gaussians(1000, (10, 15), 0.0),
    "Concentric 10 and 20": gaussians(1000, (10, 20), 0.0),
    "Curved 16 and 32 in 200 features": curved(1000, (16, 32), 200),
    "Curved 3, 6, 12 with 300, 3,000, 900 points": curved([300, 3000, 900], (3, 6, 12), 50),
    "600 of d = 5 beside 2,400 of d = 4": gaussians([2400, 600], (4, 5), 2.5),
    "A ball on a sheet": ball_on_sheet,
    "A circle through a 4-cube": circle_through_cube,
    "38 and 31 rows of d = 3 and 12 in 16,900 features": curved([38, 31], (3, 12), 16_900),
}


def near_the_limit(rng):
    """One manifold or, as often, two that are small, close in dimension or entangled. Also their number."""
    n, low, count = (
        int(np.exp(rng.uniform(np.log(60), np.log(1500)))),
        int(rng.integers(2, 13)),
        rng.integers(1, 3),
    )
    first = int(n * rng.uniform(0.25, 0.75))
    dimensions = low, low if count == 1 else max(low + 1, round(low * rng.uniform(1.1, 1.7)))
    if rng.random() < 0.25:
        return datasets.manifold_mixture([first, n - first], dimensions, 32, random_state=rng)[0], count
    offset = rng.uniform(0, 8) / np.sqrt(dimensions[1])
    return datasets.gaussian_mixture([first, n - first], dimensions, offset=offset, random_state=rng)[
        0
    ], count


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


def calibration(n_problems):
    """By the probability stated for the chosen number: the problems, its mean, and the share right."""
    stated, right = [], []
    for rng in generators(n_problems):
        X, count = near_the_limit(rng)
        # The number is chosen before the chains run.
        fit = Hidalgo(n_sweeps=8, random_state=rng).fit(X)
        stated.append(fit.n_components_distribution_[fit.n_components_])
        right.append(fit.n_components_ == count)
    bins = pd.cut(stated, [0, 0.7, 0.8, 0.9, 0.95, 1])
    for name, part in pd.DataFrame({"stated": stated, "right": right}).groupby(bins, observed=True):
        yield f"{name.left:g} to {name.right:g}", len(part), *(f"{x:.2f}" for x in part.mean())


def photo_patches(name):
    blocks = load_sample_image(name)[:424].reshape(53, 8, 80, 8, 3)
    return blocks.transpose(0, 2, 1, 3, 4).reshape(-1, 192)[::2].astype(np.float32)


def real_sets():
    """Name: the rows, the settings, and the true segments if they are known."""
    sets = {"Handwritten digits": (load_digits().data, {}, None)}
    sets |= {f"Patches of {name}": (photo_patches(name), {}, None) for name in ("china.jpg", "flower.jpg")}
    if "TORCHID_DATA" in os.environ:
        folder = Path(os.environ["TORCHID_DATA"])
        protein, cells = np.load(folder / "chignolin.npz"), np.load(folder / "trajectories.npz")
        sets["Chignolin, dihedrals"] = protein["X"], {"period": 2 * np.pi}, protein["folded"]
        sets["Chignolin, distances"] = protein["ca_dist"], {}, protein["folded"]
        sets |= {f"Cells, {name}": (cells[f"{name}/X"], {}, None) for name in ("guo", "worm", "nestorowa")}
        for name in ("dinov2_layer1_cls", "distilgpt2_h0_mean", "minilm_sentences"):
            sets[f"Activations, {name}"] = np.load(folder / f"{name}.npy")[:4000], {}, None
    return sets


def stability(X, settings, truth, n_runs):
    """Over runs with another seed, another order and 2% of the rows dropped."""
    labels, counts, stated, scores = np.full((n_runs, len(X)), -1), [], [], []
    for run, rng in enumerate(generators(n_runs)):
        rows = rng.permutation(len(X))[: int(0.98 * len(X))]
        fit = Hidalgo(random_state=rng, **settings).fit(X[rows])
        labels[run, rows] = fit.labels_
        counts.append(fit.n_components_)
        stated.append(fit.n_components_distribution_[fit.n_components_])
        scores += [] if truth is None else [adjusted_rand_score(truth[rows], fit.labels_)]
    pairs = [
        adjusted_rand_score(*pair[:, (pair >= 0).all(0)]) for pair in map(np.array, combinations(labels, 2))
    ]
    against = f"{min(scores):.2f} to {max(scores):.2f}" if scores else ""
    return (
        ", ".join(map(str, sorted(set(counts)))),
        f"{min(stated):.2f} to {max(stated):.2f}",
        f"{np.mean(pairs):.2f}",
        against,
    )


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
    row("Data", "Segments", "Their probability", "Between runs", "Against the truth")
    for name, case in real_sets().items():
        if re.search(args.pattern, f"Real: {name}"):
            row(name, *stability(*case, max(args.runs // 4, 2)))
    if re.search(args.pattern, "Calibration"):
        row("Stated probability", "Problems", "Mean stated", "Right")
        for cells in calibration(20 * args.runs):
            row(*cells)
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
