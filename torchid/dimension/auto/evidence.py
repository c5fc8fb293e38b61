"""The named, bounded features of a cloud's curve and spectra that the posterior weighs."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from torchid.dimension.auto.curve import Curve
from torchid.dimension.auto.spectra import Spectra, gaussian_ratio

type Features = dict[str, np.ndarray]

_AROUND = np.array([-5, -4, -3, -2, 2, 3, 4, 5])
# Neighbourhoods differ by under 0.12 on evenly sampled manifolds, and by over 0.2 in activations and cells.
_DIFFERENCE, _DIFFERENCE_WIDTH = 0.16, 0.025
# The feature `density` of a Gaussian in many dimensions.
_GAUSSIAN_DENSITY = 1.1


@dataclass(frozen=True)
class Evidence:
    """What speaks for each answer.

    Attributes
    ----------
    finest, steady
        The log of the curve at its finest scale, and at `Curve.steady`.
    cloud
        Features of the whole cloud. ``uneven``, from 0 to 1, is how unlike one manifold it is.
    whole, of_whole
        The whole dimensions that the finest scale allows, and their features.
    lower, of_lower, lower_scales
        The lower ones that a larger scale shows, their features, and that scale.
    """

    finest: float
    steady: float
    cloud: dict[str, float]
    whole: np.ndarray
    of_whole: Features
    lower: np.ndarray
    of_lower: Features
    lower_scales: np.ndarray

    @classmethod
    def of(cls, curve: Curve, spectra: Spectra) -> "Evidence":
        """The evidence in one cloud."""
        finest = curve.read(curve.ranks[curve.finest])[0]
        ratio, dimensions = np.exp(finest), np.arange(1, spectra.span + 1)
        # Among clusters the whole cloud shows their centres, so the largest patch inside one stands for it.
        roomy = curve.sizes[curve.inner - 1] > 2 * ratio
        outer = curve.inner - 1 if curve.crossing.any() and roomy else -1
        cloud = _cloud_features(curve, spectra, outer)
        whole, of_whole = _whole_features(curve, spectra, outer, ratio, cloud["uneven"])
        lower, of_lower, scales = _lower_features(curve, spectra, dimensions[dimensions < 0.85 * ratio])
        return cls(finest, curve.steady()[0], cloud, whole, of_whole, lower, of_lower, scales)

    def term(self, head: str, name: str) -> np.ndarray:
        """The values of one of a head's terms, written ``"feature"`` or ``"feature * feature"``."""
        own, count = {
            "whole": (self.of_whole, len(self.whole)),
            "lower": (self.of_lower, len(self.lower)),
        }.get(head, ({}, 1))
        values = np.ones(count)
        for feature in name.split(" * "):
            values = values * (own[feature] if feature in own else self.cloud[feature])
        return values


def _cloud_features(curve: Curve, spectra: Spectra, outer: int) -> dict[str, float]:
    n, rank = curve.cluster_size, curve.ranks[curve.finest]
    (level, slope), later = curve.read(rank), curve.read(8 * rank)[0]
    ratio, filled = np.exp(level), np.log(spectra.participation)
    local, radii = curve.at(filled, max(8, 2.5 * ratio)), curve.radius_spread[curve.finest]
    variances = np.exp(-spectra.gaps[outer, : spectra.span].cumsum())
    shortfall = np.log(gaussian_ratio(variances, min(0.4, rank / 2 / n))) - curve.read(2 * rank)[0]
    # Among clusters, the directions between their centres don't count.
    span = spectra.span if outer == -1 else max(1, int((spectra.tails[outer, 1:] > 1e-3).sum()) + 1)
    difference = np.log1p(3 * np.clip(curve.broad(curve.mixing), 0, 0.5)) + curve.broad(spectra.variety)
    off_whole = min(abs(level - np.log(max(1, round(ratio)))) / 0.2, 1) * (curve.end - curve.tied > 3)
    uneven = expit((difference - _DIFFERENCE) / _DIFFERENCE_WIDTH) * (1 - curve.evenness())
    unfolding, density = np.clip(filled[outer] - local, 0, 1), np.log1p(radii * ratio)
    return {
        "one": 1,
        "uneven": uneven,
        # Ratios run low once the dimension is large against the log of the number of points.
        "sparseness": min(np.log1p(ratio / np.log1p(n / rank)), 3.5),
        "sampling": 10 * max(curve.n_points**-0.5 - 1024**-0.5, 0),
        # How the curve moves: down with edges and noise, up with curvature. Ties bend its start.
        "slope": np.clip(slope, -0.25, 0.25) * (not curve.tied),
        "later": np.clip(later - level, -0.7, 0.4),
        # A curve that stays level away from any whole number is a fractal's.
        "between": np.exp(-(((later - level) / 0.15) ** 2)) * off_whole,
        # Curved data show fewer dimensions than a Gaussian of the same covariance; flat data show as many.
        "flatness": expit(-shortfall / 0.07),
        # The variance that the ratios can't account for comes from curvature.
        "beyond": min(spectra.tails[outer, min(spectra.span, int(2 * ratio))] / 0.2, 1),
        # The directions that a patch fills: beyond the ratios, beyond the stretched cloud, short of the span.
        "spread": np.clip(local - level, -0.5, 1),
        "stretch": np.clip(local - filled[outer], 0, 1),
        "room": np.clip(np.log(span) - local, 0, 1.5),
        # How the density varies: less than in a solid, up to a Gaussian's, and beyond it.
        "even": -np.log(np.clip(radii * ratio / 0.8, 0.55, 1)),
        "density": min(density, _GAUSSIAN_DENSITY),
        "tails": np.clip(density - _GAUSSIAN_DENSITY, 0, 0.9),
        # Only long tails excuse patches that fill fewer directions than a solid cloud does.
        "solid": np.exp(-((unfolding * (1 - uneven) / 0.2) ** 2)) * min(density, _GAUSSIAN_DENSITY),
        "crowding": curve.broad(curve.crowding),
        # Noise of one width evens the smallest radii out; detail of any strength does not.
        "radii": min(radii, 1.5),
        "ties": curve.ties[0],
    }


