from .accumulator import DimensionAccumulator as DimensionAccumulator
from .dimension import (
    DimensionLoss as DimensionLoss,
    IntrinsicDimension as IntrinsicDimension,
    MemoryQueue as MemoryQueue,
)
from .elastic import ElasticLayer as ElasticLayer
from .metric import DimensionMetric as DimensionMetric
from .probing.api import probe as probe
from .profiles.profile import LayerDimension as LayerDimension, Profile as Profile
