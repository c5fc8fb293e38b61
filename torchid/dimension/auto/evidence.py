"""The named, bounded features of a profile that the posterior weighs."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from torchid.dimension.auto.flat import gaussian_ratio
from torchid.dimension.auto.summary import ScaleSummary

Features: TypeAlias = dict[str, np.ndarray]

_AROUND = np.array([-5, -4, -3, -2, 2, 3, 4, 5])


@dataclass(frozen=True)
class Evidence:
    """What speaks for each answer.

    Attributes:
        level: ``(1,)``, the log of the ratio estimate at the finest usable scale.
        cloud: ``(1,)`` features of the whole profile.
        fine: the whole dimensions that the finest scale allows, with their features in ``of_fine``.
        coarse: the lower ones that a larger scale shows, with their features in ``of_coarse``, and in
            ``rungs`` that scale.
    """

    level: np.ndarray
    cloud: Features
    fine: np.ndarray
    of_fine: Features
    coarse: np.ndarray
    of_coarse: Features
    rungs: np.ndarray

    @classmethod
    def of(cls, profile: ScaleSummary) -> "Evidence":
        """The evidence in one profile."""
        ratio, whole = profile.ratios[profile.usable[0]], np.arange(1, profile.span + 1)
        lowest = min(
            max(int(0.6 * ratio), 0.8 * min(profile.ratios[: profile.usable[-1] + 1]) - 0.2), profile.span
        )
        cloud = _cloud_features(profile)
        fine = whole[(whole >= lowest) & (whole <= ratio * (2.2 + ratio / 40 + cloud["uneven"]) + 1)]
        coarse, of_coarse, rungs = _coarse_features(profile, whole[whole < 0.85 * ratio])
        of_fine = {name: values.repeat(len(fine)) for name, values in cloud.items()} | _fine_features(
            profile, fine
        )
        of_coarse = {name: values.repeat(len(coarse)) for name, values in cloud.items()} | of_coarse
        return cls(np.log([ratio]), cloud, fine, of_fine, coarse, of_coarse, rungs)

    def term(self, head: str, name: str) -> np.ndarray:
        """The values of one of a head's terms, written ``"feature"`` or ``"feature * feature"``."""
        features = {"whole": self.of_fine, "noise": self.of_coarse}.get(head, self.cloud)
        first, _, second = name.partition(" * ")
        return features[first] * features[second or "one"]


def _patch(profile: ScaleSummary) -> int:
    """The smallest patches that show every direction of the finest scale, or else the largest."""
    wanted = max(8, 2 * profile.ratios[profile.usable[0]])
    return int((profile.sizes[:-1] >= min(wanted, profile.sizes[: profile.inner].max())).argmax())


def _shortfall(profile: ScaleSummary) -> float:
    """How far the log ratios lie below those of a Gaussian with the cloud's covariance."""
    variances = np.exp(-profile.gaps[profile.whole, : profile.span].cumsum())
    share = profile.ranks[profile.usable[0]] / 2 / profile.n_points
    return np.log(gaussian_ratio(variances, share) / profile.ratios[profile.usable[:3]]).mean()


def _between(profile: ScaleSummary) -> float:
    """Up to 1, where the curve stays level away from any whole number, as a fractal's does."""
    logs = np.log(profile.ratios[profile.usable[:5]])
    level = np.exp(-(((logs[:2].mean() - logs[-2:].mean()) / 0.15) ** 2)) * (len(logs) > 3)
    return level * min(abs(logs.mean() - np.log(max(1, round(np.exp(logs.mean()))))) / 0.2, 1)


