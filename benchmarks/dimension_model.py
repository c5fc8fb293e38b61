"""Fits the coefficients of `torchid.dimension.posterior` by maximum likelihood, and chooses their terms."""

import itertools

import numpy as np
import scipy.sparse
import torch

from torchid.dimension.posterior import HEADS, Evidence, log_student, log_weights

# A problem whose noise hides its dimension can cost no more than this likelihood.
FLOOR = 1e-3
NEAR = 0.15
RIDGE = 0.1


class Problems:
    """The evidence of many problems with known answers, joined."""

    def __init__(self, evidence, truths):
        starts = np.cumsum([0, *(len(seen.levels) for seen in evidence)])

        def joined(name):
            parts = [getattr(seen, name) for seen in evidence]
            if isinstance(parts[0], dict):
                return {key: np.concatenate([part[key] for part in parts], dtype="f4") for key in parts[0]}
            return np.concatenate(parts)

        places = np.concatenate([seen.places + start for seen, start in zip(evidence, starts, strict=False)])
        self.seen = Evidence(
            joined("levels"), places, joined("dimensions"), joined("of_scales"), joined("of_dimensions")
        )
        self.truths = torch.tensor(truths, dtype=torch.float64)
        self.owner = torch.from_numpy(np.repeat(np.arange(len(evidence)), np.diff(starts)))

    def columns(self, terms):
        """For each head, the ``(rows, terms)`` values of its terms."""
        return {head: np.stack([self.seen.term(head, name) for name in terms[head]]).T for head in HEADS}

    def likelihood(self, heads):
        """Each problem's log probability of its answer, plus that of being near it, so that gross errors cost."""
        levels, places, dimensions = (
            torch.from_numpy(v) for v in (self.seen.levels, self.seen.places, self.seen.dimensions)
        )
        centre, width, fractional, whole = log_weights(levels, places, dimensions.double(), heads, torch)
        truth = self.truths[self.owner]
        # A fractal's answer counts as found within 5%.
        density = log_student((truth.log() - centre) / width, torch).exp() / width
        right = torch.cat([dimensions == truth[places], 0.1 * density * (truth.frac() > 0)])
        misses = torch.cat([(dimensions / truth[places]).log(), centre - truth.log()])
        blur = torch.cat([torch.zeros_like(whole), width**2]) + NEAR**2
        near = NEAR * blur.rsqrt() * (-(misses**2) / (2 * blur)).exp()
        logs, owner = torch.cat([whole, fractional]), torch.cat([self.owner[places], self.owner])
        zero = torch.zeros_like(self.truths)
        weights = (
            logs - zero.scatter_reduce(0, owner, logs.detach(), "amax", include_self=False)[owner]
        ).exp()
        everything, exact, close = (zero.index_add(0, owner, weights * share) for share in (1, right, near))
        return ((exact / everything + FLOOR).log() + (close / everything + FLOOR**2).log()) / 2

    def slopes(self, columns, values):
        """The total log likelihood, and for each head its ``(problems, rows)`` derivatives."""
        parts = np.split(values.astype("f4"), np.cumsum([columns[head].shape[1] for head in HEADS]))
        heads = {
            h: torch.from_numpy(columns[h] @ p).double().requires_grad_()
            for h, p in zip(HEADS, parts, strict=False)
        }
        total = self.likelihood(heads).sum()
        total.backward()
        slopes = {}
        for head, rows in heads.items():
            owner = self.owner[self.seen.places] if head == "whole" else self.owner
            ends = np.searchsorted(owner.numpy(), np.arange(len(self.truths) + 1))
            slopes[head] = scipy.sparse.csr_array((rows.grad.float().numpy(), np.arange(len(rows)), ends))
        return total.item(), slopes


