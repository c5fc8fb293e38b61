"""The terms of `torchid.dimension.auto.posterior`, and the fit of their coefficients."""

import numpy as np
import torch

from torchid.dimension.auto.posterior import log_density

TERMS = {
    "bias": """one, sparseness, finer * sparseness, next, later, later * sparseness, spread * sparseness,
        spread * density, narrow, stretch, stretch * sparseness, room * sparseness, beyond * sparseness,
        deficit, deficit * sparseness, deficit * next, uneven * uneven, even * sampling, variety * density,
        variety * sparseness, crowding * density, small_clusters, small_clusters * inside""",
    "log_width": """one, sparseness, sampling, stretch, room, density, mixing, uneven, finer, spread, surplus,
        variety * uneven, crowding * uneven, small_clusters""",
    "fraction": "one, sparseness, room, sampling, between, even, between * low",
    "whole": """curved, curved * peak, curved * linear, contrast, contrast * local, contrast * sampling,
        contrast * excess, linear, linear * even, linear * thin, cliff, cliff * sparseness, cliff * excess,
        cliff * low, flat, flat * density, flat * ties, earlier * excess, whole_tail, excess * excess,
        excess * sparseness, linear * whole_tail, below_span, below_span * ties, below_span * curved,
        below_span * sparseness, below_span * room, below_span * whole_tail, cliff * variety""",
    "noise": """one, gap, above, below, room, following, gap * following, between, crowding, radii,
        crowding * radii""",
}
# A problem whose noise hides its dimension can cost no more than this likelihood.
FLOOR = 1e-3
NEAR = 0.15
RIDGE = 5e-5


class Problems:
    """The evidence of many problems with known answers, joined."""

    def __init__(self, evidence, truths):
        def joined(parts):
            return torch.from_numpy(np.concatenate(parts)).double()

        self.names = {head: [term.strip() for term in terms.split(",")] for head, terms in TERMS.items()}
        self.columns = {
            head: joined([np.stack([seen.term(head, name) for name in names], 1) for seen in evidence])
            for head, names in self.names.items()
        }
        self.truths = torch.tensor(truths, dtype=torch.float64)
        self.level, self.fine, self.coarse = (
            joined([getattr(seen, name) for seen in evidence]) for name in ("level", "fine", "coarse")
        )
        self.of_fine, self.of_coarse = (
            torch.repeat_interleave(torch.tensor([len(getattr(seen, name)) for seen in evidence]))
            for name in ("fine", "coarse")
        )

    def likelihood(self, heads):
        """Each problem's log probability of its answer, and of being near it, so that gross errors cost."""
        centre, width, truths = self.level + heads["bias"], heads["log_width"].clamp(-6, 2).exp(), self.truths
        whole = heads["whole"] + log_density(self.fine, centre[self.of_fine], width[self.of_fine], torch)
        whole, fraction, noise = (
            logs.clamp(-60, 60).exp() for logs in (whole, heads["fraction"], heads["noise"])
        )

        def probability(of_whole, of_fraction):
            first = (fraction * of_fraction).index_add(
                0, self.of_fine, whole * of_whole(self.fine / truths[self.of_fine])
            )
            first = first / fraction.index_add(0, self.of_fine, whole)
            both = first.index_add(0, self.of_coarse, noise * of_whole(self.coarse / truths[self.of_coarse]))
            return both / torch.ones_like(truths).index_add(0, self.of_coarse, noise)

        def close(miss, blur=NEAR**2):
            return NEAR * blur**-0.5 * (-(miss**2) / (2 * blur)).exp()

        # A fractal's answer counts as found within 5%.
        fractal = 0.1 * truths * log_density(truths, centre, width, torch).exp() * (truths.frac() > 0)
        exact = probability(lambda share: share == 1, fractal)
        near = probability(lambda share: close(share.log()), close(centre - truths.log(), width**2 + NEAR**2))
        return ((exact + FLOOR).log() + (near + FLOOR**2).log()) / 2


def fit(problems, weights):
    """The coefficient of every term, by head."""
    # Whitened columns make the optimiser's problem well conditioned.
    bases = {
        head: torch.linalg.cholesky(torch.linalg.inv(x.T @ x / len(x) + 1e-3 * torch.eye(x.shape[1])))
        for head, x in problems.columns.items()
    }
    free = {head: basis.new_zeros(len(basis), requires_grad=True) for head, basis in bases.items()}
    optimizer = torch.optim.LBFGS(free.values(), max_iter=400, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        values = {head: bases[head] @ free[head] for head in bases}
        heads = {head: problems.columns[head] @ values[head] for head in bases}
        total = (
            RIDGE * sum(v.square().sum() for v in values.values())
            - (weights * problems.likelihood(heads)).sum() / weights.sum()
        )
        total.backward()
        return total

    optimizer.step(loss)
    print(f"loss {loss().item():.3f}")
    return {
        head: dict(zip(names, (bases[head] @ free[head]).tolist(), strict=True))
        for head, names in problems.names.items()
    }
