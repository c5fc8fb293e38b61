"""Writes torchid/dimension/calibration.json from simulations, and from the activations of four networks.

It takes about a quarter of an hour of one core.

python -m benchmarks.dimension_calibration
"""

import json
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_breast_cancer, load_digits, load_sample_image
from sklearn.decomposition import PCA
from sklearn.feature_extraction.image import extract_patches_2d

from benchmarks import dimension_families as families
from benchmarks.dimension_activations import activations, subsamples
from benchmarks.dimension_model import Problems, fit
from torchid import dimension
from torchid.dimension.auto.api import open_neighborhood, summarize
from torchid.dimension.auto.evidence import Evidence
from torchid.dimension.auto.measurement import measure_scales
from torchid.dimension.intervals import gride_terms, pareto_misfit
from torchid.dimension.ratios import ratio_statistic

N_PROBLEMS = {
    families.problem: 2400,
    families.hard_problem: 350,
    families.skewed_problem: 250,
    families.island_problem: 150,
    families.lifelike_problem: 500,
    families.folded_problem: 400,
    families.noisy_problem: 360,
    families.shell_problem: 300,
}
DIMENSIONS = (1, 2, 3, 5, 8)
N_RUNS, N_POINTS, MAX_RANK = 4000, 256, 64
RANKS = [
    (a, b)
    for a in (1, 2, 4, 8, 16, 32)
    for b in sorted({a + 1, (3 * a + 1) // 2, 2 * a, 4 * a, 16 * a})
    if b <= MAX_RANK
]


def torus_distances(rng, d, n_runs=100):
    """``(runs, points, MAX_RANK)`` neighbour distances of uniform points in a periodic box."""
    squares = np.zeros((n_runs, N_POINTS, N_POINTS), np.float32)
    for axis in rng.random((d, n_runs, N_POINTS), np.float32):
        steps = np.abs(axis[:, :, None] - axis[:, None])
        squares += np.minimum(steps, 1 - steps) ** 2
    return torch.from_numpy(np.sort(squares)[..., 1 : MAX_RANK + 1]).clamp_min(1e-14).sqrt()


def design_effect(scores):
    """The variance of the mean of ``(runs, points)`` scores, over that of independent ones."""
    return float(scores.mean(1).var() * scores.shape[1] / scores.var())


def designs():
    """The design effects of the pooled ratios, of Gride and of the Pareto test."""
    rng, pooled, gride, pearson = np.random.default_rng(0), [], [], []
    for d in DIMENSIONS:
        distances = torch.cat([torus_distances(rng, d) for _ in range(N_RUNS // 100)])
        pooled += [(k, design_effect(ratio_statistic(distances[..., :k]))) for k in (2, 3, 5, 10, 20, 32)]
        for n1, n2 in RANKS:
            u = (d * (distances[..., n2 - 1] / distances[..., n1 - 1]).log()).clamp_min(1e-6)
            gride.append((n1, n2, d, design_effect((n2 - n1 - 1) * u / -torch.expm1(-u) - (n2 - 1) * u)))
        # 15.507 is the 95% point of the chi-squared law with 8 degrees of freedom.
        pearson.append(float(pareto_misfit(ratio_statistic(distances[..., :2]))[1].quantile(0.95)) / 15.507)
    k, effect = np.array(pooled).T
    n1, n2, d, measured = torch.tensor(gride).T
    weights = torch.where(n2 == 2 * n1, 2.0, 1.0)[:, None]
    terms = gride_terms(n1, n2, d).flatten(1)
    solution = np.linalg.lstsq(weights * terms, weights * measured.log()[:, None])[0]
    return {
        "pooled_design": np.polyfit(np.log(k / 2), effect, 1)[::-1].tolist(),
        "gride_design": solution.reshape(2, -1).tolist(),
        "pareto_design": np.polyfit(np.power(DIMENSIONS, -2.0), pearson, 1)[::-1].tolist(),
    }


def evidence(X):
    generator = torch.Generator().manual_seed(0)
    neighborhood = open_neighborhood(torch.as_tensor(X), generator)[0]
    measured = next(measure_scales(neighborhood, generator))
    return Evidence.of(*summarize(*measured, int(neighborhood.n_points)))


def real_sets():
    """Data of unknown dimension, on which the answer should be steady and continuous."""
    natural = [(name, X) for name, k, X in activations("calibration") if not k] + [
        ("digits", load_digits().data)
    ]
    rng, cancer = np.random.default_rng(1), load_breast_cancer().data
    yield from [*natural, ("cancer", cancer / cancer.std(0))]
    for photo, side in ("china.jpg", 5), ("flower.jpg", 8), ("china.jpg", 12):
        patches = extract_patches_2d(
            load_sample_image(photo).mean(2), (side, side), max_patches=4000, random_state=0
        )
        yield f"{photo} {side}", patches.reshape(4000, -1)
    for index, (name, X) in enumerate(natural):
        yield f"few of {name}", rng.permutation(X)[: (120, 200, 300)[index % 3]]
        for count in (20, 50) * (index % 4 == 0):
            yield f"{count} components of {name}", PCA(count, random_state=0).fit_transform(X)


def examples():
    """The evidence, name, dimension and weight of each calibration problem."""
    for draw, count in N_PROBLEMS.items():
        for family, X, d in map(draw, range(count)):
            yield evidence(X), family, float(d), families.weight(family, d)
    for name, k, X in activations("calibration"):
        if k:
            seen = evidence(X[:, :512])
            # Factors that even the nearest neighbours don't resolve count for less.
            yield seen, name, float(k), 3.0 if np.exp(seen.finest) < 1.6 * k else 1.0
    for name, X in real_sets():
        for rows in subsamples(X, 2):
            yield evidence(rows), name, 0.0, 0.0


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    fitted = designs() | {"estimate": fit(Problems(*zip(*examples(), strict=True)))}
    rounded = json.loads(json.dumps(fitted), parse_float=lambda x: round(float(x), 3))
    (Path(dimension.__file__).parent / "calibration.json").write_text(json.dumps(rounded, indent=1) + "\n")