def fit(problems, model, n_steps=40):
    """Better coefficients for the terms of ``model``, by damped steps on the outer products of the scores.

    Also returns the mean log likelihood, the heads' derivatives, and each problem's scores.
    """
    columns = {head: np.ascontiguousarray(values) for head, values in problems.columns(model).items()}
    values = np.array([value for head in HEADS for value in model[head].values()])
    ridge, damping = RIDGE * np.eye(len(values)), 1e-3
    total, slopes = problems.slopes(columns, values)
    for _ in range(n_steps):
        scores = np.hstack([slopes[head] @ columns[head] for head in HEADS]).astype(float)
        curvature = scores.T @ scores + ridge
        trial = values + np.linalg.solve(
            curvature + damping * np.diag(curvature.diagonal()), scores.sum(0) - ridge @ values
        )
        result = problems.slopes(columns, trial)
        if result[0] - trial @ ridge @ trial / 2 > total - values @ ridge @ values / 2:
            values, (total, slopes), damping = trial, result, damping / 3
        else:
            damping *= 8
    flat = iter(values.tolist())
    return (
        {head: {name: next(flat) for name in model[head]} for head in HEADS},
        total / len(scores),
        slopes,
        scores,
    )


def grow(problems, model, slopes, scores, n_terms):
    """Add the features and products of two whose scores promise the most."""
    names, pool = [], []
    for head in HEADS:
        features = problems.seen.of_dimensions if head == "whole" else problems.seen.of_scales
        table = np.stack(list(features.values()), 1)
        rows = slopes[head]
        products = np.stack(
            [(table[a:b].T * rows.data[a:b]) @ table[a:b] for a, b in itertools.pairwise(rows.indptr)]
        )
        for (i, first), (j, second) in itertools.combinations_with_replacement(enumerate(features), 2):
            names.append((head, second if first == "one" else f"{first} * {second}"))
            pool.append(products[:, i, j])
    pool, basis = np.stack(pool, 1).astype(float), np.linalg.qr(scores)[0]
    # Plain features are preferred: they are easier to read, and safer beyond the problems seen.
    preference = np.array([1 if " * " in name else 2 for _, name in names])
    floor = 1e-4 * (pool**2).sum(0) + 1
    for _ in range(n_terms):
        pool -= basis @ (basis.T @ pool)
        best = (preference * pool.sum(0) ** 2 / ((pool**2).sum(0) + floor)).argmax()
        head, name = names[best]
        model[head].setdefault(name, 0.0)
        basis = pool[:, [best]] / np.linalg.norm(pool[:, best])
    return model


def prune(model, scores, n_terms):
    """Drop the terms that matter least, one by one, and let the others make up for them."""
    names = [(head, name) for head in HEADS for name in model[head]]
    values = np.array([model[head][name] for head, name in names])
    covariance = np.linalg.inv(scores.T @ scores + RIDGE * np.eye(len(names)))
    last = {head: next(iter(model[head])) for head in HEADS}
    while len(names) > n_terms:
        worst = (
            values**2 / covariance.diagonal() + [1e9 * (last[head] == name) for head, name in names]
        ).argmin()
        pull = covariance[:, worst] / covariance[worst, worst]
        kept = np.arange(len(names)) != worst
        values, covariance = (
            (values - pull * values[worst])[kept],
            (covariance - np.outer(pull, covariance[worst]))[kept][:, kept],
        )
        del names[worst]
    return {
        head: {name: value for (h, name), value in zip(names, values, strict=True) if h == head}
        for head in HEADS
    }


def select(problems, n_terms):
    """A model of ``n_terms`` terms, grown from a plain one in rounds of adding and dropping."""
    model = {
        "bias": {"one": 0.0, "sparseness": 0.1},
        "log_width": {"one": -1.5},
        "scale": {
            "rank": 0.0,
            "below_finer": 0.0,
            "above_finer": 0.0,
            "curved_finer": 0.0,
            "gap_coarser": 0.0,
            "next": 0.0,
        },
        "fraction": {"one": -2.0},
        "whole": {"near_log_gap": 0.0, "wide_log_gap": 0.0, "whole_log_gap": 0.0},
    }
    for size in [*range(25, n_terms, 10), *[n_terms] * 3]:
        model, likelihood, slopes, scores = fit(problems, model, 10)
        print(f"{scores.shape[1]} terms: mean log likelihood {likelihood:.3f}")
        model = grow(problems, model, slopes, scores, size + 10 - scores.shape[1])
        model, _, _, scores = fit(problems, model, 15)
        model = prune(model, scores, size)
    return fit(problems, model)[0]
