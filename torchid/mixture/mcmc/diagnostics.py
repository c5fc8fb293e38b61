"""Convergence diagnostics of ``(chains, draws, ...)`` traces, after Vehtari and others (2021)."""

import torch
from torch import Tensor

MAX_RHAT = 1.05
MIN_ESS = 100


def _halves(trace: Tensor) -> Tensor:
    """``(..., 2 * chains, draws // 2)``."""
    half = trace.shape[1] // 2
    return torch.cat([trace[:, :half], trace[:, trace.shape[1] - half :]]).movedim((0, 1), (-2, -1)).double()


def _normal_scores(values: Tensor) -> Tensor:
    flat = values.flatten(-2).contiguous()
    ordered = flat.sort().values
    ranks = (
        torch.searchsorted(ordered, flat) + torch.searchsorted(ordered, flat, right=True) + 1
    ).double() / 2
    return torch.special.ndtri((ranks - 0.375) / (flat.shape[-1] + 0.25)).view(values.shape)


def _variances(values: Tensor) -> tuple[Tensor, Tensor]:
    """The variance within chains, and the estimate of the posterior's that also counts their differences."""
    within = values.var(-1).mean(-1)
    return within, within * (1 - 1 / values.shape[-1]) + values.mean(-1).var(-1)


def rhat(trace: Tensor) -> Tensor:
    """The rank-normalised split R-hat, the larger of its bulk and tail forms; 1 for a constant."""
    halves = _halves(trace)
    folded = (halves - halves.flatten(-2).quantile(0.5, dim=-1)[..., None, None]).abs()
    within, pooled = _variances(_normal_scores(torch.stack([halves, folded])))
    return torch.where(pooled > 0, pooled / within, 1).sqrt().amax(0)


def effective_size(trace: Tensor) -> Tensor:
    """The bulk effective sample size, by Geyer's initial monotone sequence; all draws for a constant."""
    scores = _normal_scores(_halves(trace))
    n_chains, length = scores.shape[-2:]
    spectrum = torch.fft.rfft(scores - scores.mean(-1, keepdim=True), 2 * length)
    covariances = torch.fft.irfft(spectrum.abs().square())[..., : length // 2 * 2].mean(-2) / length
    within, pooled = _variances(scores)
    correlations = 1 - (within[..., None] - covariances) / pooled[..., None]
    correlations[..., 0] = 1
    pairs = correlations.unflatten(-1, (-1, 2)).sum(-1).cummin(-1).values.clamp(min=0)
    return n_chains * length / torch.where(pooled > 0, 2 * pairs.sum(-1) - 1, 1).clamp(min=0.5)


def settled(trace: Tensor, tolerance: float) -> Tensor:
    """Whether the chains have mixed, or the means of their halves have a deviation below ``tolerance``.

    On large data the posterior is so narrow that chains can differ detectably by amounts of no consequence.
    """
    means = _halves(trace).mean(-1)
    mixed = (rhat(trace) < MAX_RHAT) & (effective_size(trace) >= MIN_ESS)
    return mixed | (means.std(-1) < tolerance)
