"""Simulated data of known dimension.

Every generator returns tensors of ``dtype`` on ``device``. Random numbers are drawn on the CPU, so that one
``random_state`` gives the same data on any device. ``noise`` is the standard deviation of Gaussian noise on
every feature, as a share of the features' root-mean-square standard deviation.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchid.inputs import Device, check_choice, check_count, check_number, resolve_device
from torchid.memory import check_memory, chunks
from torchid.sampling import Seed, make_generator

_HOST = torch.device("cpu")
_TURN = 2 * math.pi


class _Draws:
    """The random numbers of one data set of ``n`` points, in float64."""

    def __init__(self, n_points: int, n_features: int, random_state: Seed) -> None:
        self.n = check_count(n_points, "n_points")
        check_memory(16 * self.n * check_count(n_features, "n_features"), "The data set", _HOST)
        self.generator = make_generator(random_state, _HOST)

    def uniform(self, columns: int) -> Tensor:
        return torch.rand(self.n, columns, generator=self.generator, dtype=torch.float64, device=_HOST)

    def normal(self, columns: int, rows: int | None = None) -> Tensor:
        return torch.randn(
            rows or self.n, columns, generator=self.generator, dtype=torch.float64, device=_HOST
        )

    def finish(self, points: Tensor, noise: float, device: Device, dtype: torch.dtype) -> Tensor:
        if check_number(noise, "noise", allow_low=True):
            spread = points.var(0, correction=0).mean().sqrt()
            points = points + noise * spread * self.normal(points.shape[1], len(points))
        return points.to(resolve_device(device, points), dtype)


def _pad(points: Tensor, n_features: int) -> Tensor:
    return torch.nn.functional.pad(points, (0, n_features - points.shape[1]))


def _network(draws: _Draws, latent: Tensor, n_features: int, curvature: float) -> Tensor:
    dimension = latent.shape[1]
    if dimension > n_features:
        raise ValueError(f"A manifold of dimension {dimension} doesn't fit in {n_features} features.")
    width = max(64, 4 * dimension)
    first = draws.normal(width, dimension) * (check_number(curvature, "curvature") / math.sqrt(dimension))
    bias, second = draws.normal(width, 1) / 2, draws.normal(n_features, width) / math.sqrt(width)
    parts = chunks(len(latent), 8 * width, _HOST)
    return torch.cat([torch.addmm(bias, latent[part], first).tanh() @ second for part in parts])


def random_manifold(
    n_points: int = 2500,
    dimension: int = 8,
    n_features: int = 64,
    *,
    curvature: float = 1.0,
    noise: float = 0.0,
    random_state: Seed = None,
    device: Device = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """A smooth manifold: Gaussian latent variables through a random tanh layer.

    Parameters
    ----------
    n_points : int, default=2500
        The number of points.
    dimension : int, default=8
        The number of latent variables.
    n_features : int, default=64
        The number of features.
    curvature : float, default=1.0
        The standard deviation of the layer's inputs; the manifold flattens as it nears zero.
    noise : float, default=0.0
        The standard deviation of Gaussian noise on every feature, as a share of the features' own.
    random_state : int or generator, optional
        One seed gives the same data on any device.
    device : str or torch.device, optional
        Where the tensors go; by default the CPU.
    dtype : torch.dtype, default=torch.float32
        The type of the points.

    Returns
    -------
    X : Tensor of shape (points, features)
        The points.

    Examples
    --------
    >>> from torchid import datasets
    >>> datasets.random_manifold(100, 3, 10).shape
    torch.Size([100, 10])
    """
    draws = _Draws(n_points, n_features, random_state)
    latent = draws.normal(check_count(dimension, "dimension"))
    return draws.finish(_network(draws, latent, n_features, curvature), noise, device, dtype)


def swiss_roll(
    n_points: int = 2500,
    *,
    noise: float = 0.0,
    random_state: Seed = None,
    device: Device = None,
    dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    """The surface ``(t cos t, y, t sin t)``.

    Parameters
    ----------
    n_points : int, default=2500
        The number of points.
    noise : float, default=0.0
        The standard deviation of Gaussian noise on every feature, as a share of the features' own.
    random_state : int or generator, optional
        One seed gives the same data on any device.
    device : str or torch.device, optional
        Where the tensors go; by default the CPU.
    dtype : torch.dtype, default=torch.float32
        The type of the points.

    Returns
    -------
    X : Tensor of shape (points, features)
        The points.
    latent : Tensor of shape (points, 2)
        Their ``(t, y)``.

    Examples
    --------
    >>> from torchid import datasets
    >>> X, latent = datasets.swiss_roll(100)
    >>> bool((X[:, 1] == latent[:, 1]).all())
    True
    """
    draws = _Draws(n_points, 3, random_state)
    points = _roll(draws, 2)
    latent = torch.stack([points[:, ::2].norm(dim=1), points[:, 1]], 1)
    points = draws.finish(points, noise, device, dtype)
    return points, latent.to(points)


def _mixture(
    n_points: int | Sequence[int], dimensions: Sequence[int], n_features: int, random_state: Seed
) -> tuple[_Draws, list[Tensor], Tensor]:
    """The draws, each component's Gaussian latent variables, and the labels."""
    sizes = list(n_points) if isinstance(n_points, Sequence) else [n_points] * len(dimensions)
    if len(sizes) != len(dimensions):
        raise ValueError(f"n_points lists {len(sizes)} sizes for {len(dimensions)} dimensions.")
    draws = _Draws(sum(check_count(size, "n_points") for size in sizes), n_features, random_state)
    parts = [draws.normal(check_count(d, "dimensions"), n) for d, n in zip(dimensions, sizes, strict=True)]
    return draws, parts, torch.repeat_interleave(torch.tensor(sizes, device=_HOST))


