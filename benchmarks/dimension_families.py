"""Random problems of known dimension, on which `torchid.estimate` is calibrated.

Each draws a latent law, a way to bend it, a size and a noise level. None is a benchmark manifold, and the
networks use neither tanh nor sine, on which the result is evaluated.
"""

import math

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.special import erf, j1, ndtr

ACTIVATIONS = [
    lambda x: np.logaddexp(0, 2 * x),
    lambda x: x * (1 + erf(x / math.sqrt(2))),
    lambda x: x / (1 + np.abs(x)),
    lambda x: x / np.sqrt(1 + x**2),
    lambda x: np.arcsinh(x),
    lambda x: np.maximum(x, 0.1 * x),
    lambda x: x + 0.3 * x**2,
    lambda x: j1(1.2 * x),
    lambda x: x * np.exp(-(x**2) / 4),
]


def log_uniform(rng, low, high, size=None):
    return np.exp(rng.uniform(math.log(low), math.log(high), size))


def standardized(x):
    x = x - x.mean(0)
    return x / np.sqrt(x.var(0).mean())


def frame(rng, n_in, n_out):
    """A random linear map into at least as many features: rigid, or Gaussian."""
    matrix = rng.normal(size=(n_out, n_in))
    return np.linalg.qr(matrix)[0].T if n_out >= n_in and rng.random() < 0.5 else matrix.T


def latent(rng, n, d):
    kind = rng.choice(6, p=[0.32, 0.32, 0.08, 0.08, 0.12, 0.08])
    z = rng.normal(size=(n, d))
    if kind == 1:
        z = rng.random((n, d))
    elif kind == 2:
        z *= rng.random((n, 1)) ** (1 / d) / np.linalg.norm(z, axis=1, keepdims=True)
    elif kind == 3:
        z /= np.sqrt(rng.chisquare(rng.uniform(4, 12), (n, rng.choice([1, d]))))
    elif kind == 4:
        z = rng.gamma(log_uniform(rng, 0.3, 3), size=(n, d))
    elif kind == 5:
        centres = rng.normal(size=(rng.integers(2, 12), d)) * log_uniform(rng, 0.5, 5)
        z += centres[rng.integers(len(centres), size=n)]
    stretch = rng.random()
    if stretch < 0.3:
        z = z * log_uniform(rng, 1, log_uniform(rng, 1.5, 12), d)
    elif stretch < 0.45:
        z = standardized(z) + rng.normal(size=(n, 1)) * log_uniform(rng, 0.3, 2) if d > 2 else z
    return standardized(z)


def flat(rng, n, d):
    return latent(rng, n, d)


def skewed(rng, n, d):
    """Independent or correlated variables with long tails, or piled up against an edge."""
    z = rng.normal(size=(n, d)) + rng.normal(size=(n, 1)) * rng.choice([0, rng.random()])
    u = ndtr(z / z.std()).clip(1e-9, 1 - 1e-9)
    strength = log_uniform(rng, 0.5, 2) * log_uniform(rng, 0.7, 1.4, rng.choice([1, d]))
    laws = [
        (-np.log(u)) ** (1.4 * strength),
        (u / (1 - u)) ** (0.5 * strength),
        np.sinh(np.arcsinh(z) * (1 + strength)),
        u ** (0.35 * -strength) - (1 - u) ** (0.35 * -strength),
        u ** (1 + 1.5 * strength),
    ]
    return laws[rng.integers(len(laws))]


def textured(rng, n, d):
    """Detail of any strength on one or two large factors, as contrast is on brightness in a photograph."""
    detail = rng.normal(size=(n, d)) * np.arange(1, d + 1) ** -rng.uniform(0, 0.6)
    detail *= np.exp(rng.uniform(0.7, 1.8) * standardized(rng.gamma(log_uniform(rng, 3, 100), size=(n, 1))))
    n_factors = min(rng.integers(1, 3), d - 1)
    detail[:, :n_factors] += rng.normal(size=(n, n_factors)) * np.abs(detail).mean() * log_uniform(rng, 3, 20)
    return detail


