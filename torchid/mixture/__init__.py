"""Mixtures of Pareto laws: the regions of the data that differ in intrinsic dimension."""

from torchid.mixture.bnp import BNPHidalgo
from torchid.mixture.hidalgo import Hidalgo
from torchid.mixture.model import N_RATIOS
from torchid.mixture.pareto import ParetoMixture

MIXTURE_K = N_RATIOS + 1
"""A `torchid.Neighbors` with this many neighbours serves every mixture at its default settings."""

__all__ = ["MIXTURE_K", "BNPHidalgo", "Hidalgo", "ParetoMixture"]
