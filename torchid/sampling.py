"""Random draws from private generators; the global seeds are never read or advanced."""

import numpy as np
import torch
from torch import Tensor

type Seed = int | np.random.RandomState | np.random.Generator | torch.Generator | None

_TRIES = 24


def make_generator(random_state: Seed, device: torch.device) -> torch.Generator:
    """A new generator on ``device``: repeatable for an integer, drawn from a given generator, or fresh."""
    if isinstance(random_state, torch.Generator):
        random_state = int(torch.randint(2**62, (), generator=random_state, device=random_state.device))
    elif isinstance(random_state, np.random.RandomState):
        random_state = int(random_state.randint(2**31))
    # Hashing the seed keeps our stream apart from data that the user drew with the same number.
    seed = int(np.random.default_rng(random_state).integers(2**63))
    return torch.Generator(device).manual_seed(seed)


def gamma(shape: Tensor, generator: torch.Generator) -> Tensor:
    """Gamma(``shape``, 1) draws. Shapes far below 1 underflow: use `log_gamma` for those."""
    # torch.distributions takes no generator, and this private function is what it calls.
    return torch._standard_gamma(shape, generator=generator)


def log_gamma(shape: Tensor, generator: torch.Generator) -> Tensor:
    """Logarithms of Gamma(``shape``, 1) draws, right for any shape: ``G(a) = G(a + 1) U^(1/a)``."""
    boost = torch.empty_like(shape).exponential_(generator=generator)
    return gamma(shape + 1, generator).log_().addcdiv_(boost, shape, value=-1)


def log_dirichlet(concentration: Tensor, generator: torch.Generator, dim: int = -1) -> Tensor:
    """Logarithms of Dirichlet draws along ``dim``."""
    return log_gamma(concentration, generator).log_softmax(dim)


def truncated_gamma(shape: Tensor, rate: Tensor, upper: float, generator: torch.Generator) -> Tensor:
    """Gamma(``shape``, ``rate``) draws conditioned on lying below ``upper``, in a fixed number of steps.

    Two rejection samplers each make several tries at once. One proposes from the gamma itself. The other,
    for a bound in the left tail, proposes ``log(upper / x)`` from the exponential that touches the density
    at the bound. The first accepted try is exact; all fail, giving ``upper``, less than once in 10^8.
    """
    bound = rate * upper
    tries = (_TRIES, *shape.shape)
    plain = gamma(shape.expand(tries), generator).div_(bound)
    position, threshold = shape.new_empty(2, *tries).exponential_(generator=generator)
    # Where the exponential does not decay, its proposals go to zero and are all rejected.
    log_tail = position.div_((bound - shape).clamp_(max=-1e-300))
    tail = log_tail.exp()
    rejected = torch.addcmul(threshold, bound, log_tail.sub_(tail)).add_(bound) < 0
    fractions = torch.cat([plain, tail.masked_fill_(rejected, 1.0)])
    first = (fractions < 1).max(0, keepdim=True).indices
    return fractions.gather(0, first)[0].clamp_(max=1).mul_(upper)


def categorical(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Indices along the first axis, drawn with probability proportional to ``exp(logits)``."""
    cumulative = logits.softmax(0).cumsum(0)
    uniform = torch.empty_like(cumulative[0]).uniform_(generator=generator)
    return (cumulative <= uniform * cumulative[-1]).sum(0)
