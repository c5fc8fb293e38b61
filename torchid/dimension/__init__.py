"""Estimators of one intrinsic dimension for a whole cloud, or for each of its points."""

from torchid.lazy import exports

__getattr__, __dir__, __all__ = exports(__name__, __file__)
