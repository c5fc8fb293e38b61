"""The accuracy tables of docs/dimension.md and docs/estimators.md.

python -m benchmarks.dimension_accuracy estimate|repeats|real|blind|estimators|coverage
"""

import os
import sys
import time
from collections import defaultdict
from itertools import chain, product
from pathlib import Path

import numpy as np
from scipy.signal import lfilter
from scipy.spatial.transform import Rotation

import torchid
from benchmarks.dimension_activations import activations, subsamples
from torchid import datasets, dimension

N = 2500
FIRST_SEED = 3000


def network(rng, d, activation, noise):
    """Gaussian or uniform latent variables through one or two random layers."""
    x = rng.normal(size=(N, d)) if rng.random() < 0.5 else rng.uniform(-1.7, 1.7, (N, d))
    width = max(rng.choice([64, 128, 256]), 2 * d)
    for _ in range(rng.integers(1, 3)):
        weights = rng.normal(size=(x.shape[1], width)) * rng.uniform(1, 1.5) / np.sqrt(x.shape[1])
        x = activation(x @ weights + 0.3 * rng.normal(size=width))
    x = x @ rng.normal(size=(width, max(rng.choice([50, 100, 128]), 2 * d)))
    return x + noise * x.std(0).mean() * rng.normal(size=x.shape)


def frames(rng, n, p):
    q, r = np.linalg.qr(rng.normal(size=(N, n, p)))
    return q * np.sign(np.diagonal(r, axis1=1, axis2=2))[:, None]


def projectors(rng, n, p):
    q = frames(rng, n, p)
    return q @ q.transpose(0, 2, 1)


def circles(angles):
    return np.concatenate([np.cos(angles), np.sin(angles)], 1)


def klein_bottle(rng):
    u, v = rng.uniform(0, 2 * np.pi, (2, N, 1))
    return np.hstack([(2 + np.cos(v)) * circles(u), np.sin(v) * circles(u / 2)])


def arm(rng, joints):
    return np.exp(1j * rng.uniform(-1.5, 1.5, (N, joints)).cumsum(1)).cumsum(1).view(float)


def blob_images(rng, n_blobs, varied_width):
    """24 x 24 images of Gaussian spots, each in its own band of the image."""
    y, x = np.indices((24, 24)).reshape(2, -1) / 23
    images = 0
    for band in range(n_blobs):
        u, v, w = rng.uniform(0.2, 0.8, (3, N, 1))
        images += np.exp(
            -((x - u) ** 2 + (y - (band + v) / n_blobs) ** 2) / (0.02 * (0.5 + w) ** varied_width)
        )
    return images


def henon(rng):
    x, y = rng.uniform(-0.1, 0.1, (2, N))
    for _ in range(100):
        x, y = 1 - 1.4 * x**2 + y, 0.3 * x
    return np.stack([x, y], 1)


# Manifolds from geometry and physics, with their dimensions. They guided the design of `estimate`'s features.
GEOMETRY = {
    "rotations of 3-space": (3, lambda rng: frames(rng, 3, 3)),
    "rotations of 4-space": (6, lambda rng: frames(rng, 4, 4)),
    "rotations of 5-space": (10, lambda rng: frames(rng, 5, 5)),
    "2-frames in 8-space": (13, lambda rng: frames(rng, 8, 2)),
    "lines in 5-space": (4, lambda rng: projectors(rng, 5, 1)),
    "planes in 6-space": (8, lambda rng: projectors(rng, 6, 2)),
    "Klein bottle": (2, klein_bottle),
    "3-torus": (3, lambda rng: circles(rng.uniform(0, 2 * np.pi, (N, 3)))),
    "8-torus": (8, lambda rng: circles(rng.uniform(0, 2 * np.pi, (N, 8)))),
    "simplex": (14, lambda rng: rng.dirichlet(np.ones(15), N)),
    "4 x 5 matrices of rank 1": (8, lambda rng: rng.normal(size=(N, 4, 1)) @ rng.normal(size=(N, 1, 5))),
    "6 x 6 matrices of rank 2": (20, lambda rng: rng.normal(size=(N, 6, 2)) @ rng.normal(size=(N, 2, 6))),
    "arm of 5 joints": (5, lambda rng: arm(rng, 5)),
    "arm of 12 joints": (12, lambda rng: arm(rng, 12)),
    "images of a spot": (2, lambda rng: blob_images(rng, 1, 0)),
    "images of two spots": (6, lambda rng: blob_images(rng, 2, 1)),
    "Henon attractor": (1.26, henon),
}


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


