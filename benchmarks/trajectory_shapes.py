"""Simulated trajectories of known shape, number of ends and order."""

from typing import NamedTuple

import numpy as np

TURN = 2 * np.pi


class Sample(NamedTuple):
    """Rows, their distance from the start (NaN off its piece), and the true shape and number of ends."""

    X: np.ndarray
    time: np.ndarray
    shape: str
    n_ends: int


def _positions(rng, n, uneven):
    """Places in (0, 1): even, or four times as dense at one end as at the other."""
    u = rng.random(n)
    return (4**u - 1) / 3 if uneven else u


def _curve(path, shape="line"):
    def draw(rng, n, n_features, uneven):
        t = _positions(rng, n, uneven)
        return np.column_stack(path(t)), t, shape, 2 * (shape == "line")

    return draw


def _arms(rng, n, uneven, starts, steps, depths, bends=0.0):
    shares = rng.permutation(np.geomspace(1, 4 if uneven else 1, len(starts)))
    arm, t = rng.choice(len(starts), n, p=shares / shares.sum()), rng.random((n, 1))
    starts, steps = np.array(starts, float), np.array(steps, float)
    X = starts[arm] + t * steps[arm] + t * (1 - t) * (bends + 0 * steps)[arm]
    return X, np.array(depths)[arm] + t[:, 0] * np.linalg.norm(steps, axis=1)[arm]


def _headings(rng, count, n_features):
    """Unit vectors at least 55 degrees apart."""
    if n_features == 2:
        angles = (np.arange(count) + rng.uniform(-0.04, 0.04, count)) * TURN / count
        return np.c_[np.cos(angles), np.sin(angles)]
    while True:
        vectors = rng.normal(size=(count, min(n_features, 8)))
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        if np.triu(vectors @ vectors.T, 1).max() < 0.57:
            return vectors


def _star(count):
    def draw(rng, n, n_features, uneven):
        steps = _headings(rng, count, n_features) * rng.uniform(0.8, 1.2, (count, 1))
        starts, depths = 0 * steps, np.full(count, np.linalg.norm(steps[0]))
        starts[0], steps[0], depths[0] = steps[0], -steps[0], 0
        return *_arms(rng, n, uneven, starts, steps, depths), "tree", count

    return draw


def _tree(n_forks, bend=0.0):
    def draw(rng, n, n_features, uneven):
        size = min(n_features, 8)
        starts, steps, depths = [np.zeros(size)], [np.eye(size)[0]], [0]
        for parent in range(n_forks):
            ahead, aside = steps[parent] / np.linalg.norm(steps[parent]), rng.normal(size=size)
            aside -= aside @ ahead * ahead
            angle = 1.0 if parent == 0 else 0.7
            for sign in (1, -1):
                heading = np.cos(angle) * ahead + sign * np.sin(angle) * aside / np.linalg.norm(aside)
                starts.append(starts[parent] + steps[parent])
                steps.append(heading * rng.uniform(0.8, 1.2))
                depths.append(depths[parent] + np.linalg.norm(steps[parent]))
        bends = bend * rng.normal(size=(len(steps), size)) / np.sqrt(size)
        return *_arms(rng, n, uneven, starts, steps, depths, bends), "tree", n_forks + 2

    return draw


def _lasso(rng, n, n_features, uneven):
    tail, t = rng.random(n) < (0.15 if uneven else 0.3), rng.random(n)
    ring = np.c_[np.cos(TURN * t), np.sin(TURN * t)] / 2
    time = np.where(tail, t, 1 + np.pi * np.minimum(t, 1 - t))
    return np.where(tail[:, None], np.c_[1.5 - t, 0 * t], ring), time, "graph", 1


def _parallel(rng, n, n_features, uneven):
    other, t = rng.random(n) < (0.25 if uneven else 0.5), rng.random(n)
    return np.c_[2 * t, rng.uniform(0.7, 1.5) * other], np.where(other, np.nan, t), "forest", 4