def _cloud_features(profile: ScaleSummary) -> Features:
    at, n, patch = profile.usable[0], profile.n_points, _patch(profile)
    ratio, curve = profile.ratios[at], np.log(profile.ratios[profile.usable] / profile.ratios[at])
    local, whole = np.log(profile.participation[[patch, profile.whole]])
    shortfall, density = _shortfall(profile), profile.density[at] * ratio
    # Below 32 neighbours, chance dominates how the patches differ.
    broad = min(max(patch, 4), profile.inner - 1)
    inside = np.log(profile.participation[profile.inner - 1] / ratio)
    features = {
        "one": 1,
        "low": 1 / max(ratio, 1),
        # Ratios run low once the dimension is large against the log of the number of points.
        "sparseness": min(np.log1p(ratio / np.log1p(n / profile.ranks[at])), 3.5),
        # How the curve moves: down with edges and noise, up with curvature.
        "finer": np.clip(np.log(profile.ratios[max(at - 1, 0)] / ratio), -0.3, 0.3) * (profile.ties[0] < 0.2),
        "next": np.clip(curve[:3].mean(), -0.3, 0.3),
        "later": np.clip(curve[:5][-2:].mean(), -0.7, 0.4),
        "between": _between(profile),
        # Against flat data of the same covariance, curved data show fewer dimensions, and noise shows more.
        "deficit": np.clip(shortfall, 0, 1),
        "surplus": np.clip(-shortfall, 0, 0.3),
        # The variance that the ratios can't account for comes from curvature.
        "beyond": min(profile.tails[profile.whole, min(profile.span, int(2 * ratio))] / 0.2, 1),
        # The directions that a patch fills: beyond the ratios, beyond the stretched cloud, short of the span.
        "spread": np.clip(local - np.log(ratio), -0.5, 1),
        "narrow": np.clip(np.log(ratio) - local, 0, 1),
        "stretch": np.clip(local - whole, 0, 1),
        "room": np.clip(np.log(profile.span) - local, 0, 1.5),
        # How unevenly the points lie, how one-sided a patch is, and how much points differ in dimension.
        "density": min(np.log1p(density), 2),
        "uneven": np.log(np.clip(density / 2, 1, 3.3)),
        "even": -np.log(np.clip(density / 0.8, 0.55, 1)),
        # Noise of one width evens the smallest radii out; detail of any strength does not.
        "radii": min(profile.density[at], 1.5),
        "balance": np.clip(profile.balance[patch], 0.4, 1),
        "mixing": np.log1p(3 * np.clip(profile.mixing[patch], 0, 0.5)),
        # Long tails leave each patch a different share of the directions, and the densest patches the most.
        "variety": min(profile.variety[broad], 0.6),
        "crowding": profile.crowding[broad],
        # In small clusters the whole cloud says nothing, and the directions filled inside one must serve.
        "small_clusters": profile.small_clusters,
        "inside": np.clip(inside, -0.5, 1.3),
        "sampling": min(n, 1024) ** -0.5 * 10,
        "ties": profile.ties[0],
    }
    return {name: np.array([value], float) for name, value in features.items()}


def _fine_features(profile: ScaleSummary, m: np.ndarray) -> Features:
    """The spectra around each direction ``m``, in the first four sizes of patch that can show it."""
    shows = profile.sizes[:-1, None] >= 1.5 * m + 1
    shows &= shows.cumsum(0) <= 4
    before, gap, after = (profile.gaps[:, m + step] for step in (-1, 0, 1))
    # The fall to nothing at the span's end hides no gap before it.
    beside = np.maximum(before, after * (m < profile.span - 1))
    usual = np.median(profile.gaps[:, (m[:, None] + _AROUND).clip(1, max(1, profile.span - 1))], -1)
    peak, contrast = (np.log((gap + 0.02) / (other + 0.02)) for other in (beside, usual))
    inner = m < profile.span

    def best(values: np.ndarray) -> np.ndarray:
        return np.where(shows, values[:-1], 0).max(0, initial=0)

    # A gap that the patches show and the whole cloud doesn't is a tangent space.
    curved = best(gap - gap[profile.whole]) * inner
    linear = gap[profile.whole].clip(0, 3)
    cliff = linear * np.exp(-profile.tails[profile.whole, m] / 0.02)
    unfilled = np.log(m / profile.participation[_patch(profile)]).clip(0, 1)
    within = np.maximum(best(peak).clip(0, 1), curved.clip(0, 1)) * inner
    return {
        "excess": np.log(m / profile.ratios[profile.usable[0]]).clip(-0.5, 1.2),
        # A gap in the whole cloud with nothing behind it; "flat" if the patches also fill every direction.
        "cliff": cliff,
        "whole_tail": np.log1p(profile.tails[profile.whole, m] / 0.01),
        # The faces of a flat solid thin its patches by up to about 0.35; curvature does more.
        "thin": (_thinness(profile, m) - 0.35).clip(0),
        "flat": cliff * np.exp(-((unfilled / 0.15) ** 2)),
        "below_span": (m == profile.span - 1) * 1.0,
        "curved": np.log1p(curved / 0.3),
        "linear": linear,
        "local": np.log1p(best(gap).clip(0, 3) / 0.3) * inner,
        "peak": best(peak).clip(0, 1) * inner,
        "contrast": best(contrast).clip(0, 1.5) * inner,
        # The first clear gap is the tangent space; later ones come from curvature.
        "earlier": np.maximum.accumulate(
            np.r_[0, within[:-1] * (m[:-1] > 0.8 * profile.ratios[profile.usable[0]])]
        ),
    }