def pair_distances(rng, n_atoms):
    atoms = 2 * rng.normal(size=(n_atoms, 3)) + 0.5 * rng.normal(size=(N, n_atoms, 3))
    first, second = np.triu_indices(n_atoms, 1)
    return np.linalg.norm(atoms[:, first] - atoms[:, second], axis=2)


def correlations(rng, n):
    rows = rng.normal(size=(N, n, 2 * n))
    rows /= np.linalg.norm(rows, axis=2, keepdims=True)
    return rows @ rows.mT


def chords(rng, n_notes):
    amplitude, phase = rng.uniform(0.5, 1.5, (2, N, n_notes, 1))
    return (amplitude * np.sin(np.arange(1, n_notes + 1)[:, None] * np.linspace(0, 6, 80) + 2 * phase)).sum(1)


def decays(rng):
    rate, pitch, size = rng.uniform(1, 3, (3, N, 1))
    t = np.linspace(0, 2, 100)
    return size * np.exp(-rate * t) * np.cos(5 * pitch * t)


def posed_shape(rng):
    turned = Rotation.from_rotvec(rng.uniform(-1, 1, (N, 3))).as_matrix() @ rng.normal(size=(3, 15))
    camera = turned + rng.uniform(-1, 1, (N, 3, 1)) * [[1], [1], [3]]
    return camera[:, :2] / (camera[:, 2:] + 10)


def hyperboloid(rng, d):
    x = rng.normal(size=(N, d))
    return np.c_[x, np.sqrt(1 + (x**2).sum(1))]


def lorenz(rng):
    x, y, z = rng.normal(size=(3, N)) * 5 + [[0], [0], [25]]
    for _ in range(3000):
        x, y, z = x + 0.05 * (y - x), y + 0.005 * (x * (28 - z) - y), z + 0.005 * (x * y - 8 / 3 * z)
    return np.stack([x, y, z], 1)


# Manifolds from applications.
APPLIED = {
    "distances between 5 atoms": (9, lambda rng: pair_distances(rng, 5)),
    "distances between 9 atoms": (21, lambda rng: pair_distances(rng, 9)),
    "4 x 4 correlation matrices": (6, lambda rng: correlations(rng, 4)),
    "7 x 7 correlation matrices": (21, lambda rng: correlations(rng, 7)),
    "chords of 2 notes": (4, lambda rng: chords(rng, 2)),
    "chords of 8 notes": (16, lambda rng: chords(rng, 8)),
    "damped oscillations": (3, decays),
    "a shape seen by a camera": (6, posed_shape),
    "softmax of 5 factors": (5, lambda rng: softmax(rng.normal(size=(N, 5)) @ rng.normal(size=(5, 60)) / 3)),
    "softmax of 15 factors": (
        15,
        lambda rng: softmax(rng.normal(size=(N, 15)) @ rng.normal(size=(15, 60)) / 5),
    ),
    "hyperboloid": (7, lambda rng: hyperboloid(rng, 7)),
    "polynomials with 6 real roots": (
        6,
        lambda rng: (
            np.linspace(-2, 2, 40) - 3 - rng.normal(size=(N, 6, 1)) / 3 + np.linspace(1, 5, 6)[:, None]
        ).prod(1),
    ),
    "inverses of 3 x 3 matrices": (
        9,
        lambda rng: np.linalg.inv(np.eye(3) + 0.2 * rng.normal(size=(N, 3, 3))),
    ),
    "Lorenz attractor": (2.06, lorenz),
}


def problems(n_seeds):
    """Each problem's group, name, dimension and data."""
    for seed in range(FIRST_SEED, FIRST_SEED + n_seeds):
        rng = np.random.default_rng(seed)
        for name, manifold in datasets.BENCHMARKS.items():
            X = datasets.benchmark(name, N, random_state=seed).numpy()
            yield "standard 15" if manifold.standard else "other 9", name, manifold.dimension, X
        for noise in (0, 0.01, 0.1):
            for d in (2, 3, 5, 8, 12, 16, 24, 32, 40):
                for activation in (np.tanh, np.sin):
                    yield f"networks, {noise:.0%} noise", f"d = {d}", d, network(rng, d, activation, noise)
        for group, manifolds in (("geometry", GEOMETRY), ("applied", APPLIED)):
            for name, (d, sample) in manifolds.items():
                yield group, name, d, sample(rng).reshape(N, -1)


