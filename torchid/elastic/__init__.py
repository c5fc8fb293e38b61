"""Elastic maps and principal graphs: one energy, one solver and one projection."""

from torchid.lazy import exports

__getattr__, __dir__, __all__ = exports(__name__, __file__)