def _forest(*parts):
    def draw(rng, n, n_features, uneven):
        drawn = [part(rng, n // len(parts), n_features, uneven) for part in parts]
        size, blocks = min(n_features, 8), []
        for (X, *_), heading in zip(drawn, _headings(rng, len(parts), n_features), strict=True):
            blocks.append(_embed(rng, X - X.mean(0), size) + 4 * heading)
        time = np.r_[drawn[0][1], np.full(sum(map(len, blocks[1:])), np.nan)]
        return np.concatenate(blocks), time, "forest", sum(piece[3] for piece in drawn)

    return draw


def _stages(centres, times, shape, n_ends):
    def draw(rng, n, n_features, uneven):
        shares = rng.permutation(np.geomspace(1, 3 if uneven else 1, len(centres)))
        stage = rng.choice(len(centres), n, p=shares / shares.sum())
        return np.array(centres, float)[stage], np.array(times, float)[stage], shape, n_ends

    return draw


def _blob(draw):
    return lambda rng, n, n_features, uneven: (draw(rng, n, n_features), np.full(n, np.nan), "none", 2)


def _waves(rng, n, n_features, uneven):
    t = _positions(rng, n, uneven)
    return np.exp(-(((t[:, None] - np.linspace(0, 1, max(10, n_features))) / 0.15) ** 2)), t, "line", 2


def _hairpin(t):
    angle = np.clip((t - 0.42) / 0.16, 0, 1) * np.pi
    return 0.3 * np.sin(angle) - 6 * np.clip(abs(t - 0.5) - 0.08, 0, 1), 0.3 * np.cos(angle)


def _spiral(t):
    angle = TURN * (0.5 + 2.5 * t)
    return 0.6 * angle / TURN * np.cos(angle), 0.6 * angle / TURN * np.sin(angle)


def _embed(rng, X, n_features):
    return X @ np.linalg.qr(rng.normal(size=(max(n_features, X.shape[1]), X.shape[1])))[0].T


_LINE = _curve(lambda t: (1.5 * t,))
_RING = _curve(lambda t: (0.7 * np.cos(TURN * t), 0.7 * np.sin(TURN * t)), "cycle")
_HALF = np.linspace(0, 2.5, 6)
FAMILIES = {
    "line": _LINE,
    "hairpin": _curve(_hairpin),
    "helix": _curve(lambda t: (np.cos(2 * TURN * t), np.sin(2 * TURN * t), 1.6 * t)),
    "spiral": _curve(_spiral),
    "waves": _waves,
    "Y": _star(3),
    "star of 6": _star(6),
    "tree of 5": _tree(3),
    "ring": _RING,
    "lasso": _lasso,
    "parallel lines": _parallel,
    "Y and line": _forest(_star(3), _LINE),
    "stages": _stages(np.c_[1.5 * np.cos(_HALF), 1.5 * np.sin(_HALF)], _HALF, "line", 2),
    "forking stages": _stages(
        [[0, 0], [0.8, 0], [1.6, 0], [2.1, 0.6], [2.1, -0.6], [2.6, 1.2], [2.6, -1.2]],
        [0, 1, 2, 3, 3, 4, 4],
        "tree",
        3,
    ),
    "Gaussian": _blob(lambda rng, n, size: rng.normal(size=(n, size))),
    "stretched Gaussian": _blob(
        lambda rng, n, size: rng.normal(size=(n, size)) / np.arange(1, size + 1) ** 0.6
    ),
    "cube": _blob(lambda rng, n, size: 3 * rng.random((n, size))),
}
"""The families that the defaults were chosen on."""
HELD_OUT = {
    "sine": _curve(lambda t: (3 * t, 0.5 * np.sin(1.5 * TURN * t))),
    "open ring": _curve(lambda t: (np.cos(0.8 * TURN * t), np.sin(0.8 * TURN * t))),
    "star of 4": _star(4),
    "curved tree of 4": _tree(2, bend=0.6),
    "tree of 7": _tree(5),
    "saddle ring": _curve(
        lambda t: (1.2 * np.cos(TURN * t), 0.6 * np.sin(TURN * t), np.cos(2 * TURN * t) / 3), "cycle"
    ),
    "ring and line": _forest(_LINE, _RING),
    "three lines": _forest(_LINE, _LINE, _LINE),
    "heavy tails": _blob(lambda rng, n, size: rng.standard_t(5, (n, size))),
    "skewed": _blob(lambda rng, n, size: rng.gamma(3, size=(n, size))),
}


def simulate(family, n_points, n_features, noise, uneven=False, seed=0):
    """A sample of a family, whose arms are about 1 long, turned into ``n_features`` with Gaussian noise."""
    rng = np.random.default_rng(seed)
    X, *truth = (FAMILIES | HELD_OUT)[family](rng, n_points, n_features, uneven)
    X = _embed(rng, X, n_features)
    return Sample(X + noise * rng.normal(size=X.shape), *truth)


def settings(families, n_each, seed=0):
    """``n_each`` arguments of `simulate` for each family, which cover the sizes in turn."""
    rng, sizes = np.random.default_rng(seed), (200, 500, 2000, 10_000, 300, 1000, 5000, 100_000)
    for family in families:
        for k in range(n_each):
            n_points = sizes[k % len(sizes)]
            n_features = int(rng.choice([2, 3, 10, 20, 50, 200][: 4 if n_points > 10_000 else 6]))
            noise = float(rng.choice([0.01, 0.03, 0.05, 0.08]))
            yield family, n_points, n_features, noise, bool(rng.integers(2)), int(rng.integers(10**6))