def _thinness(profile: ScaleSummary, m: np.ndarray) -> np.ndarray:
    """How much further the patches' spectra fall from ``m / 2`` to ``m`` than those of flat data would.

    A flat cloud's fall is its own, and that from the median to the edge of the Marchenko-Pastur law.
    """
    sizes = profile.sizes[:-1]
    row = (sizes[:, None] >= np.minimum(5 * m, sizes.max())).argmax(0)
    falls = profile.gaps.cumsum(1)
    local, whole = (falls[at, m - 1] - falls[at, (m - 1) // 2] for at in (row, profile.whole))
    chance = -2 * np.log1p(-np.sqrt(np.minimum((m - 1) / sizes[row], 0.5))) * (1 - 1 / np.sqrt(m + 1))
    return (local - np.hypot(whole, chance)).clip(0, 1) * (2 * m < sizes[row])


def _coarse_features(profile: ScaleSummary, m: np.ndarray) -> tuple[np.ndarray, Features, np.ndarray]:
    """Those of the low dimensions ``m`` to which the curve comes down where the patches show a gap."""
    at = profile.usable
    following = np.minimum(at + 1, len(profile.ranks))
    # Across a gap the curve plunges, and the patches show a few clusters' centres.
    clean = ~(profile.crossing[at] | np.r_[profile.crossing, False][following])[:, None]
    excess = np.where(clean, np.log(profile.ratios[at, None] / m), 1)
    gaps = profile.gaps[following][:, m] * (profile.sizes[at, None] > 1.5 * m) * clean
    scores = gaps * (excess < 0.9) - 2 * excess.clip(0)
    # A clear tangent space at a finer scale is a manifold there, not noise, which fills every direction.
    whole = np.arange(profile.span)
    fits = (abs(whole / profile.ratios[at, None] - 1.35) < 0.55) & (profile.sizes[at, None] > 1.5 * whole)
    clear = np.minimum(profile.gaps[at, : profile.span], 3) * fits
    place = scores.argmax(0)
    finer = np.arange(len(at))[:, None, None] < place[:, None]
    # Unless it nearly does: then it is the manifold and some columns of noise.
    apart = (whole > m[:, None]) & ((whole <= m[:, None] + 2) | (whole <= profile.span / 2))
    rival = (clear[:, None] * finer * apart).max((0, 2), initial=0)
    columns = np.arange(len(m))
    features = {
        "gap": gaps[place, columns].clip(0, 3.5),
        "above": excess.min(0).clip(0, 0.9),
        "below": (-excess.min(0)).clip(0, 0.5),
        "following": profile.gaps[at[place], m + 1].clip(0, 1) * (m + 1 < profile.span),
    }
    kept = (features["gap"] > 0.5) & (excess.min(0) < 0.9) & (rival < 1.6)
    return m[kept], {name: values[kept] for name, values in features.items()}, at[place][kept]
