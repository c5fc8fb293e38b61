"""Random draws from private generators; the global seeds are never read or advanced."""

from typing import TypeAlias

import numpy as np
import torch

Seed: TypeAlias = int | np.random.RandomState | np.random.Generator | torch.Generator | None


def make_generator(random_state: Seed, device: torch.device) -> torch.Generator:
    """A new generator on ``device``: repeatable for an integer, drawn from a given generator, or fresh."""
    if isinstance(random_state, torch.Generator):
        random_state = int(torch.randint(2**62, (), generator=random_state, device=random_state.device))
    elif isinstance(random_state, np.random.RandomState):
        random_state = int(random_state.randint(2**31))
    # Hashing the seed keeps our stream apart from data that the user drew with the same number.
    seed = int(np.random.default_rng(random_state).integers(2**63))
    return torch.Generator(device).manual_seed(seed)