def network(rng, n, d):
    x, activation = latent(rng, n, d), ACTIVATIONS[rng.integers(len(ACTIVATIONS))]
    width, gain = int(max(2 * d + 2, log_uniform(rng, 16, 256))), log_uniform(rng, 0.6, 2.2)
    for _ in range(rng.choice([1, 2, 3], p=[0.45, 0.4, 0.15])):
        weights = rng.normal(size=(x.shape[1], width)) * gain / math.sqrt(x.shape[1])
        x = standardized(activation(x @ weights + rng.normal(size=width) * rng.uniform(0, 0.8)))
    return x @ rng.normal(size=(width, int(log_uniform(rng, 1.3 * d + 2, max(3 * d, 128)))))


def power_law(rng, n_in, n_out, decay):
    """A random linear map whose singular values fall as a power of their rank."""
    gains = np.arange(1, n_in + 1) ** -decay
    inner = rng.normal(size=(n_in, n_in)) * gains / np.linalg.norm(gains)
    return inner @ rng.normal(size=(n_in, n_out)) / math.sqrt(n_in)


def deep(rng, n, d):
    """A deep residual network with layer norms, whose weights have power-law spectra as trained ones do."""
    z = rng.normal(size=(n, d)) if rng.random() < 0.6 else latent(rng, n, d)
    width, decay = int(max(3 * d, log_uniform(rng, 64, 160))), rng.uniform(0.1, 0.8)
    activation = ACTIVATIONS[rng.choice([1, 5])]
    x = rng.normal(size=width) + log_uniform(rng, 0.1, 2) * standardized(z @ rng.normal(size=(d, width)))
    for _ in range(rng.integers(3, 9)):
        hidden = activation(1.5 * x @ power_law(rng, width, width, decay))
        x = x * rng.uniform(0.3, 1) + (hidden - hidden.mean(0)) @ power_law(rng, width, width, decay)
        x = x / np.sqrt((x**2).mean(1, keepdims=True)) + 0.3 * rng.normal(size=width)
    return x


def field(rng, n, d):
    """A random field with a power law of frequencies, as the features of a moving picture are."""
    z = rng.uniform(-1, 1, (n, d)) * log_uniform(rng, 1, log_uniform(rng, 1, 4), d)
    speeds = log_uniform(rng, 0.3, max(1, n ** (1 / d)) * log_uniform(rng, 0.5, 2), 200)
    phases = standardized(z) @ rng.normal(size=(d, 200)) * speeds / math.sqrt(d)
    return np.cos(phases + rng.uniform(0, 2 * math.pi, 200)) * speeds ** -rng.uniform(0.4, 1.2)


def tapered(rng, n, d):
    """Latent variables with a power-law spectrum, flat or slightly bent."""
    z = rng.normal(size=(n, d)) * np.arange(1, d + 1) ** -rng.uniform(0.2, 0.7)
    x = standardized(z @ frame(rng, d, 3 * d + 8))
    return x + rng.choice([0, log_uniform(rng, 0.02, 0.3)]) * np.abs(x)


