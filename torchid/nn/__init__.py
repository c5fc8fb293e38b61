"""Layers and losses on intrinsic dimension and elastic energy, and probes of a network's representations."""

from torchid.nn.accumulator import DimensionAccumulator
from torchid.nn.dimension import DimensionLoss, IntrinsicDimension, MemoryQueue
from torchid.nn.elastic import ElasticLayer
from torchid.nn.probing import probe
from torchid.nn.profile import LayerDimension, Profile

__all__ = [
    "DimensionAccumulator",
    "DimensionLoss",
    "ElasticLayer",
    "IntrinsicDimension",
    "LayerDimension",
    "MemoryQueue",
    "Profile",
    "probe",
]
