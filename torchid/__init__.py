"""The geometry of data in PyTorch: intrinsic dimension, its segments, and elastic maps and graphs."""

from torchid.lazy import exports

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = exports(__name__, __file__)