def cluster_problems(n_runs=200):
    """2 to 30 separate blobs of one dimension, of equal or very unequal sizes, in one subspace or in many."""
    for seed in range(5 * FIRST_SEED, 5 * FIRST_SEED + n_runs):
        rng = np.random.default_rng(seed)
        d, count = rng.choice([2, 3, 5, 8, 12, 20, 40]), rng.choice([2, 3, 5, 10, 30])
        n, n_features = count * rng.choice([30, 100, 500]), d * rng.choice([1, 1, 3])
        labels = rng.zipf(1.5, n) % count if rng.random() < 0.35 else rng.integers(count, size=n)
        latent = rng.normal(size=(n, d)) if rng.random() < 0.6 else rng.uniform(-1.7, 1.7, (n, d))
        axes = np.linalg.qr(rng.normal(size=(count, n_features, d)))[0][labels * rng.integers(2)]
        centres = rng.choice([4, 10, 100]) * rng.normal(size=(count, n_features))
        yield "clusters", f"d = {d}", d, centres[labels] + np.einsum("nij,nj->ni", axes, latent)


SKEWED = {
    "log-normal": lambda rng, d: rng.lognormal(size=(N, d)),
    "log-normal, twice as wide": lambda rng, d: rng.lognormal(0, 2, (N, d)),
    "counts with log-normal means": lambda rng, d: rng.poisson(rng.lognormal(3, 1, (N, d))),
    "Pareto(2)": lambda rng, d: rng.pareto(2, (N, d)),
    "Cauchy": lambda rng, d: rng.standard_cauchy((N, d)),
    "gamma(0.3)": lambda rng, d: rng.gamma(0.3, size=(N, d)),
    "Dirichlet(0.3)": lambda rng, d: rng.dirichlet(np.full(d + 1, 0.3), N),
}


def skewed_problems(n_seeds):
    rng = np.random.default_rng(FIRST_SEED)
    for name, sample in SKEWED.items():
        for d in (3, 5, 10, 20) * n_seeds:
            yield "skewed", name, d, sample(rng, d)


def error_table(cases):
    """For each group of (group, name, dimension, data): how far `estimate` is off, and how honestly."""
    groups = defaultdict(list)
    for group, _, d, X in cases:
        result = torchid.estimate(X)
        low, high = result.interval
        sure = low == high
        groups[group].append((abs(result.dimension / d - 1), low <= d <= high, sure, sure and low != d))
    print("| Sets | Runs | Mean relative error | Interval holds the truth | Sure | Sure but wrong |")
    print("|---|--:|--:|--:|--:|--:|")
    for group, rows in groups.items():
        (error, covered), (sure, wrong) = np.mean(rows, 0)[:2], np.sum(rows, 0)[2:]
        print(f"| {group} | {len(rows)} | {error:.1%} | {covered:.0%} | {sure:.0f} | {wrong:.0f} |")


def steadiness_table(sets):
    print("| Data | Rows | Answer | Over 80% draws | From 500 rows |\n|---|--:|--:|--:|--:|")
    for name, X in sets:
        found = np.array([torchid.estimate(rows).dimension for rows in subsamples(X, 3)])
        ratios = " | ".join(f"{part.max() / part.min():.2f}" for part in (found[:4], found))
        print(f"| {name} | {len(X):,} | {found[0]:.1f} | {ratios} |")


def estimate_table(n_seeds=3):
    error_table(chain(problems(n_seeds), cluster_problems(30), skewed_problems(1)))


def dependent_problems():
    """400 subjects measured several times, and autoregressive series with about 500 independent rows."""
    rng = np.random.default_rng(FIRST_SEED)
    for d in (3, 5, 8, 12):
        subjects = datasets.random_manifold(400, d, 30, random_state=d).numpy()
        for count, noise in product((2, 3, 10), (0.02, 0.1, 0.25)):
            X = np.repeat(subjects, count, 0)
            X = X + noise * subjects.std(0).mean() * rng.normal(size=X.shape)
            yield f"repeats, noise of {noise:.0%} of the spread", "", d, rng.permutation(X)
    for d, (memory, n) in product((3, 8, 16, 30), ((0.5, 1500), (0.8, 4500), (0.9, 9500))):
        yield "time series", "", d, lfilter([1], [1, -memory], rng.normal(size=(n, d)), axis=0)


