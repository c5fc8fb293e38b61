from torchid.nn.accumulator import DimensionAccumulator as DimensionAccumulator
from torchid.nn.dimension import (
    DimensionLoss as DimensionLoss,
    IntrinsicDimension as IntrinsicDimension,
    MemoryQueue as MemoryQueue,
)
from torchid.nn.elastic import ElasticLayer as ElasticLayer
from torchid.nn.probing import probe as probe
from torchid.nn.profile import LayerDimension as LayerDimension, Profile as Profile
