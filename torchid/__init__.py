"""The geometry of data in PyTorch: intrinsic dimension, its segments, and elastic maps and graphs."""

from pkgutil import iter_modules

from torchid.lazy import exports

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = exports(__name__, __file__)
# A star import must not replace the user's `nn`, `datasets` or `anndata`.
__all__ = sorted(set(__all__) - {module.name for module in iter_modules(__path__)})
