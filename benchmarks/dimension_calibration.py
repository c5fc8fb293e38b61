"""Writes torchid/dimension/calibration.json from simulations. It takes about six minutes of one core.

python -m benchmarks.dimension_calibration
"""

import json
from pathlib import Path

import numpy as np
import torch

from benchmarks.dimension_families import hard_problem, island_problem, problem, skewed_problem, weight
from benchmarks.dimension_model import Problems, fit
from torchid import dimension
from torchid.dimension.auto.api import measure
from torchid.dimension.auto.evidence import Evidence
from torchid.dimension.intervals import gride_terms, pareto_misfit
from torchid.dimension.ratios import ratio_statistic

N_PROBLEMS = {problem: 5300, hard_problem: 500, skewed_problem: 640, island_problem: 400}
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


def examples():
    """The family, the profile and the dimension of each calibration problem."""
    for draw, count in N_PROBLEMS.items():
        for seed in range(count):
            family, X, d = draw(seed)
            yield family, measure(X, random_state=seed)[2], d


def write(families, profiles, truths):
    """Fit everything, and store it to three decimals."""
    weights = torch.tensor([weight(*pair) for pair in zip(families, truths, strict=True)])
    model = fit(Problems([Evidence.of(profile) for profile in profiles], truths), weights)
    rounded = json.loads(
        json.dumps(designs() | {"estimate": model}), parse_float=lambda x: round(float(x), 3)
    )
    (Path(dimension.__file__).parent / "calibration.json").write_text(json.dumps(rounded, indent=1) + "\n")


if __name__ == "__main__":
    write(*zip(*examples(), strict=True))
