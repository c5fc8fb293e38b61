"""torchid on one CUDA device, with the data on the card. Run `python -m benchmarks.gpu [pattern]`.

The baseline for searches is chunked `cdist` + `topk` in float32.
"""

import re
import statistics
import sys
import time

import torch

import torchid
from benchmarks.harness import duration
from benchmarks.mixture import sweep_rate
from torchid.datasets import branching_tree, gaussian_mixture, random_manifold

DEVICE = torch.device("cuda")


def measure(function, seconds=1.0):
    """The median time after one warm-up call, the peak of added memory, and the answer."""
    function()
    torch.cuda.reset_peak_memory_stats()
    before, times = torch.cuda.memory_allocated(), []
    while sum(times) < seconds:
        torch.cuda.synchronize()
        start = time.perf_counter()
        answer = function()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times), torch.cuda.max_memory_allocated() - before, answer


def baseline_knn(X, k, n_queries=None):
    parts = X[:n_queries].split(2**28 // len(X))
    return torch.cat([torch.cdist(part, X).topk(k + 1, largest=False).values[:, 1:] for part in parts])


def baseline_twonn(X):
    log_ratios = baseline_knn(X, 2).log().diff()[:, 0].sort().values[: int(0.9 * len(X))]
    survival = -torch.log1p(-torch.arange(1, len(log_ratios) + 1, device=X.device) / len(X))
    return float(log_ratios @ survival / (log_ratios @ log_ratios))


def row(name, seconds, peak, baseline="", check=""):
    print(f"| {name} | {duration(seconds)} | {peak / 1e9:.1f} GB | {baseline} | {check} |", flush=True)


def twonn(name, n_points, n_features, dimension):
    X = random_manifold(n_points, dimension, n_features, random_state=0, device=DEVICE)
    seconds, peak, ours = measure(lambda: float(torchid.TwoNN().fit(X).dimension_))
    slow, _, theirs = measure(lambda: baseline_twonn(X))
    baseline = f"{duration(slow)} ({slow / seconds:.1f}x)"
    row(name, seconds, peak, baseline, f"d = {ours:.3f}; baseline {theirs:.3f}")


def search(name, n_points, n_features, dimension):
    if dimension is None:
        X = torch.randn(n_points, n_features, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    else:
        X = random_manifold(n_points, dimension, n_features, random_state=0, device=DEVICE)
    seconds, peak, ours = measure(lambda: torchid.knn(X, 10).distances)
    slow = measure(lambda: baseline_knn(X, 10, n_points // 20))[0] * 20
    error = float((ours[:2000] / baseline_knn(X.double(), 10, 2000) - 1).abs().max())
    baseline = f"{duration(slow)}, scaled from 5% of the queries ({slow / seconds:.1f}x)"
    row(name, seconds, peak, baseline, f"within {error:.0e} of float64")


def sweeps(name, n_points, dimensions, n_chains):
    X, _ = gaussian_mixture(n_points // len(dimensions), dimensions, random_state=0, device=DEVICE)
    torch.cuda.reset_peak_memory_stats()
    rate = sweep_rate(X, len(dimensions), n_chains, DEVICE)
    per_second, updates = rate["sweeps_per_second"], rate["updates_per_second"]
    check = f"{per_second:,.0f} sweeps and {updates:.2e} label updates a second"
    row(name, 1 / per_second, torch.cuda.max_memory_allocated(), check=check)


def elastic(name, n_points, make):
    X = branching_tree(n_points, 50, random_state=0, device=DEVICE)[0]
    seconds, peak, fitted = measure(lambda: make().fit(X))
    row(name, seconds, peak, check=f"energy {float(fitted.energy_):.4g}")


JOBS = {
    "TwoNN, 20,000 x 768, d = 16": (twonn, 20_000, 768, 16),
    "TwoNN, 20,000 x 50, d = 8": (twonn, 20_000, 50, 8),
    "TwoNN, 200,000 x 64, d = 8": (twonn, 200_000, 64, 8),
    "10 neighbours, 1,000,000 x 128, d = 8": (search, 1_000_000, 128, 8),
    "10 neighbours, 1,000,000 x 128, noise": (search, 1_000_000, 128, None),
    "10 neighbours, 1,000,000 x 768, d = 16": (search, 1_000_000, 768, 16),
    "Hidalgo sweep, 1,000,000 points, K = 5, 4 chains": (sweeps, 1_000_000, (1, 2, 4, 5, 9), 4),
    "Hidalgo sweep, 2,000 points, K = 2, 4 chains": (sweeps, 2000, (4, 5), 4),
    "Tree, 1,000,000 x 50, 100 nodes": (
        elastic,
        1_000_000,
        lambda: torchid.PrincipalTree(100, branching_penalty=0),
    ),
    "Map, 1,000,000 x 50, 30 x 30": (elastic, 1_000_000, lambda: torchid.ElasticMap(shape=(30, 30))),
}

if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Job | torchid | Peak memory | Baseline | Check |\n|---|--:|--:|--:|---|")
    for title, (job, *arguments) in JOBS.items():
        if re.search(sys.argv[1] if sys.argv[1:] else "", title):
            job(title, *arguments)
