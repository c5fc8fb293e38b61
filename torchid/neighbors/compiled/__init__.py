"""The compiled searches of large clouds on the CPU. Importing this package loads Numba."""

from torchid.neighbors.compiled.kernels import add_postings
from torchid.neighbors.compiled.proposer import Compiled

__all__ = ["Compiled", "add_postings"]