def gaussian_mixture(
    n_points: int | Sequence[int] = 1000,
    dimensions: Sequence[int] = (1, 2, 4, 5, 9),
    *,
    offset: float = 1.0,
    noise: float = 0.0,
    random_state: Seed = None,
    device: Device = None,
    dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    """Gaussians that differ in dimension, in ``max(dimensions)`` features.

    Parameters
    ----------
    n_points : int or sequence of int, default=1000
        The size of each component.
    dimensions : sequence of int, default=(1, 2, 4, 5, 9)
        Their dimensions.
    offset : float, default=1.0
        Component ``j`` is a unit Gaussian in the first ``dimensions[j]`` features, shifted by ``j * offset``
        along every axis.
    noise : float, default=0.0
        The standard deviation of Gaussian noise on every feature, as a share of the features' own.
    random_state : int or generator, optional
        One seed gives the same data on any device.
    device : str or torch.device, optional
        Where the tensors go; by default the CPU.
    dtype : torch.dtype, default=torch.float32
        The type of the points.

    Returns
    -------
    X : Tensor of shape (points, features)
        The points.
    labels : Tensor of shape (points,)
        Their components.

    Examples
    --------
    >>> from torchid import datasets
    >>> X, labels = datasets.gaussian_mixture([20, 80], (2, 8))
    >>> X.shape, labels.bincount()
    (torch.Size([100, 8]), tensor([20, 80]))
    """
    draws, parts, labels = _mixture(n_points, dimensions, max(dimensions), random_state)
    points = torch.cat([_pad(part, max(dimensions)) + j * offset for j, part in enumerate(parts)])
    points = draws.finish(points, noise, device, dtype)
    return points, labels.to(points.device)


def manifold_mixture(
    n_points: int | Sequence[int] = 1000,
    dimensions: Sequence[int] = (2, 5, 10),
    n_features: int = 32,
    *,
    curvature: float = 1.0,
    noise: float = 0.0,
    random_state: Seed = None,
    device: Device = None,
    dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    """One `random_manifold` for each of several dimensions.

    Parameters
    ----------
    n_points : int or sequence of int, default=1000
        The size of each component.
    dimensions : sequence of int, default=(2, 5, 10)
        Their dimensions.
    n_features : int, default=32
        The number of features.
    curvature : float, default=1.0
        The standard deviation of the layer's inputs; the manifold flattens as it nears zero.
    noise : float, default=0.0
        The standard deviation of Gaussian noise on every feature, as a share of the features' own.
    random_state : int or generator, optional
        One seed gives the same data on any device.
    device : str or torch.device, optional
        Where the tensors go; by default the CPU.
    dtype : torch.dtype, default=torch.float32
        The type of the points.

    Returns
    -------
    X : Tensor of shape (points, features)
        The points.
    labels : Tensor of shape (points,)
        Their components.

    Examples
    --------
    >>> from torchid import datasets
    >>> X, labels = datasets.manifold_mixture(50, (2, 5))
    >>> X.shape, labels.bincount()
    (torch.Size([100, 32]), tensor([50, 50]))
    """
    draws, parts, labels = _mixture(n_points, dimensions, n_features, random_state)
    points = torch.cat([_network(draws, part, n_features, curvature) for part in parts])
    points = draws.finish(points, noise, device, dtype)
    return points, labels.to(points.device)


def branching_tree(
    n_points: int = 1000,
    n_features: int = 3,
    n_forks: int = 2,
    *,
    noise: float = 0.05,
    random_state: Seed = None,
    device: Device = None,
    dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor, Tensor]:
    """Points along a binary tree of straight branches of unit length.

    Branch ``b`` forks into ``2b + 1`` and ``2b + 2``, which turn 50 degrees to either side of it in a random
    plane.

    Parameters
    ----------
    n_points : int, default=1000
        The number of points.
    n_features : int, default=3
        The number of features.
    n_forks : int, default=2
        The tree has ``2 * n_forks + 1`` branches.
    noise : float, default=0.05
        The standard deviation of Gaussian noise on every feature, as a share of the features' own.
    random_state : int or generator, optional
        One seed gives the same data on any device.
    device : str or torch.device, optional
        Where the tensors go; by default the CPU.
    dtype : torch.dtype, default=torch.float32
        The type of the points.

    Returns
    -------
    X : Tensor of shape (points, features)
        The points.
    branches : Tensor of shape (points,)
        Their branches.
    times : Tensor of shape (points,)
        Their path lengths from the root.

    Examples
    --------
    >>> from torchid import datasets
    >>> X, branches, times = datasets.branching_tree(n_forks=1)
    >>> branches.unique(), float(times.max().round())
    (tensor([0, 1, 2]), 2.0)
    """
    draws = _Draws(n_points, check_count(n_features, "n_features", 2), random_state)
    unit, turn = torch.nn.functional.normalize, math.radians(50)
    headings = [unit(draws.normal(n_features, 1)[0], dim=0)]
    starts = [torch.zeros_like(headings[0])]
    for parent in range(check_count(n_forks, "n_forks", 0)):
        ahead, aside = headings[parent], draws.normal(n_features, 1)[0]
        aside = unit(aside - (aside @ ahead) * ahead, dim=0)
        headings += [math.cos(turn) * ahead + sign * math.sin(turn) * aside for sign in (1, -1)]
        starts += [starts[parent] + ahead] * 2
    position = draws.uniform(1)[:, 0] * len(starts)
    branches, along = position.long(), position.frac()
    points = torch.stack(starts)[branches] + along[:, None] * torch.stack(headings)[branches]
    points = draws.finish(points, noise, device, dtype)
    return points, branches.to(points.device), ((branches + 1.0).log2().floor() + along).to(points)


def _sphere(draws: _Draws, d: int) -> Tensor:
    return torch.nn.functional.normalize(draws.normal(d + 1), dim=1)


def _affine(draws: _Draws, d: int) -> Tensor:
    basis = [[1.2, 0.5, -0.5, 0.4, 1.1], [-0.5, 0.9, -0.2, -0.9, -0.3], [0, 0, 1, -0.1, 0]]
    latent = 4 * draws.uniform(d)
    return latent @ latent.new_tensor(basis) + latent.new_tensor([3, -1, 0, 0, 8])


def _concentrated(draws: _Draws, d: int) -> Tensor:
    a, b, c, e = draws.uniform(d).T
    ring = [b**2 * (_TURN * a).cos(), c**2 * (_TURN * a).sin()]
    bends = [b + c + (b - e) ** 2, b - 2 * c + (a - e) ** 2, -b - 2 * c + (c - e) ** 2]
    return torch.stack([*ring, *bends, a**2 - b**2 + c**2 - e**2], 1)


def _linked_discs(copies: int) -> Callable[[_Draws, int], Tensor]:
    def sample(draws: _Draws, d: int) -> Tensor:
        latent = draws.uniform(d)
        return torch.view_as_real(torch.polar(latent.roll(-1, 1), _TURN * latent)).flatten(1).tile(copies)

    return sample


def _coil(draws: _Draws, d: int) -> Tensor:
    t = _TURN * draws.uniform(d)
    radius = 2 + (8 * t).cos()
    return torch.cat([radius * t.cos(), radius * t.sin(), (8 * t).sin()], 1)


def _helicoid(draws: _Draws, d: int) -> Tensor:
    radius, t = 5 * _TURN * draws.uniform(d).T
    return torch.stack([radius * t.cos(), radius * t.sin(), t / 2], 1)


def _roll(draws: _Draws, d: int) -> Tensor:
    along, across = draws.uniform(d).T
    t = 1.5 * math.pi * (1 + 2 * along)
    return torch.stack([t * t.cos(), 21 * across, t * t.sin()], 1)


def _cube_surface(draws: _Draws, d: int) -> Tensor:
    face = torch.arange(draws.n, device=_HOST)[:, None] % (2 * d + 2)
    return draws.uniform(d + 1).scatter(1, face // 2, (face % 2).double())


def _twisted_band(draws: _Draws, d: int) -> Tensor:
    along, across = draws.uniform(d).T
    t, width = _TURN * along, across - 0.5
    radius = 1 + width * (5 * t).cos()
    return torch.stack([radius * t.cos(), radius * t.sin(), width * (5 * t).sin()], 1)


def _s_curve(draws: _Draws, d: int) -> Tensor:
    along, across = draws.uniform(d).T
    t = 3 * math.pi * (along - 0.5)
    return torch.stack([t.sin(), 2 * across, t.sign() * (t.cos() - 1)], 1)


def _spiral(draws: _Draws, d: int) -> Tensor:
    t = 5 * _TURN * draws.uniform(d)
    return torch.cat([100 * t.cos(), 100 * t.sin(), t], 1)


def _skewed(draws: _Draws, d: int) -> Tensor:
    # Beta(10, 1/2) is a ratio of chi-squared variables with 20 and 21 degrees of freedom.
    squares = draws.normal(21 * d).square().unflatten(1, (d, 21))
    x = squares[..., 1:].sum(-1) / squares.sum(-1)
    return torch.cat([x * (_TURN * x).cos().sin(), x * (_TURN * x).sin().cos()], 1).tile(2)


def _paired(draws: _Draws, d: int) -> Tensor:
    x = draws.uniform(d)
    return torch.cat([(x * x.flip(1).cos()).tan(), (x.flip(1) * x.sin()).atan()], 1).tile(2)


def _paraboloid(draws: _Draws, d: int) -> Tensor:
    waits = -(-draws.uniform(d + 1)).log1p()
    x = waits[:, :1] / (waits[:, :1] + waits[:, 1:])
    x = torch.cat([x, x.square().sum(1, keepdim=True)], 1)
    return torch.cat([x, x.sin(), x.square()], 1)


class Manifold(NamedTuple):
    """An entry of ``BENCHMARKS``, which maps the names that `benchmark` takes.

    Attributes
    ----------
    dimension : int
        The true dimension.
    n_features : int
        The number of features.
    standard : bool
        Whether it is one of the usual 15.
    sample : callable
        What `benchmark` draws it with.

    Examples
    --------
    >>> from torchid import datasets
    >>> datasets.BENCHMARKS["M7_Roll"].dimension
    2
    """

    dimension: int
    n_features: int
    standard: bool
    sample: Callable[[_Draws, int], Tensor]


BENCHMARKS = {
    "M1_Sphere": Manifold(10, 11, True, _sphere),
    "M2_Affine_3to5": Manifold(3, 5, True, _affine),
    "M3_Nonlinear_4to6": Manifold(4, 6, True, _concentrated),
    "M4_Nonlinear": Manifold(4, 8, True, _linked_discs(1)),
    "M5a_Helix1d": Manifold(1, 3, False, _coil),
    "M5b_Helix2d": Manifold(2, 3, True, _helicoid),
    "M6_Nonlinear": Manifold(6, 36, True, _linked_discs(3)),
    "M7_Roll": Manifold(2, 3, True, _roll),
    "M8_Nonlinear": Manifold(12, 72, False, _linked_discs(3)),
    "M9_Affine": Manifold(20, 20, True, lambda draws, d: 5 * draws.uniform(d) - 2.5),
    "M10a_Cubic": Manifold(10, 11, True, _cube_surface),
    "M10b_Cubic": Manifold(17, 18, True, _cube_surface),
    "M10c_Cubic": Manifold(24, 25, True, _cube_surface),
    "M10d_Cubic": Manifold(70, 71, True, _cube_surface),
    "M11_Moebius": Manifold(2, 3, True, _twisted_band),
    "M12_Norm": Manifold(20, 20, True, _Draws.normal),
    "M13a_Scurve": Manifold(2, 3, False, _s_curve),
    "M13b_Spiral": Manifold(1, 13, True, _spiral),
    "Mbeta": Manifold(10, 40, False, _skewed),
    "Mn1_Nonlinear": Manifold(18, 72, False, _paired),
    "Mn2_Nonlinear": Manifold(24, 96, False, _paired),
    "Mp1_Paraboloid": Manifold(3, 12, False, _paraboloid),
    "Mp2_Paraboloid": Manifold(6, 21, False, _paraboloid),
    "Mp3_Paraboloid": Manifold(9, 30, False, _paraboloid),
}
"""The manifolds of Hein and Audibert (2005) and Campadelli et al. (2015), under scikit-dimension's names."""


def benchmark(
    name: str,
    n_points: int = 2500,
    *,
    noise: float = 0.0,
    random_state: Seed = None,
    device: Device = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Points on one of the standard manifolds.

    Parameters
    ----------
    name : str
        A key of ``BENCHMARKS``.
    n_points : int, default=2500
        The number of points.
    noise : float, default=0.0
        The standard deviation of Gaussian noise on every feature, as a share of the features' own.
    random_state : int or generator, optional
        One seed gives the same data on any device.
    device : str or torch.device, optional
        Where the tensors go; by default the CPU.
    dtype : torch.dtype, default=torch.float32
        The type of the points.

    Returns
    -------
    X : Tensor of shape (points, features)
        The points.

    Examples
    --------
    >>> from torchid import datasets
    >>> datasets.benchmark("M1_Sphere", 100).shape
    torch.Size([100, 11])
    """
    check_choice(name, "name", BENCHMARKS)
    manifold = BENCHMARKS[name]
    draws = _Draws(n_points, manifold.n_features, random_state)
    points = _pad(manifold.sample(draws, manifold.dimension), manifold.n_features)
    return draws.finish(points, noise, device, dtype)
