"""Layers and losses on intrinsic dimension and elastic energy, and probes of a network's representations."""

# An exported program needs its ops to be registered.
from importlib.util import find_spec

import torchid.nn.distances
import torchid.nn.locating  # noqa: F401
from torchid.lazy import exports

__getattr__, __dir__, __all__ = exports(__name__, __file__)
if find_spec("torchmetrics") is None:
    # A star import and `help` load every listed name.
    __all__.remove("DimensionMetric")