def _whole_features(
    curve: Curve, spectra: Spectra, outer: int, ratio: float, uneven: float
) -> tuple[np.ndarray, Features]:
    """The gap after ``m`` directions: in the whole cloud, and in the first four patch sizes that show it."""
    span = spectra.span
    m = np.arange(min(max(int(0.6 * ratio), 1), span), min(int(ratio * (3 + ratio / 40)) + 1, span) + 1)
    shows = curve.sizes[: curve.end, None] >= 1.5 * m + 1
    shows &= shows.cumsum(0) <= 4
    gap, inside, around = spectra.gaps[:, m], m < span, (m[:, None] + _AROUND).clip(1, max(1, span - 1))
    usual = np.median(spectra.gaps[:, np.where(around == m[:, None], (around - 1).clip(1), around)], -1)
    contrast = np.log((gap + 0.02) / (usual + 0.02)) * inside

    def best(values: np.ndarray) -> np.ndarray:
        return np.where(shows, values[: curve.end], 0).max(0) * inside

    persistence = np.where(shows, contrast[: curve.end], 0).sum(0) / shows.sum(0).clip(1)
    cliff = (
        gap[outer].clip(0, 3) / 3 * np.exp(-spectra.tails[outer, m] / 0.02) * (inside | (not spectra.limited))
    )
    # In uneven data, nothing shows whether thin directions far above the curve are filled.
    excess, thin = np.log(m / ratio), np.log(m / spectra.participation[outer])
    cliff *= 1 - uneven * (thin - 0.3).clip(0, 1) * (2 * excess - 0.5).clip(0, 1)
    features = {
        "excess": excess.clip(-0.5, 1.2),
        "gap": np.log1p(best(gap).clip(0, 3) / 0.3),
        # How far the gap stands out among those around it: at best, and on average over the patch sizes.
        "contrast": best(contrast).clip(0, 1.5),
        "persistence": persistence.clip(-0.5, 2),
        # A gap that the patches show and the whole cloud doesn't is a tangent space.
        "tangent": np.log1p(best(gap - gap[outer]).clip(0) / 0.3),
        # A tangent space seldom has a larger gap right after its own.
        "next": np.log1p(best(spectra.gaps[:, m + 1] - gap).clip(0) / 0.3) * (m < span - 1),
        # Chance and a solid's faces thin the last direction; for a line or a sheet the curve tells anyway.
        "last": (m == span - 1) * (m > 2) * 1.0,
        "linear_gap": gap[outer].clip(0, 3) * inside,
        "linear_contrast": contrast[outer].clip(0, 2.5),
        # A gap in the whole cloud with nothing behind it.
        "cliff": cliff,
        "surface": np.zeros(len(m)),
    }
    if m[-1] < span or span == 1:
        return m, features
    # A closed surface fills its span as a solid does, so it is a further candidate on the same evidence.
    features = {name: np.r_[values, values[-1]] for name, values in features.items()}
    features["surface"][-1] = cliff[-1]
    return np.r_[m, span - 1], features


def _lower_features(curve: Curve, spectra: Spectra, m: np.ndarray) -> tuple[np.ndarray, Features, np.ndarray]:
    """Those of the low dimensions ``m`` to which the curve comes down where the patches show a gap."""
    at = np.arange(curve.finest, curve.end)
    ratios, sizes = curve.ratios[at, None], curve.sizes[at, None]
    # Across a gap between clusters the curve plunges, and the patches show a few clusters' centres.
    clean = ~(curve.crossing[at] | np.r_[curve.crossing, False][at + 1])[:, None]
    excess = np.where(clean, np.log(ratios / m), 1)
    gaps = spectra.gaps[at + 1][:, m] * (sizes > 1.5 * m) * clean
    place = (gaps * (excess < 0.9) - 2 * excess.clip(0)).argmax(0)
    # A clear tangent space at a finer scale is a manifold there, not noise, which fills every direction.
    others = np.arange(spectra.span)
    clear = spectra.gaps[at, : spectra.span] * (abs(others / ratios - 1.35) < 0.55) * (sizes > 1.5 * others)
    finer = np.maximum.accumulate(np.vstack([0 * others, clear]))[place]
    # Unless it nearly does: then it is the manifold and some columns of noise.
    apart = (others > m[:, None]) & (others <= np.maximum(m[:, None] + 2, spectra.span / 2))
    features = {
        "gap": gaps[place, np.arange(len(m))].clip(0, 3.5),
        "below": (-excess.min(0)).clip(0, 0.5),
        "following": spectra.gaps[at[place], m + 1].clip(0, 1) * (m + 1 < spectra.span),
    }
    kept = (features["gap"] > 0.5) & (excess.min(0) < 0.6) & ((finer * apart).max(1) < 1.6)
    return m[kept], {name: values[kept] for name, values in features.items()}, at[place][kept]
