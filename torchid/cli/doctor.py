"""``torchid doctor``: checks this machine's devices against float64 brute force, and times them."""

import logging
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchid import __version__
from torchid.datasets import branching_tree, gaussian_mixture, random_manifold
from torchid.elastic.maps import ElasticMap
from torchid.memory import budget, chunks
from torchid.mixture import Hidalgo
from torchid.neighbors import fused_scan_objection, knn

_K, _CHECKED_ROWS, _TIMED_ROWS = 10, 200, 2000
# What `knn` promises of its distances.
_TOLERANCE = 1e-5
# Rows in a large job: enough to reach the back ends that only large jobs get, in a few seconds.
_LARGE = {"cpu": 20_000, "cuda": 200_000}
_LIBRARIES = ("torch", "numpy", "scipy", "scikit-learn", "faiss-cpu", "numba", "triton")


class Check(NamedTuple):
    """One line of the result."""

    name: str
    passed: bool
    detail: str


def run(devices: list[torch.device] | None = None) -> int:
    """Print the checks of these devices, by default of all. Returns 1 if any fails."""
    installed = {found.name.lower(): found.version for found in metadata.distributions() if found.name}
    print(f"torchid {__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(", ".join(f"{name} {installed.get(name, 'absent')}" for name in _LIBRARIES))
    cards = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    # Cards of one model run the same kernels.
    models = {torch.cuda.get_device_name(card): card for card in reversed(cards)}
    failures = 0
    for device in devices or [torch.device("cpu"), *models.values()]:
        print(f"\n{_describe(device)}; working memory {budget(device) / 1e9:.1f} GB", flush=True)
        for check in _checks(device):
            failures += not check.passed
            print(f"  {'ok  ' if check.passed else 'FAIL'} {check.name}: {check.detail}", flush=True)
    print(f"\n{failures} check(s) failed." if failures else "\nAll checks passed.")
    return int(failures > 0)


def _describe(device: torch.device) -> str:
    if device.type != "cuda":
        return f"{device}: {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} thread(s)"
    major, minor = torch.cuda.get_device_capability(device)
    scan = f"not used, as {reason}" if (reason := fused_scan_objection(device)) else "used"
    return f"{device}: {torch.cuda.get_device_name(device)}, capability {major}.{minor}; fused scan {scan}"


def _checks(device: torch.device) -> Iterator[Check]:
    n, generator = _LARGE.get(device.type, _LARGE["cpu"]), torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    jobs: dict[str, Callable[[], tuple[bool, str]]] = {
        "small cloud": lambda: _search(noise(500, 20).to(device)),
        "noise": lambda: _search(noise(n, 128).to(device)),
        "smooth manifold": lambda: _search(random_manifold(n, 6, 64, random_state=0, device=device)),
        "three features": lambda: _search(noise(n, 3).to(device)),
        "tight, far clusters": lambda: _search(
            (noise(n // 4, 32) + 1e4 * noise(n // 4, 1).sign()).to(device)
        ),
        "whole numbers": lambda: _search(noise(n // 4, 200).gt(2).float().to(device)),
        "cosine": lambda: _search(noise(n // 4, 384).to(device), "cosine"),
        "manhattan": lambda: _search(noise(n // 4, 32).to(device), "manhattan"),
        "elastic map": lambda: _elastic(device),
        "Hidalgo": lambda: _segments(device),
    }
    for name, job in jobs.items():
        try:
            yield Check(name, *job())
        except Exception as error:  # The other checks still tell what works.
            yield Check(name, False, f"{type(error).__name__}: {error}")


def _timed(function: Callable[[], Tensor]) -> float:
    """The seconds of one call. Reading its result waits for the device."""
    start = time.perf_counter()
    float(function().sum())
    return time.perf_counter() - start


@contextmanager
def _rounds() -> Iterator[list[Any]]:
    """The search's log records, one for each round."""
    logger, handler = logging.getLogger("torchid.neighbors"), BufferingHandler(10**6)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _search(X: Tensor, metric: str = "euclidean") -> tuple[bool, str]:
    order, rows = 1 if metric == "manhattan" else 2, slice(0, None, max(1, len(X) // _CHECKED_ROWS))
    with _rounds() as records:
        found = knn(X, _K, metric).distances[rows].cpu()
        backends = dict.fromkeys(record.getMessage().partition(": ")[2] for record in records)

    def nearest(queries: Tensor, points: Tensor, mode: str) -> Tensor:
        parts = chunks(len(queries), 8 * len(points), points.device, least=256)
        tables = (torch.cdist(queries[part], points, order, mode) for part in parts)
        return torch.cat([table.topk(_K + 1, largest=False).values[:, 1:] for table in tables])

    exact = X.cpu().double()
    exact = torch.nn.functional.normalize(exact) if metric == "cosine" else exact
    truth = nearest(exact[rows], exact, "donot_use_mm_for_euclid_dist")
    truth = truth.square() / 2 if metric == "cosine" else truth
    error = float(((found - truth).abs() / truth.clamp_min(torch.finfo(truth.dtype).tiny)).max())

    def baseline() -> Tensor:
        return nearest(X[:_TIMED_ROWS], X, "use_mm_for_euclid_dist_if_necessary")

    ours = _timed(lambda: knn(X, _K, metric).distances)
    theirs = min(_timed(baseline) for _ in range(2)) * max(1, len(X) / _TIMED_ROWS)
    return error <= _TOLERANCE, (
        f"{len(X):,} x {X.shape[1]}, error {error:.0e}, {ours * 1e3:,.1f} ms "
        f"({theirs / ours:.1f}x cdist + topk) by {'; then '.join(backends)}"
    )


def _elastic(device: torch.device) -> tuple[bool, str]:
    X = branching_tree(5000, 20, random_state=0)[0]
    fitted = ElasticMap((8, 8), random_state=0).fit(X.to(device))
    truth = torch.cdist(X.double(), fitted.nodes_.cpu()).amin(1).square().mean()
    error = abs(fitted.mse_ / float(truth) - 1)
    return error <= _TOLERANCE and fitted.converged_, f"error of the squared distances {error:.0e}"


def _segments(device: torch.device) -> tuple[bool, str]:
    X, labels = gaussian_mixture(500, (2, 8), offset=5, random_state=0, device=device)
    fitted = Hidalgo(2, random_state=0).fit(X)
    share = float((fitted.labels_ == labels).double().mean())
    return share > 0.95, f"{share:.0%} of two separate Gaussians labelled rightly"
