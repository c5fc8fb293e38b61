from torchid import (
    anndata as anndata,
    datasets as datasets,
    dimension as dimension,
    elastic as elastic,
    metrics as metrics,
    mixture as mixture,
    neighbors as neighbors,
    nn as nn,
    plot as plot,
)
from torchid.dimension import (
    BID as BID,
    ESS as ESS,
    MADA as MADA,
    MLE as MLE,
    MOM as MOM,
    PCA as PCA,
    PH as PH,
    TLE as TLE,
    Binomial as Binomial,
    CorrInt as CorrInt,
    DANCo as DANCo,
    Decimation as Decimation,
    FisherS as FisherS,
    Gride as Gride,
    KNNGraph as KNNGraph,
    Lattice as Lattice,
    LocalPCA as LocalPCA,
    MiND_ML as MiND_ML,
    ParticipationRatio as ParticipationRatio,
    TwoNN as TwoNN,
    estimate as estimate,
    pointwise as pointwise,
)
from torchid.elastic.graphs import (
    PrincipalCircle as PrincipalCircle,
    PrincipalCurve as PrincipalCurve,
    PrincipalGraph as PrincipalGraph,
    PrincipalTree as PrincipalTree,
)
from torchid.elastic.maps import ElasticMap as ElasticMap, PrincipalPoints as PrincipalPoints
from torchid.memory import memory_budget as memory_budget
from torchid.mixture import BNPHidalgo as BNPHidalgo, Hidalgo as Hidalgo, ParetoMixture as ParetoMixture
from torchid.neighbors import Neighbors as Neighbors, knn as knn
from torchid.nn import probe as probe
from torchid.storage import load as load, save as save

__version__: str