def real_table():
    folder = Path(os.environ["TORCHID_DATA"])
    names = "dinov2_layer1_cls", "distilgpt2_h0_mean", "minilm_sentences"
    cells = np.load(folder / "trajectories.npz")
    sets = [(name, np.load(folder / f"{name}.npy")) for name in names]
    steadiness_table(sets + [(name, cells[f"{name}/X"]) for name in ("worm", "guo")])
    error_table(
        (name.split("_")[1][:5], name, k, X[:, :512]) for name, k, X in activations("calibration") if k
    )


def blind_problems():
    """Families that were neither calibrated on nor looked at while `estimate` was designed."""
    rng, t = np.random.default_rng(FIRST_SEED), np.linspace(0, 1, 60)
    for d, n in product((2, 4, 6, 10, 15), (800, N)):
        z = rng.normal(size=(n, d))
        knots = np.linspace(0, 1, d + 2)[1:-1]
        rates = np.exp(0.4 * z) @ np.exp(-(((t - knots[:, None]) * d) ** 2))
        pairs = rng.normal(size=(2, d, 50)) / np.sqrt(d)
        for X in (
            np.exp(-rates.cumsum(1) / 60) * rates,
            (z @ pairs[0]) / np.sqrt(1 + (z @ pairs[1]) ** 2),
            np.abs(np.fft.rfft(1 + z @ pairs[0] + 3 * rng.normal(size=50))),
            np.linalg.norm(z[:, None] - 2 * rng.normal(size=(3 * d, d)), axis=2),
        ):
            yield "new simulated families", "", d, X


def blind_table():
    known = (("known factors, new networks", name, k, X) for name, k, X in activations("blind") if k)
    error_table(chain(blind_problems(), known))
    steadiness_table((name, X) for name, k, X in activations("blind") if not k and "2/3" not in name)


def estimators_table():
    names = "TwoNN MLE MiND_ML Binomial MOM MADA TLE CorrInt KNNGraph PH ESS DANCo FisherS LocalPCA PCA"
    fits = {"estimate": lambda X: torchid.estimate(X).dimension}
    fits |= {
        name: lambda X, name=name: getattr(dimension, name)().fit(X).dimension_ for name in names.split()
    }
    sets = [problem for problem in problems(1) if "10%" not in problem[0]]
    groups = list(dict.fromkeys(group for group, *_ in sets))
    print(f"| Estimator | {' | '.join(groups)} | Refused | Median time |\n|---|{'--:|' * (len(groups) + 2)}")
    for name, fit in fits.items():
        errors, times = defaultdict(list), []
        for group, _, d, X in sets:
            start = time.process_time()
            try:
                errors[group].append(abs(fit(X) / d - 1))
            except ValueError:
                continue
            times.append(time.process_time() - start)
        cells = " | ".join(f"{np.mean(errors[group]):.1%}" for group in groups)
        print(f"| `{name}` | {cells} | {len(sets) - len(times)} | {1e3 * np.median(times):.0f} ms |")


def coverage_table(n_runs=2000, n_points=300, dimensions=(1, 2, 3, 5)):
    estimators = [
        *(dimension.TwoNN(method, period=1) for method in ("fit", "mle", "bayes")),
        *(dimension.MLE(k, period=1) for k in (5, 20)),
        *(dimension.Gride(n1, max_rank=2, period=1) for n1 in (1, 4, 16)),
    ]
    rows, rng = defaultdict(list), np.random.default_rng(FIRST_SEED)
    for d in dimensions:
        covered = defaultdict(list)
        for _ in range(n_runs // 100):
            neighbors = torchid.knn(rng.random((100, n_points, d)), 32, period=1)
            for estimator in estimators:
                low, high = estimator.fit(neighbors).interval_.T
                covered[f"`{estimator}`".replace("period=1", "").replace(", )", ")")] += list(
                    (low <= d) & (d <= high)
                )
            covered["Pareto test passes at 5%"] += list(estimators[0].goodness_of_fit().pvalue > 0.05)
        for name, values in covered.items():
            rows[name].append(f"{np.mean(values):.1%}")
    print(f"| | {' | '.join(f'd = {d}' for d in dimensions)} |\n|---|{'--:|' * len(dimensions)}")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    tables = {"estimate": estimate_table, "estimators": estimators_table, "coverage": coverage_table}
    tables |= {"repeats": lambda: error_table(dependent_problems()), "real": real_table, "blind": blind_table}
    tables[sys.argv[1]]()