def nested(rng, n, d):
    """Clusters within clusters, and perhaps families of close variants, all on one manifold."""
    z = rng.normal(size=(rng.integers(2, 8), d)) * log_uniform(rng, 0.7, 3)
    for size in (int(log_uniform(rng, 10, max(11, n / 15))), n):
        z = z[rng.choice(len(z), size, p=rng.dirichlet(np.ones(len(z))))] * log_uniform(rng, 0.8, 2)
        z = z + rng.normal(size=z.shape)
    variants = np.flatnonzero(rng.random(n) < rng.choice([0, rng.uniform(0.05, 0.4)]))
    steps = rng.normal(size=(len(variants), d)) * rng.uniform(0.1, 0.9, (len(variants), 1))
    z[variants] = z[rng.integers(max(1, n // 5), size=len(variants))] + steps
    x = standardized(z) @ rng.normal(size=(d, 3 * d + 16)) * log_uniform(rng, 0.5, 1.5) / math.sqrt(d)
    return ACTIVATIONS[rng.integers(len(ACTIVATIONS))](x + 0.5 * rng.normal(size=x.shape[1]))


def ridges(rng, n, d):
    """Round latent data through wide layers, whose activation is a random spline."""
    x = standardized(rng.normal(size=(n, d)) if rng.random() < 0.5 else rng.random((n, d)))
    width, grid = int(max(2 * d + 2, log_uniform(rng, 48, 256))), np.linspace(-6, 6, 25)
    for _ in range(rng.integers(1, 3)):
        wiggles = CubicSpline(np.linspace(-6, 6, 9), rng.normal(size=9), bc_type="natural")
        activation = CubicSpline(grid, erf(grid / 1.5) + wiggles(grid) * log_uniform(rng, 0.05, 0.8))
        x = x @ rng.normal(size=(x.shape[1], width)) * log_uniform(rng, 0.8, 1.8) / math.sqrt(x.shape[1])
        x = standardized(activation(x + rng.normal(size=width) * rng.uniform(0, 0.6)))
    return x @ rng.normal(size=(width, int(log_uniform(rng, 1.5 * d + 2, max(4 * d, 128)))))


def folded(rng, n, d):
    """The same with Bessel functions, which turn back on themselves, so that little stays linear."""
    x = standardized(rng.normal(size=(n, d)) if rng.random() < 0.5 else rng.random((n, d)))
    width = int(max(2 * d, log_uniform(rng, 48, 256)))
    for _ in range(rng.integers(1, 3)):
        x = x @ rng.normal(size=(x.shape[1], width)) * log_uniform(rng, 0.7, 1.6) / math.sqrt(x.shape[1])
        x = standardized(j1(x + rng.normal(size=width) * rng.uniform(0, 0.6)))
    return x @ rng.normal(size=(width, int(log_uniform(rng, 1.5 * d + 2, max(4 * d, 128)))))


def bumps(rng, n, d):
    """The responses of sensors that each see a small part of the latent space."""
    z = latent(rng, n, d)
    sensors = rng.normal(size=(int(log_uniform(rng, 12 * d, 300)), d)) * 1.3
    squares = (z**2).sum(1, keepdims=True) - 2 * z @ sensors.T + (sensors**2).sum(1)
    return (1 + squares / (d * log_uniform(rng, 0.3, 4))) ** -2


def sparse(rng, n, d):
    """Each feature is a wavy function of one or two of the latent variables."""
    z = latent(rng, n, d)
    first = np.tile(np.arange(d), rng.integers(2, 5))
    second = (first + rng.integers(1, max(2, d))) % d
    speed = log_uniform(rng, 0.5, 2.2) * rng.uniform(0.7, 1.3, len(first))
    phase = rng.uniform(0, math.pi, d)[first] + np.arange(len(first)) // d * rng.uniform(1, 2)
    waves = np.cos(speed * z[:, first] + phase)
    return waves * np.logaddexp(0, 1 + rng.choice([0, 1]) * rng.random() * 2 * z[:, second])


def closed(rng, n, d):
    """The surface of a ball in a p-norm."""
    p = rng.choice([2, log_uniform(rng, 1.3, 6)])
    z = rng.gamma(1 / p, size=(n, d + 1)) ** (1 / p) * rng.choice([-1, 1], (n, d + 1))
    return z / np.linalg.norm(z, p, axis=1, keepdims=True) * rng.uniform(rng.choice([0.5, 1]), 1, d + 1)


def shell(rng, n, d):
    """A ball in a p-norm, up to nearly a cube: solid, or only its surface in one more feature."""
    p, hollow = log_uniform(rng, 1.5, 60), rng.random() < 0.5
    z = rng.gamma(1 + 1 / p, size=(n, d + hollow)) ** (1 / p) * rng.uniform(-1, 1, (n, d + hollow))
    return z / np.linalg.norm(z, p, axis=1, keepdims=True) * rng.random((n, 1)) ** ((not hollow) / d)


def graph(rng, n, d):
    """Latent variables, and a few quadratic functions of them."""
    z, extra = latent(rng, n, d), int(log_uniform(rng, 1, 2 * d + 1))
    bends = [(z @ rng.normal(size=(d, 2))).prod(1) / d for _ in range(extra)]
    return np.column_stack([z, np.stack(bends, 1) * log_uniform(rng, 0.1, 1.2)])


def product(rng, n, d):
    first = int(rng.integers(1, d))
    parts = [(flat, network, closed, graph)[rng.integers(4)](rng, n, size) for size in (first, d - first)]
    return np.hstack(
        [
            standardized(x) * math.sqrt(size / x.shape[1])
            for x, size in zip(parts, (first, d - first), strict=True)
        ]
    )


def knotted(rng, n, d):
    """Several small closed surfaces side by side, or the outer product of two pieces."""
    if rng.random() < 0.5:
        sizes = np.bincount(rng.integers(max(2, d // rng.integers(1, 5)), size=d))
        return np.hstack([standardized(closed(rng, n, size)) for size in sizes if size])
    first = int(rng.integers(1, d))
    left, right = closed(rng, n, first), (closed, latent)[rng.integers(2)](rng, n, d - first)
    return (left[:, :, None] * right[:, None]).reshape(n, -1)


def quadrics(rng, n_forms, d):
    forms = rng.normal(size=(n_forms, d, d))
    return (forms + forms.mT) / math.sqrt(8 * d)


def polynomial(rng, n, d):
    """Random quadratic forms of the latent variables, bent so much that the span may be full and round."""
    z = rng.normal(size=(n, d)) if rng.random() < 0.5 else latent(rng, n, d)
    z = z + rng.normal(size=d) * log_uniform(rng, 0.1, 1.5)
    forms = quadrics(rng, int(log_uniform(rng, 1.3 * d + 2, 4 * d + 2)), d)
    return np.einsum("nfd,nd->nf", np.tensordot(z, forms, (1, 2)), z)


def variety(rng, n, d):
    """The unit vectors at which several random quadratic forms vanish, found by Newton's method."""
    forms = quadrics(rng, n_forms := int(rng.integers(1, min(1.3 * d, 12))), d + n_forms + 1)
    x = rng.normal(size=(n, forms.shape[1]))
    for _ in range(7):
        x /= np.linalg.norm(x, axis=1, keepdims=True)
        slopes = np.tensordot(x, forms, (1, 2))
        misses = slopes @ x[..., None]
        x -= (slopes.mT @ np.linalg.solve(slopes @ slopes.mT, misses))[..., 0] / 2
    return x[abs(misses).max((1, 2)) < 1e-4]


def peaks(rng, n, d):
    """A signal of Lorentzian peaks, of which ``d`` places, heights and widths vary."""
    per_peak = int(rng.integers(1, min(d, 3) + 1))
    n_peaks = -(-d // per_peak)
    z = np.zeros((3 * n_peaks, n, 1))
    z[:d] = rng.uniform(-1, 1, (d, n, 1))
    place, height, width = z.reshape(3, n_peaks, n, 1)
    places = np.arange(n_peaks)[:, None, None] + place * log_uniform(rng, 0.08, 0.4)
    offsets = (np.arange(-0.5, n_peaks - 0.5, 1 / 16) - places) / log_uniform(rng, 0.12, 0.3)
    return (np.exp(0.5 * height) / (1 + (offsets / np.exp(0.4 * width)) ** 2)).sum(0)


def coiled(rng, n, d):
    """One variable winds round, until the turns come within a few neighbour distances of each other."""
    z = rng.random((n, d))
    turns = log_uniform(rng, 0.7, max(1, 0.45 * n ** (1 / (d + 1))))
    angle, ramp = 2 * math.pi * turns * z[:, 0], z[:, 0] * log_uniform(rng, 0.5, 3)
    if rng.random() < 0.5:
        return np.column_stack([(0.3 + ramp) * np.cos(angle), (0.3 + ramp) * np.sin(angle), 2 * z[:, 1:]])
    radius = 1 if d == 1 else rng.random() + z[:, 1]
    return np.column_stack([radius * np.cos(angle), radius * np.sin(angle), ramp, z[:, 2:]])


def islands(rng, n, d):
    """Small samples of one manifold, far apart and perhaps each turned its own way."""
    x = standardized((flat, flat, network, graph)[rng.integers(4)](rng, n, d))
    count = max(2, int(n / log_uniform(rng, 15, 120)))
    labels = rng.choice(count, n, p=rng.dirichlet(np.full(count, log_uniform(rng, 1, 30))))
    turned, distance = rng.random() < 0.4, log_uniform(rng, 3, 50)
    for label in range(count):
        part = x[labels == label]
        part = part[:, rng.permutation(x.shape[1])] if turned else part
        x[labels == label] = part + distance * rng.normal(size=x.shape[1])
    return x


def lattice(rng, n, d):
    """Integer points: a whole grid, or a random part of one."""
    side = max(2, round(n ** (1 / d)))
    if side > 2 and side**d < 2 * n and rng.random() < 0.5:
        return np.indices([side] * d).reshape(d, -1).T
    return rng.integers(max(2, int(side * log_uniform(rng, 1, 4))), size=(n, d))


def fractal(rng, n, d):
    """A random choice of the cells of a grid, repeated within each. Its dimension is no whole number."""
    n_features, base = d + 1, int(rng.integers(2, 4))
    n_cells = int(rng.integers(base**d + 1, base**n_features)) if base**d > 2 else 3
    cells = np.stack(np.unravel_index(rng.permutation(base**n_features)[:n_cells], [base] * n_features), 1)
    x = sum(cells[rng.integers(n_cells, size=n)] * float(base) ** -depth for depth in range(20))
    return x, math.log(n_cells, base)


def layered(rng, n, d):
    """Smooth sheets of dimension ``d``, stacked as a Cantor set and bent, as in a chaotic attractor."""
    excess = rng.uniform(0.15, 0.75)
    across = rng.integers(2, size=(n, 20)) @ 2 ** (-np.arange(20) / excess)
    z = np.column_stack([latent(rng, n, d), standardized(across) * log_uniform(rng, 0.3, 1)])
    return z + (z @ rng.normal(size=(d + 1, d + 1))) ** 2 * log_uniform(rng, 0.01, 0.1) / d, d + excess


# Each family's share of the problems, and its least and greatest dimension.
FAMILIES = {
    flat: (0.17, 1.5, 300),
    network: (0.27, 1.5, 64),
    bumps: (0.03, 1.5, 12),
    sparse: (0.08, 1.5, 40),
    closed: (0.05, 1.5, 40),
    graph: (0.04, 1.5, 40),
    product: (0.04, 2, 40),
    knotted: (0.06, 2, 24),
    polynomial: (0.06, 3, 32),
    variety: (0.05, 3, 20),
    peaks: (0.03, 1.5, 16),
    coiled: (0.05, 1.5, 4),
    lattice: (0.025, 1.5, 16),
    fractal: (0.02, 1.5, 4),
    layered: (0.025, 1, 3),
}
# A cube and a product of spheres can look alike. These weights say which is the likelier to be met.
WEIGHTS = {
    "flat": 3.5,
    "ridges": 3,
    "shell": 4,
    "folded": 3,
    "closed": 1.5,
    "coiled": 2,
    "skewed": 2,
    "sparse": 4,
    "knotted": 1.5,
    "fractal": 1.5,
    "layered": 2,
    "lattice": 3,
}


def weight(family, dimension):
    """How much a problem counts. Few curved data sets have many more than 32 dimensions."""
    rarity = 1 if family in ("flat", "closed") else min(1, 32 / dimension) ** 3
    return float(WEIGHTS.get(family, 1) * rarity)


def problem(seed):
    """A random family's name, ``(points, features)`` data, and their dimension."""
    rng = np.random.default_rng([seed, 7])
    family = rng.choice(list(FAMILIES), p=[share for share, *_ in FAMILIES.values()])
    n = int(log_uniform(rng, *[(12, 300), (300, 6000), (6000, 30000)][rng.choice(3, p=[0.15, 0.82, 0.03])]))
    _, lowest, highest = FAMILIES[family]
    return observed(rng, family, n, int(log_uniform(rng, lowest, max(3, min(highest, n / 3)))))


def hard_problem(seed):
    """The same for data curved in many dimensions, where the answer leans most on the calibration."""
    rng = np.random.default_rng([seed, 8])
    return observed(rng, ridges, int(log_uniform(rng, 600, 5000)), int(log_uniform(rng, 8, 56)))


def folded_problem(seed):
    """The same for data so curved that their spectra seldom have a gap."""
    rng = np.random.default_rng([seed, 12])
    family, highest = (folded, 52) if seed % 4 else (sparse, 28)
    return observed(rng, family, int(log_uniform(rng, 1000, 4000)), int(log_uniform(rng, 8, highest)))


def noisy_problem(seed):
    """The same for few dimensions under noise that hides them from the nearest neighbours."""
    rng = np.random.default_rng([seed, 13])
    family, d = (network, ridges, folded, flat, graph, closed)[seed % 6], int(log_uniform(rng, 1, 7))
    x = standardized(family(rng, int(log_uniform(rng, 400, 5000)), d))
    if x.shape[1] < 16:
        x = standardized(x @ frame(rng, x.shape[1], x.shape[1] + int(log_uniform(rng, 1, 100))))
    return "noisy", (x + rng.normal(size=x.shape) * log_uniform(rng, 0.02, 0.2)).astype(np.float32), d


def shell_problem(seed):
    """The same for solids and closed surfaces, which look more alike the more dimensions they have."""
    rng = np.random.default_rng([seed, 14])
    return observed(rng, shell, int(log_uniform(rng, 600, 5000)), int(log_uniform(rng, 3, 30)))


def skewed_problem(seed):
    """The same for flat data so uneven that most neighbourhoods fill only some of their directions."""
    rng = np.random.default_rng([seed, 9])
    return observed(
        rng, skewed if seed % 4 else textured, int(log_uniform(rng, 150, 8000)), int(log_uniform(rng, 2, 40))
    )


def lifelike_problem(seed):
    """The same for what real data look like: deep networks, power laws and nested clusters."""
    rng = np.random.default_rng([seed, 11])
    family, highest = [(deep, 40), (field, 10), (deep, 40), (tapered, 40), (nested, 32)][seed % 5]
    return observed(rng, family, int(log_uniform(rng, 400, 4000)), int(log_uniform(rng, 2, highest)))


def island_problem(seed):
    """The same for clusters so small that few neighbourhoods fit inside one, which noise would drown."""
    rng = np.random.default_rng([seed, 10])
    d = int(log_uniform(rng, 2, 64))
    return "islands", islands(rng, int(log_uniform(rng, 50, 2000)), d).astype(np.float32), d


def observed(rng, family, n, d):
    """A family's sample, perhaps embedded in more features, and perhaps noisy or rounded."""
    x, dimension = family(rng, n, d) if family in (fractal, layered) else (family(rng, n, d), d)
    x = standardized(x)
    if rng.random() < 0.45:
        x = standardized(
            x @ frame(rng, x.shape[1], x.shape[1] + int(log_uniform(rng, 1, 60)) + x.shape[1] // 2)
        )
    damage = 1 if family in (lattice, fractal, layered) else rng.random()
    if damage < 0.42:
        x = x + rng.normal(size=x.shape) * log_uniform(rng, 0.002, 0.02 if family is coiled else 0.13)
    elif damage < 0.46:
        x = np.round(x / log_uniform(rng, 0.02, 0.1 if family is coiled else 0.4))
    return family.__name__, x.astype(np.float32), dimension
