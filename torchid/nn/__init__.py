"""Layers and losses on intrinsic dimension and elastic energy, and probes of a network's representations."""

import torchid.nn.distances  # noqa: F401  An exported program needs its op to be registered.
from torchid.lazy import exports

__getattr__, __dir__, __all__ = exports(__name__, __file__)
