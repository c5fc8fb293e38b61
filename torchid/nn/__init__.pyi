from .accumulator import DimensionAccumulator as DimensionAccumulator
from .dimension import (
    DimensionLoss as DimensionLoss,
    IntrinsicDimension as IntrinsicDimension,
    MemoryQueue as MemoryQueue,
)
from .elastic import ElasticLayer as ElasticLayer
from .probing.api import probe as probe
from .probing.profile import LayerDimension as LayerDimension, Profile as Profile
