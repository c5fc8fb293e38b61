"""The back end for one large cloud on the CPU. Importing this package loads Numba."""

from torchid.neighbors.compiled.proposer import Compiled

__all__ = ["Compiled"]
