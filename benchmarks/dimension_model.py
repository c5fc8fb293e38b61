"""The terms of `torchid.dimension.auto.posterior`, and the fit of their coefficients."""

import numpy as np
import torch

from torchid.dimension.auto.posterior import continuous_law, log_density, whole_odds

TERMS = {
    "bias": """one, sampling, density, tails, spread * sparseness, density * sparseness,
        crowding * sparseness, even * sparseness, flatness * sparseness, flatness * room, slope * room,
        beyond * stretch, later * tails""",
    "log_width": "one, sparseness, room, sampling",
    "whole": """contrast, contrast * gap, contrast * sampling, contrast * crowding, persistence,
        persistence * excess, persistence * uneven, gap * uneven, tangent, linear_gap, linear_contrast,
        cliff * solid, cliff * sparseness, cliff * excess, cliff * tails, cliff * beyond, cliff * between,
        cliff * ties, cliff * linear_contrast, surface, surface * even,
        surface * ties, last, next, cliff, gap * between""",
    "lower": "one, gap, gap * below, following, radii, later, spread",
}
# A problem whose noise hides its dimension can cost no more than this likelihood.
FLOOR = 1e-3
# A continuous answer earns this share of its probability of rounding to a whole truth, or a fractal's.
CREDIT, FRACTAL_CREDIT = 0.35, 0.3
# The weights of the error, of changes between subsamples of real data, of gaps found there, and of size.
ERROR, CHANGE, FALSE_GAP, RIDGE = 5, 36, 0.9, 5e-5
# Units in which each head's coefficients move the loss alike, and the heads' first intercepts.
UNITS, STARTS = {"bias": 0.1, "log_width": 1, "whole": 1, "lower": 4}, {"log_width": -2.5, "lower": -2.0}


class Problems:
    """The evidence of many problems, joined. Those with a truth of 0 are subsamples of the real data sets."""

    def __init__(self, evidence, names, truths, weights, terms=TERMS):
        def joined(parts):
            return torch.from_numpy(np.hstack(parts)).float()

        self.terms = {head: [term.strip() for term in text.split(",")] for head, text in terms.items()}
        self.columns = {
            head: torch.stack([joined([seen.term(head, term) for seen in evidence]) for term in terms], 1)
            for head, terms in self.terms.items()
        }
        self.truths, self.weights = joined(truths), joined(weights) / sum(weights)
        self.real = self.truths == 0
        self.sets = torch.from_numpy(np.unique(np.array(names)[self.real], return_inverse=True)[1])
        self.finest, self.steady, self.whole, self.lower = (
            joined([getattr(seen, name) for seen in evidence])
            for name in ("finest", "steady", "whole", "lower")
        )
        self.uneven = joined([seen.cloud["uneven"] for seen in evidence])
        self.spans = joined([seen.whole.max() for seen in evidence])
        self.of_whole, self.of_lower = (
            torch.repeat_interleave(torch.tensor([len(getattr(seen, name)) for seen in evidence]))
            for name in ("whole", "lower")
        )

    def loss(self, heads):
        """Improbable truths and distant answers cost, and on real data so do changes and whole numbers."""
        at, below, truths = self.of_whole, self.of_lower, self.truths.clamp_min(0.1)
        centre, width = continuous_law(heads, self.finest, self.steady, self.uneven, torch)
        whole = whole_odds(heads["whole"], self.whole.log(), centre[at], width[at], torch)
        whole, lower = whole.clamp(-40, 30).exp(), heads["lower"].clamp(-40, 30).exp()

        def mean(of_law, of_whole, of_lower):
            ones = torch.ones_like(truths)
            finest = (ones * of_law).index_add(0, at, whole * of_whole) / ones.index_add(0, at, whole)
            return finest.index_add(0, below, lower * of_lower) / ones.index_add(0, below, lower)

        rounded = log_density(truths.log(), centre, width.hypot(0.38 / truths), torch).exp()
        credit = torch.where(truths.frac() > 0, FRACTAL_CREDIT, CREDIT)
        likelihood = mean(credit * rounded, self.whole == truths[at], self.lower == truths[below])
        answers = mean(centre.minimum(self.spans.log()), self.whole.log(), self.lower.log())
        errors = torch.log1p(3 * ((answers - truths.log()).square() + 0.03**2).sqrt())
        real = answers[self.real]
        means = torch.zeros(len(self.sets.unique())).index_add(0, self.sets, real) / self.sets.bincount()
        return (
            self.weights @ (ERROR * errors - (likelihood + FLOOR).log())
            + CHANGE * (real - means[self.sets]).square().mean()
            - FALSE_GAP * (mean(1, 0, 0)[self.real] + FLOOR).log().mean()
        )


def fit(problems, n_steps=300):
    """The coefficient of every term, by head."""
    # Whitened columns make the optimiser's problem well conditioned.
    bases, free = {}, {}
    for head, x in problems.columns.items():
        moments = (x.T @ x).double() / len(x) + 1e-3 * torch.eye(x.shape[1])
        bases[head] = UNITS[head] * torch.linalg.cholesky(moments.inverse()).float()
        start = torch.tensor([STARTS.get(head, 0.0) * (term == "one") for term in problems.terms[head]])
        free[head] = torch.linalg.solve(bases[head], start).requires_grad_()
    optimizer = torch.optim.LBFGS(
        free.values(), max_iter=n_steps, history_size=30, line_search_fn="strong_wolfe"
    )

    def loss():
        optimizer.zero_grad()
        values = {head: bases[head] @ free[head] for head in bases}
        total = problems.loss({head: problems.columns[head] @ values[head] for head in bases})
        total = total + RIDGE * sum(value.square().sum() for value in values.values())
        total.backward()
        return total

    optimizer.step(loss)
    print(f"loss {loss().item():.3f}")
    return {
        head: dict(zip(terms, (bases[head] @ free[head]).tolist(), strict=True))
        for head, terms in problems.terms.items()
    }
